"""Rotary tables for tokens of several sequences."""

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.model import Rotary, Runtime
from mmdecode.runner.masks import Places

_TABLE_ROOM = 512  # positions


def rotary_table(runtime: Runtime, layer: int, like: Tensor, positions: Tensor, horizons: Places) -> Rotary | None:
    """The table for `positions` [T, axes].

    LongRoPE and dynamic scaling choose their frequencies by the length of the text. A token's horizon is that length
    in the stock pass that would have computed it, so neither a neighbour nor a draft has a say.
    """
    if runtime.stable_length is None or horizons.max() <= runtime.stable_length:
        return runtime.rotary(layer, like, positions)
    horizons = np.maximum(horizons, runtime.stable_length)
    parts, members = [], []
    for horizon in np.unique(horizons).tolist():
        (own,) = (horizons == horizon).nonzero()
        last = positions.new_full((1, positions.shape[1]), horizon - 1)
        table = runtime.rotary(layer, like, torch.cat([positions[send(own, positions.device)], last]))
        assert table is not None
        parts.append(torch.stack(table)[:, :-1])
        members.append(own)
    order = send(np.concatenate(members).argsort(), parts[0].device)
    cosines, sines = torch.cat(parts, 1)[:, order]
    return cosines, sines


class RotaryTables:
    """For generated tokens, whose axes are all alike. Looking a position up takes one operator, not a dozen.

    It also spares the reads with which a module that scales by length finds that length, up to where scaling begins.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # By window and device: [cosines and sines, positions, head size].
        self._tables: dict[tuple[int | None, torch.device], Tensor] = {}

    def get(self, layer: int, like: Tensor, positions: Places, on_device: Tensor) -> Rotary | None:
        needed = int(positions.max()) + 1
        most = self.runtime.stable_length or needed + _TABLE_ROOM
        if not self.runtime.tabulates or needed > most:
            return rotary_table(self.runtime, layer, like, on_device[:, None], positions + 1)
        key = (self.runtime.window(layer), on_device.device)
        if key not in self._tables or self._tables[key].shape[1] < needed:
            every = torch.arange(min(needed + _TABLE_ROOM, most), device=on_device.device)
            table = self.runtime.rotary(layer, like, every[:, None])
            assert table is not None
            self._tables[key] = torch.stack(table).to(on_device.device)
        cosines, sines = self._tables[key].index_select(1, on_device).unbind()
        return cosines, sines

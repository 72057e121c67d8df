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
    """For generated tokens, whose axes are all alike. Looking a position up takes one operator, not a dozen."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._tables: dict[int | None, Tensor] = {}  # by window: [cosines and sines, positions, head size]

    def get(self, layer: int, like: Tensor, positions: Places, on_device: Tensor) -> Rotary | None:
        if not self.runtime.tabulates:
            return rotary_table(self.runtime, layer, like, on_device[:, None], positions + 1)
        window, needed = self.runtime.window(layer), int(positions.max()) + 1
        if window not in self._tables or self._tables[window].shape[1] < needed:
            every = torch.arange(needed + _TABLE_ROOM, device=on_device.device)
            table = self.runtime.rotary(layer, like, every[:, None])
            assert table is not None
            self._tables[window] = torch.stack(table)
        cosines, sines = self._tables[window].index_select(1, on_device).unbind()
        return cosines, sines

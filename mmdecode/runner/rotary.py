"""Rotary tables for tokens of several sequences."""

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.model import Rotary, Runtime
from mmdecode.runner.masks import Places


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

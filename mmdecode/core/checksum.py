"""Checksums of a tensor's bits, worked out on its device so that only a few numbers cross to the host."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.host import send

_ROWS = 512  # at a time, since each word is widened to 64 bits
_BLOCK_BYTES = 8192


@lru_cache(maxsize=8)
def _factors(size: int, device: torch.device) -> Tensor:
    return send(np.random.default_rng(size).integers(-(2**63), 2**63, size) | 1, device)


def row_checksums(values: Tensor) -> Tensor:
    """[T] from `values` [T, ...]. Zeros give 0."""
    words = values.flatten(1).contiguous().view(torch.int16)
    factors = _factors(words.shape[1], words.device)
    return torch.cat([(rows * factors).sum(1) for rows in words.split(_ROWS)])


def block_checksums(values: Tensor) -> Tensor:
    """One for each block of bytes, for any shape and dtype."""
    data = values.detach().flatten().contiguous().view(torch.uint8)
    return row_checksums(F.pad(data, (0, -len(data) % _BLOCK_BYTES)).view(-1, _BLOCK_BYTES))

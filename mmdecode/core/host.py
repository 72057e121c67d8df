"""Small operations of every step, in the form that suits the device. Only those named `read` wait for it, once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BLOCK = 64  # tokens


def send(values: Any, device: torch.device) -> Tensor:
    # CUDA stages the source before returning. MPS does not, and a temporary would be gone when it is read.
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=device.type == "cuda")


def take(values: Tensor, rows: Sequence[int]) -> Tensor:
    """`values[rows]`, as a view where the rows are consecutive."""
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return values[rows[0] : rows[0] + len(rows)]
    return values.index_select(0, send(rows, values.device))


def argmax(scores: Tensor) -> Tensor:
    """`scores.argmax(-1)` for [n, vocabulary]. On a CPU, NumPy's is vectorised and torch's is not."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.detach().numpy().argmax(-1))
    return scores.argmax(-1)


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)` for [n, vocabulary]. That is slow on a CPU, which searches only the best blocks."""
    blocks = scores.shape[1] // _BLOCK
    if not scores.is_cpu or blocks <= 4 * count:
        return scores.topk(count)
    values = scores.detach().float().numpy()
    rows = np.arange(len(values))[:, None]
    maxima = scores[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).float().numpy()
    best_blocks = maxima.argpartition(-count)[:, -count:]
    inside = (best_blocks[:, :, None] * _BLOCK + np.arange(_BLOCK)).reshape(len(values), -1)
    remainder = np.arange(blocks * _BLOCK, values.shape[1])[None].repeat(len(values), 0)
    columns = np.concatenate([inside, remainder], 1)
    best, places = torch.from_numpy(values[rows, columns]).topk(count)
    return best.to(scores.dtype), torch.from_numpy(columns[rows, places.numpy()])


def is_surely_empty(mask: Tensor) -> bool:
    """Whether it is all false, where that can be seen without waiting for a device."""
    return mask.is_cpu and not mask.numpy().any()


def read_with_indices(scores: Tensor, indices: Tensor) -> tuple[list[Any], list[Any]]:
    """Float32 `scores` and their `indices` as lists. They cross to the host together, the scores as their bits."""
    bits, places = torch.stack([scores.view(torch.int32), indices.int()]).cpu().numpy()
    return bits.view(np.float32).tolist(), places.tolist()


def read_nonzero(mask: Tensor) -> list[Tensor]:
    """For each row of `mask` [n, size], the indices at which it is true. They stay on the device."""
    if mask.is_cpu:
        return [row.nonzero()[:, 0] for row in mask]
    ranks = mask.cumsum(-1)
    counts = ranks[:, -1].tolist()
    wanted = torch.arange(1, max(counts) + 1, device=mask.device).repeat(len(mask), 1)
    return [row[:count] for row, count in zip(torch.searchsorted(ranks, wanted), counts, strict=True)]

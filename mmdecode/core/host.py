"""Small operations of every step, in the form that suits the device. Only those named `read` wait for it, once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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


def is_surely_empty(mask: Tensor) -> bool:
    """Whether it is all false, where that can be seen without waiting for a device."""
    return mask.is_cpu and not mask.numpy().any()


def read_with_indices(scores: Tensor, indices: Tensor) -> tuple[list[Any], list[Any]]:
    """Float32 `scores` and their `indices` as lists. They cross to the host together, the scores as their bits."""
    bits, places = torch.stack([scores.view(torch.int32), indices.int()]).cpu()
    return bits.view(torch.float32).tolist(), places.tolist()


def read_nonzero(mask: Tensor) -> list[Tensor]:
    """For each row of `mask` [n, size], the indices at which it is true. They stay on the device."""
    if mask.is_cpu:
        return [row.nonzero()[:, 0] for row in mask]
    ranks = mask.cumsum(-1)
    counts = ranks[:, -1].tolist()
    wanted = torch.arange(1, max(counts) + 1, device=mask.device).repeat(len(mask), 1)
    return [row[:count] for row, count in zip(torch.searchsorted(ranks, wanted), counts, strict=True)]

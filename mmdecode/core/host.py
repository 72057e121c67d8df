"""Small operations of every step, in the form that suits the device. None of them waits for it."""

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

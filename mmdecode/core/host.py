"""Moving the host's bookkeeping to the device without waiting for it."""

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

"""Faster CPU kernels under a model's own code, such as a vision encoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mmdecode import compat
from mmdecode.runner.kernels import native
from mmdecode.runner.kernels.linears import PLAIN, best_kernel, works


class FastOperators(TorchFunctionMode):
    """On this thread, send a vision encoder's float32 CPU operators to faster kernels, with no copy of the weights.

    torch's default for matrix products, MKL, reaches a third of oneDNN's speed on AMD processors.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cpu = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FASTER and self._cpu and args and all(part is None or _ordinary(part) for part in args):
            result = _FASTER[func](*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _ordinary(value: Any) -> bool:
    return type(value) in (nn.Parameter, Tensor) and value.is_cpu and value.dtype == torch.float32


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _ordinary(weight) or weight.numel() < 2**16 or best_kernel() == PLAIN or not works("onednn"):
        return None
    return compat.onednn_linear()(hidden.contiguous(), weight, bias)


def _attention(*parts: Tensor, scale: float | None = None, **options: Any) -> Tensor | None:
    plain = all(value is None or (not isinstance(value, Tensor) and not value) for value in options.values())
    if not plain or len(parts) != 3 or parts[0].ndim != 4 or len({part.shape for part in parts}) > 1:
        return None
    if best_kernel() != "native" or len(parts[0]) * parts[0].shape[1] < torch.get_num_threads():
        return None  # the kernel gives each thread whole heads
    return native.attention(parts[0], parts[1], parts[2], parts[0].shape[3] ** -0.5 if scale is None else scale)


def _gelu(hidden: Tensor, approximate: str = "none") -> Tensor | None:
    fits = approximate == "tanh" and best_kernel() == "native" and native.Matrix.fits(hidden.numel())
    return native.gelu_tanh(hidden) if fits else None


_FASTER: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    F.gelu: _gelu,
}

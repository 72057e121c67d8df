"""Faster CPU kernels under a model's own code, such as a vision encoder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mmdecode import compat
from mmdecode.runner.kernels import native
from mmdecode.runner.kernels.linears import PLAIN, best_kernel, works
from mmdecode.runner.kernels.packing import kernel_for, packed_linear

_LEAST_WEIGHTS = 2**16  # in a matrix that gains from another kernel
_MANY_ROWS = 64

Faster = Callable[..., Tensor | None]  # gives `None` where the stock operator must run


class FastOperators(TorchFunctionMode):
    """On this thread, send a vision encoder's float32 CPU operators to faster kernels, with no copy of the weights.

    torch's default for matrix products, MKL, reaches a third of oneDNN's speed on AMD processors.
    """

    def __init__(self, faster: Mapping[Any, Faster] | None = None) -> None:
        super().__init__()
        self._faster = faster or _FASTER
        self._cpu = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._faster and self._cpu and args and all(part is None or _ordinary(part) for part in args):
            result = self._faster[func](*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


class PackedOperators:
    """Calling it gives a context like `FastOperators`, in which the large linear layers of `modules` are packed.

    Where there are none to pack, as on a GPU, the context does nothing: it costs a little for every operator.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parts = {part for module in modules for part in module.modules() if type(part) is nn.Linear}
        linears = [own for own in parts if _ordinary(own.weight) and own.weight.numel() >= _LEAST_WEIGHTS]
        kernel = kernel_for(linears) if linears and not torch.is_autocast_enabled("cpu") else PLAIN
        # Each holds its weight, so that no other tensor comes to have that id.
        self._packed = {
            id(own.weight): (own.weight, own.bias, packed_linear(own, kernel)) for own in linears if kernel != PLAIN
        }

    def __call__(self) -> AbstractContextManager[Any]:
        return FastOperators({**_FASTER, F.linear: self._linear}) if self._packed else nullcontext()

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        _, own_bias, packed = self._packed.get(id(weight), (None, None, None))
        if packed is not None and bias is own_bias and hidden.numel():
            return packed(hidden)
        # oneDNN rearranges the weights on each call, which only many rows repay.
        is_long = hidden.shape[:-1].numel() >= _MANY_ROWS and weight.ndim == 2 and weight.is_contiguous()
        return _linear(hidden, weight, bias) if is_long else None


def _ordinary(value: Any) -> bool:
    return type(value) in (nn.Parameter, Tensor) and value.is_cpu and value.dtype == torch.float32


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _ordinary(weight) or weight.numel() < _LEAST_WEIGHTS or best_kernel() == PLAIN or not works("onednn"):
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


_FASTER: dict[Any, Faster] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    F.gelu: _gelu,
}

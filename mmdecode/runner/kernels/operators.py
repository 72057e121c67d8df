"""Faster CPU kernels under a model's own code, such as a vision encoder."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mmdecode import compat
from mmdecode.runner.kernels import flash, native
from mmdecode.runner.kernels.linears import PLAIN, best_kernel, works
from mmdecode.runner.kernels.packing import kernel_for, packed_linear

_LEAST_WEIGHTS = 2**16  # in a matrix that gains from another kernel
_MANY_ROWS = 64

Faster = Callable[..., Tensor | None]  # gives `None` where the stock operator must run
# Takes queries, keys and values [batch, heads, n, size], the scale, and a bias [batch, n] for the keys.
Attend = Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor | None]


class FastOperators(TorchFunctionMode):
    """On this thread, send a vision encoder's float32 CPU operators to faster kernels, with no copy of the weights.

    torch's default for matrix products, MKL, reaches a third of oneDNN's speed on AMD processors.
    """

    def __init__(self, faster: Mapping[Any, Faster] | None = None, anywhere: Collection[Any] = ()) -> None:
        super().__init__()
        self._faster = faster or _FASTER
        self._anywhere = anywhere
        self._cpu = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._faster and (func in self._anywhere or self._takes(args)):
            result = self._faster[func](*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _takes(self, args: Any) -> bool:
        return self._cpu and bool(args) and all(part is None or _ordinary(part) for part in args)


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


def _attention(attend: Attend, *parts: Tensor, scale: float | None = None, **options: Any) -> Tensor | None:
    """Self-attention in which all queries see the same keys goes to `attend`."""
    mask = options.pop("attn_mask", None)
    if any(options.values()) or len(parts) != 3 or parts[0].ndim != 4 or len({part.shape for part in parts}) > 1:
        return None
    if not parts[0].numel() or (mask is not None and not _is_per_key(mask)):
        return None
    bias = None if mask is None else additive(mask[:, 0, 0], torch.float32)
    return attend(parts[0], parts[1], parts[2], parts[0].shape[3] ** -0.5 if scale is None else scale, bias)


def _is_per_key(mask: Tensor) -> bool:
    return mask.ndim == 4 and all(mask.shape[axis] == 1 or not mask.stride(axis) for axis in (1, 2))


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """An attention mask as what is added to the scores."""
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask.bool(), torch.finfo(dtype).min)


def padding_of(mask: Any) -> Tensor | None:
    """[crops, n]: the positions that are hidden from the others, if an encoder layer's argument is a mask."""
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        return None
    return additive(mask[:, 0, 0] if mask.ndim == 4 else mask, torch.float32) < 0


def _float_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Tensor | None:
    return flash.attention(query, key, value, scale, bias) if best_kernel() == "native" else None


def with_attention(attend: Attend, anywhere: bool = False) -> FastOperators:
    """`FastOperators` with another attention. One that works `anywhere` takes every device and dtype."""
    own = {F.scaled_dot_product_attention: partial(_attention, attend)}
    return FastOperators({**_FASTER, **own}, own if anywhere else ())


def _gelu(hidden: Tensor, approximate: str = "none") -> Tensor | None:
    fits = approximate == "tanh" and best_kernel() == "native" and native.Matrix.fits(hidden.numel())
    return native.gelu_tanh(hidden) if fits else None


_FASTER: dict[Any, Faster] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: partial(_attention, _float_attention),
    F.gelu: _gelu,
}

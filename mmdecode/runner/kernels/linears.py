"""Matrix products for a few rows at a time.

With stock CPU kernels a second row costs almost as much as the first. Packed weights make several rows nearly
free, which is what lets branches and drafts pay. The packing operators are private and platform-bound, so each
is probed and checked before it is used.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.errors import unknown
from mmdecode.runner.kernels import native

Linear = Callable[[Tensor], Tensor]


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    packed, linear = compat.onednn_pack(weight), compat.onednn_linear()
    return lambda hidden: linear(hidden, packed, bias)


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    # float16 holds bfloat16 weights too, except for rounding the tiniest ones by less than this.
    if (weight.half().float() - weight).abs().max() > 2.0**-25:
        return _onednn(weight, bias)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda hidden: torch.ops.quantized.linear_dynamic_fp16(hidden, packed)


_PACKERS: dict[str, Callable[[Tensor, Tensor | None], Linear]] = {
    "native": native.Matrix,
    "fbgemm": _fbgemm,
    "onednn": _onednn,
}
PLAIN = "plain"
INT8 = "int8"  # the native kernel on weights that are rounded to Q8_0's blocks
_NATIVE_FORMATS = {"native": None, INT8: native.Format.INT8_BLOCKS}


@cache
def works(kernel: str) -> bool:
    if kernel != "native":
        return _equals_torch(kernel)
    if native.library() is None:
        return False
    is_right = _equals_torch(kernel)
    if not is_right:
        native.warn_of_slower_kernel("it was built, but gives wrong results; name another compiler in $CC")
    return is_right


def _equals_torch(kernel: str) -> bool:
    weight = torch.arange(40 * 48, dtype=torch.float32, device="cpu").sin().view(40, 48)
    hidden, bias = weight[:3].cos(), weight[:, 0].contiguous()
    try:
        return all(
            torch.allclose(_PACKERS[kernel](rounded, bias)(hidden), F.linear(hidden, rounded, bias), atol=1e-4)
            for rounded in (weight, weight.half().float(), weight.bfloat16().float())
        )
    except (RuntimeError, AttributeError, NotImplementedError):
        return False


def best_kernel() -> str:
    """The first packer that works here, starting from the one that `MMDECODE_KERNEL` names."""
    names = [*_PACKERS, PLAIN]
    wanted = os.environ.get("MMDECODE_KERNEL") or names[0]
    if wanted not in names:
        raise unknown("MMDECODE_KERNEL", wanted, names)
    return next(name for name in names[names.index(wanted) :] if name == PLAIN or works(name))


class _Plain:
    """The modules' own weights, uncopied."""

    def __init__(self, modules: Sequence[nn.Linear]) -> None:
        self.modules = modules

    def __call__(self, hidden: Tensor) -> Tensor:
        outputs = [F.linear(hidden, module.weight, module.bias) for module in self.modules]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class _Gated:
    def __init__(self, both: Linear) -> None:
        self.both = both

    def __call__(self, hidden: Tensor) -> Tensor:
        gate, value = self.both(hidden).chunk(2, -1)
        return F.silu(gate) * value


def joined_bias(modules: Sequence[nn.Linear]) -> Tensor | None:
    if all(module.bias is None for module in modules):
        return None
    return torch.cat([m.weight.new_zeros(m.out_features) if m.bias is None else m.bias.detach() for m in modules])


def fuse(kernel: str, modules: Sequence[nn.Linear], gated: bool = False) -> Linear:
    """The modules' outputs side by side; or, if `gated`, `silu(first) * second`."""
    linear: Linear = _Plain(modules)
    if kernel != PLAIN:
        weights = [module.weight.detach() for module in modules]
        if kernel in _NATIVE_FORMATS:
            return native.Matrix(weights, joined_bias(modules), gated, _NATIVE_FORMATS[kernel])
        weight = weights[0].contiguous() if len(weights) == 1 else torch.cat(weights)
        linear = _PACKERS[kernel](weight, joined_bias(modules))
    return _Gated(linear) if gated else linear

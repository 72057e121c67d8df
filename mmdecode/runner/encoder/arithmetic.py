"""The kinds of cheaper arithmetic that an encoder's products and attention can run on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.runner.kernels import flash
from mmdecode.runner.kernels.chains import Chain
from mmdecode.runner.kernels.linears import Linear, best_kernel, joined_bias
from mmdecode.runner.kernels.native import Format, Matrix, scratch
from mmdecode.runner.kernels.operators import FastOperators, with_attention


class Arithmetic(ABC):
    precision: str
    kernel: str
    fuses = False  # whether norms and activations can be part of its products

    def is_offered(self) -> bool:
        """Whether it is worth trying on this CPU. Only a trial shows that it works."""
        return True

    @abstractmethod
    def linear(self, module: nn.Linear) -> Linear:
        """A copy of the module's map, which gives the dtype that it is given."""

    def finer(self, module: nn.Module) -> Linear | None:
        """A copy of a map before or after the layers, whose errors count for more. `None` leaves it as it is."""
        return None

    def operators(self) -> FastOperators:
        """A context for the rest of the pass, attention included."""
        return FastOperators()


class NativeInt8(Arithmetic):
    precision, kernel, fuses = "int8", "native", True

    def is_offered(self) -> bool:
        return best_kernel() == "native"

    def linear(self, module: nn.Linear) -> Linear:
        return Chain([module])

    def finer(self, module: nn.Module) -> Linear | None:
        if type(module) is nn.Linear:
            matrix = Matrix(module.weight.detach(), joined_bias([module]), format=Format.INT8_BLOCKS)
            return lambda hidden: matrix(hidden, digits=1).to(hidden.dtype)
        return _PatchEmbedding(module) if type(module) is nn.Conv2d and _cuts_patches(module) else None

    def operators(self) -> FastOperators:
        _reuse_freed_memory()
        return with_attention(_int8_attention)


@cache
def _reuse_freed_memory() -> None:
    """glibc returns freed memory to the system, unless it has seen a larger block freed, as in any float32 pass.

    Without that, faulting the layers' states in again takes a twentieth of a request. The block is never touched.
    """
    scratch(31 * 2**20)


def _cuts_patches(module: nn.Conv2d) -> bool:
    is_plain = module.padding in ("valid", (0, 0)) and module.dilation == (1, 1) and module.groups == 1
    return is_plain and module.stride == module.kernel_size


class _PatchEmbedding:
    """In float32. Its output has the channels last, as the layers want them, and is the same on any threads."""

    def __init__(self, module: nn.Conv2d) -> None:
        self.height, self.width = module.kernel_size
        self.matrix = Matrix(module.weight.detach().flatten(1), None if module.bias is None else module.bias.detach())

    def __call__(self, pixels: Tensor) -> Tensor:
        patches = pixels.unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        return self.matrix(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2).to(pixels.dtype)


def _int8_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    attend = flash.int8_attention if query.shape[3] <= flash.WIDEST_INT8 else flash.attention
    return attend(query, key, value, scale, bias)


class OneDnnInt8(Arithmetic):
    """For where the native kernel cannot be built, and for AMX, which it does not use."""

    precision, kernel = "int8", "onednn"

    def is_offered(self) -> bool:
        return torch.backends.mkldnn.is_available()

    def linear(self, module: nn.Linear) -> Linear:
        # Without VNNI, pairs of products are added in 16 bits, and full bytes would overflow them.
        weight, scales = _quantised(module.weight.detach(), 127 if compat.cpu_has_vnni() else 63)
        product = compat.onednn_int8_linear(weight.to(torch.int8), scales[:, 0])
        bias = scales.new_zeros(len(scales)) if module.bias is None else module.bias.detach().float().clone()

        def linear(hidden: Tensor) -> Tensor:
            digits, token_scales = _quantised(hidden.flatten(0, -2), 127)
            output = product(digits.add_(128).to(torch.uint8)).mul_(token_scales).add_(bias)
            return output.view(*hidden.shape[:-1], -1).to(hidden.dtype)

        return linear


def _quantised(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `limit`, still as floats, and each row's scale [n, 1]."""
    scales = rows.abs().amax(1, keepdim=True).float().div_(limit).clamp_(min=1e-30)
    return (rows / scales).round_(), scales


class BFloat16(Arithmetic):
    """The states between the products keep the model's dtype."""

    precision, kernel = "bfloat16", "torch"

    def linear(self, module: nn.Linear) -> Linear:
        weight = module.weight.detach().bfloat16()
        bias = None if module.bias is None else module.bias.detach().bfloat16()
        return lambda hidden: F.linear(hidden.bfloat16(), weight, bias).to(hidden.dtype)

    def operators(self) -> FastOperators:
        return with_attention(_bfloat16_attention, anywhere=True)


def _bfloat16_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    mask = None if bias is None else bias.clamp(min=torch.finfo(torch.bfloat16).min).bfloat16()[:, None, None]
    mixed = F.scaled_dot_product_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), mask, scale=scale)
    return mixed.to(query.dtype)


ARITHMETICS: dict[str, Arithmetic] = {own.kernel: own for own in (NativeInt8(), OneDnnInt8(), BFloat16())}

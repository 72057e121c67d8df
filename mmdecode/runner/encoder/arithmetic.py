"""The kinds of cheaper arithmetic that an encoder's products and attention can run on."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode import compat
from mmdecode.runner.kernels import flash
from mmdecode.runner.kernels.chains import Chain
from mmdecode.runner.kernels.linears import Linear, best_kernel
from mmdecode.runner.kernels.operators import FastOperators, with_attention


class Arithmetic(ABC):
    precision: str
    kernel: str
    fuses = False  # whether norms and activations can be part of its products

    @abstractmethod
    def is_offered(self, device: torch.device) -> bool:
        """Whether it is worth trying there. Only a trial shows that it works."""

    @abstractmethod
    def linear(self, module: nn.Linear) -> Linear:
        """A copy of the module's map, which gives the dtype that it is given."""

    def operators(self) -> FastOperators:
        """A context for the rest of the pass, attention included."""
        return FastOperators()


class NativeInt8(Arithmetic):
    precision, kernel, fuses = "int8", "native", True

    def is_offered(self, device: torch.device) -> bool:
        return device.type == "cpu" and best_kernel() == "native"

    def linear(self, module: nn.Linear) -> Linear:
        return Chain([module])

    def operators(self) -> FastOperators:
        return with_attention(_int8_attention)


def _int8_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    attend = flash.int8_attention if query.shape[3] <= flash.WIDEST_INT8 else flash.attention
    return attend(query, key, value, scale, bias)


class OneDnnInt8(Arithmetic):
    """For where the native kernel cannot be built, and for AMX, which it does not use."""

    precision, kernel = "int8", "onednn"

    def is_offered(self, device: torch.device) -> bool:
        return device.type == "cpu" and torch.backends.mkldnn.is_available()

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

    def is_offered(self, device: torch.device) -> bool:
        return True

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

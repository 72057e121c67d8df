"""Packed products for the layers that are not Llama-shaped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mmdecode.compat import user_hooks
from mmdecode.runner.kernels.linears import PLAIN, Linear, best_kernel, fuse


def is_packable(modules: Sequence[Any]) -> bool:
    """Weights are packed only in float32 on the CPU, and only if calling their modules would do nothing more."""
    return not torch.is_autocast_enabled("cpu") and all(
        type(module) in (nn.Linear, Conv1D)
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.dtype == torch.float32
        and not (user_hooks(module) or "forward" in vars(module))
        for module in modules
    )


def linear_kernel(modules: Sequence[Any]) -> str:
    return best_kernel() if is_packable(modules) else PLAIN


def pack(kernel: str, *modules: Any) -> Linear:
    """The modules' outputs side by side."""
    if kernel != PLAIN:
        return fuse(kernel, [_transposed(module) if type(module) is Conv1D else module for module in modules])
    return modules[0] if len(modules) == 1 else lambda hidden: torch.cat([module(hidden) for module in modules], -1)


def _transposed(module: Any) -> nn.Linear:
    linear = nn.Linear(module.nx, module.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(module.weight.detach().T.contiguous()), module.bias
    return linear

"""Packed copies of a model's weights, made once and kept for as long as the weights stay the same."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode.core import noise
from mmdecode.runner.kernels.linears import PLAIN, Linear, best_kernel, fuse
from mmdecode.utils.memory import available_memory


@cache
def _mixer(size: int) -> Tensor:
    return noise.uniform([0], size, torch.device("cpu"))[0] + 1


def _fingerprint(module: nn.Module) -> list[Any]:
    """All that a packed copy depends on. Edits through `.data`, such as merging a LoRA, leave no other trace.

    Each row is summed with a different weight for each column, so values that only change places are noticed too.
    """
    prints: list[Any] = []
    for weight in module.parameters():
        rows = weight.detach().reshape(-1, weight.shape[-1])
        prints.append((id(weight), weight.data_ptr(), hash((rows @ _mixer(rows.shape[1])).numpy().tobytes())))
    for part in module.modules():
        prints += [value for value in vars(part).values() if type(value) in (int, float)]
    return prints


_packs: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()
_packing = threading.Lock()


def packed(module: nn.Module, kernel: str, pack: Callable[[Any], Any]) -> Any:
    """`pack(module)`, made once and again whenever the module's weights have changed."""
    if kernel == PLAIN:
        return pack(module)
    with _packing:
        state = (kernel, _fingerprint(module))
        if module not in _packs or _packs[module][0] != state:
            _packs.pop(module, None)
            _packs[module] = (state, pack(module))
        return _packs[module][1]


def kernel_for(modules: Sequence[nn.Module]) -> str:
    """Weights are packed only in float32 on the CPU, and only if a copy of them fits in memory."""
    weight = next(modules[0].parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        return PLAIN
    unpacked = [module for module in modules if module not in _packs]
    needed = sum(weight.nbytes for module in unpacked for weight in module.parameters())
    kernel = best_kernel()
    if kernel == PLAIN or not needed or needed < available_memory():
        return kernel
    _say_unpacked(needed)
    return PLAIN


@cache
def _say_unpacked(needed: int) -> None:
    """Once for each model's size, and not on every call."""
    logging.getLogger(__name__).warning(
        "mmdecode uses torch's slower CPU kernels: a packed copy of the weights (%.1f GiB) does not fit in memory.",
        needed / 2**30,
    )


def packed_linear(module: nn.Module, kernel: str) -> Linear:
    linear: Linear = packed(module, kernel, lambda own: fuse(kernel, [own]))
    return linear

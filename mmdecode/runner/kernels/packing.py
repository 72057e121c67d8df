"""Packed copies of a model's weights, made once and kept for as long as the weights stay the same."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmdecode import compat
from mmdecode.core import noise
from mmdecode.runner.kernels.linears import INT8, PLAIN, Linear, best_kernel, fuse
from mmdecode.utils.memory import available_memory

_RUN = 16  # weights in a line of the CPU's cache


@cache
def _mixer(size: int) -> Tensor:
    return noise.uniform([0], size, torch.device("cpu"))[0] + 1


def _sample(rows: Tensor) -> Tensor:
    """Runs of weights along diagonals, which meet every row and every column."""
    count, width = rows.shape
    if count * _RUN < 2 * width or width < 2 * _RUN:
        return rows
    return rows.flatten().unfold(0, _RUN, width - _RUN)


def _fingerprint(module: nn.Module, sampled: bool) -> list[Any]:
    """All that a packed copy depends on. Edits through `.data`, such as merging a LoRA, leave no other trace.

    Each row is summed with a different weight for each column, so values that only change places are noticed too.
    Reading all weights takes longer than an approximate pass over a prompt, so a copy for those is `sampled`.
    """
    prints: list[Any] = []
    for part in module.modules():
        for weight in part.parameters(recurse=False):
            rows = weight.detach().reshape(-1, weight.shape[-1])
            rows = (_sample(rows) if sampled else rows).cpu().float()
            content = hash((rows @ _mixer(rows.shape[1])).numpy().tobytes())
            prints.append((id(weight), weight.data_ptr(), sampled and compat.edits_of(weight), content))
        prints += [value for value in vars(part).values() if type(value) in (int, float)]
    return prints


_packs: WeakKeyDictionary[nn.Module, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()
_packing = threading.Lock()


def packed(module: nn.Module, kernel: str, pack: Callable[[Any], Any]) -> Any:
    """`pack(module)`, made once and again whenever the module's weights have changed."""
    if kernel == PLAIN:
        return pack(module)
    purpose = "rounded" if kernel == INT8 else "exact"
    return _kept(module, purpose, kernel, lambda: pack(module))


def _kept(module: nn.Module, purpose: str, recipe: Hashable, pack: Callable[[], Any]) -> Any:
    """A module has one copy for each purpose, so that exact and fast calls can take turns."""
    with _packing:
        state = (recipe, _fingerprint(module, sampled=purpose != "exact"))
        copies = _packs.setdefault(module, {})
        if purpose not in copies or copies[purpose][0] != state:
            copies.pop(purpose, None)
            copies[purpose] = (state, pack())
        return copies[purpose][1]


def rounded(module: nn.Module, recipe: Hashable, pack: Callable[[], Any]) -> Any:
    """`packed`, for an approximate copy that also depends on `recipe`."""
    return _kept(module, "rounded", recipe, pack)


def kernel_for(modules: Sequence[nn.Module]) -> str:
    """Weights are packed only in float32 on the CPU, and only if a copy of them fits in memory."""
    weight = next(modules[0].parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        return PLAIN
    unpacked = [module for module in modules if "exact" not in _packs.get(module, ())]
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

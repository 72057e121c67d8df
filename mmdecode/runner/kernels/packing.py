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
from mmdecode.runner.kernels import native
from mmdecode.runner.kernels.linears import INT8, PLAIN, Linear, best_kernel, fuse
from mmdecode.utils.memory import available_memory


@cache
def _mixer(size: int) -> Tensor:
    return noise.uniform([0], size, torch.device("cpu"))[0] + 1


def _content(weight: Tensor) -> int:
    """Each row is summed with a different weight for each column, so values that only change places are noticed too."""
    rows = weight.detach().reshape(-1, weight.shape[-1])
    return hash((rows @ _mixer(rows.shape[1]).to(rows)).float().cpu().numpy().tobytes())


def _can_be_sampled(weight: Tensor) -> bool:
    """One that was made in inference mode keeps no count of its edits."""
    return weight.is_cpu and weight.ndim > 0 and weight.is_contiguous() and not weight.is_inference()


def _fingerprint(module: nn.Module, sampled: bool) -> list[Any]:
    """All that a packed copy depends on. Edits through `.data`, such as merging a LoRA, leave no other trace.

    Reading every weight takes longer than an approximate pass over a prompt, so a copy for those is only `sampled`.
    """
    parts = list(module.modules())
    weights = [weight for part in parts for weight in compat.own_parameters(part)]
    prints: list[Any] = [(id(weight), weight.data_ptr()) for weight in weights]
    prints += [value for part in parts for value in vars(part).values() if type(value) in (int, float)]
    if sampled and best_kernel() == "native" and all(map(_can_be_sampled, weights)):
        return [*prints, *map(compat.edits_of, weights), native.sampled_checksum(weights)]
    return [*prints, *map(_content, weights)]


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


def _unpacked_bytes(modules: Sequence[nn.Module], purpose: str) -> int:
    unpacked = [module for module in modules if purpose not in _packs.get(module, ())]
    return sum(weight.nbytes for module in unpacked for weight in module.parameters())


def has_room_to_round(modules: Sequence[nn.Module]) -> bool:
    """Whether an 8-bit copy of these float32 weights, with its scales, fits in memory or exists already."""
    needed = _unpacked_bytes(modules, "rounded") / 3
    return not needed or needed < available_memory()


def kernel_for(modules: Sequence[nn.Module]) -> str:
    """Weights are packed only in float32 on the CPU, and only if a copy of them fits in memory."""
    weight = next(modules[0].parameters())
    if not weight.is_cpu or weight.dtype != torch.float32:
        return PLAIN
    needed = _unpacked_bytes(modules, "exact")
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

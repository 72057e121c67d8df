"""A stand-in for a model, whose hooks work on copies of their state.

The probe must call a user's hooks to learn what they do. One that records activations must not record the probe's.
"""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from mmdecode import compat
from mmdecode.runner import changes
from mmdecode.utils.functions import copy_function

_DEPTH = 7  # of references followed from a hook
_LARGEST_TENSOR = 2**24  # bytes; a running sum is small, and a larger tensor is shared
_LONGEST_LIST = 128  # whose items are copied too; a longer one is a log, not one entry per layer
_LIBRARIES = ("torch", "transformers", "builtins", "threading", "_io", "logging")  # their objects stay shared

Hook = Callable[..., Any]
Watcher = Callable[[Hook, tuple[Any, ...]], None]  # is told of each call of a user's hook, with its arguments


def sandboxed(model: nn.Module, watch: Watcher | None = None) -> nn.Module:
    return _stand_in(model, _Copier(), watch)


def isolated(hook: Hook) -> Hook:
    """The hook with a state of its own."""
    return partial(_call, hook, _Copier(), None)


def _call(hook: Hook, copier: "_Copier", watch: Watcher | None, module: nn.Module, *arguments: Any) -> Any:
    if watch is not None and compat.is_user_hook(hook):
        watch(hook, (module, *arguments))
    return copier.copy(hook)(copier.copy(module), *arguments)


def _stand_in(module: nn.Module, copier: "_Copier", watch: Watcher | None) -> nn.Module:
    children = compat.named_children(module)
    twins = {name: None if own is None else _stand_in(own, copier, watch) for name, own in children.items()}
    has_user_code = changes.patched_instance(module) or not changes.is_stock(type(module))
    if not (has_user_code or compat.user_hooks(module) or any(twins[name] is not children[name] for name in twins)):
        return module
    twin = compat.twin(module, twins, replace_hook=lambda hook: partial(_call, hook, copier, watch))
    if has_user_code:
        vars(twin).update({name: copier.copy(value) for name, value in _public(twin).items() if _is_state(value)})
    return twin


def _public(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


def _is_state(value: Any) -> bool:
    """What a module may record in. Its bound methods are left out, since they must stay bound to it."""
    return isinstance(value, list | dict | set | deque | FunctionType)


class _Copier:
    """`copy.deepcopy` would take a function as it is, and would copy every tensor that has been recorded."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = _DEPTH) -> Any:
        if not depth or isinstance(value, nn.Parameter | ModuleType | type):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, value)  # holds the original, and ends a circle of references
            self._copies[id(value)] = (value, self._copy(value, partial(self.copy, depth=depth - 1)))
        return self._copies[id(value)][1]

    def _copy(self, value: Any, inner: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.nbytes <= _LARGEST_TENSOR else value
        if isinstance(value, nn.Module):
            return _module(value, inner)
        if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
            return type(value)(map(inner, value))
        if isinstance(value, list | set | deque):
            return copy.copy(value)
        if isinstance(value, dict):
            copied = copy.copy(value)
            for key, item in value.items():
                copied[inner(key) if isinstance(key, nn.Module) else key] = inner(item)
            return copied
        if isinstance(value, CellType):
            with suppress(ValueError):  # a variable that has no value yet
                return CellType(inner(value.cell_contents))
            return value
        if isinstance(value, partial):
            return partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(inner(value.__func__), inner(value.__self__))
        if isinstance(value, FunctionType):
            return value if _is_library(value) else _function(value, inner)
        if hasattr(value, "__dict__") and not _is_library(type(value)):
            is_plain = all(kind is object or "__new__" not in vars(kind) for kind in type(value).__mro__)
            copied = object.__new__(type(value)) if is_plain else copy.copy(value)
            vars(copied).update({name: inner(item) for name, item in vars(value).items()})
            return copied
        return value


def _is_library(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in _LIBRARIES


def _module(module: nn.Module, inner: Any) -> nn.Module:
    """One that holds nothing of the user's stays itself, since a hook may tell modules apart by identity."""
    if changes.is_stock(type(module)) and not any(map(_is_state, _public(module).values())):
        return module
    copied = copy.copy(module)
    vars(copied).update({name: inner(value) for name, value in _public(module).items()})
    return copied


def _function(function: FunctionType, inner: Any) -> FunctionType:
    names = function.__globals__
    used = {name: inner(names[name]) for name in function.__code__.co_names if name in names}
    return copy_function(function, inner, {**names, **used})

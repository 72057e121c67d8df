"""A stand-in for a model, whose hooks work on copies of their state.

The probe must call a user's hooks to learn what they do. One that records activations must not record the probe's.
"""

import copy
from collections import deque
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from mmdecode import compat

_DEPTH = 5  # of references followed from a hook
_LARGEST_TENSOR = 2**24  # bytes; a running sum is small, and a larger tensor is shared


def sandboxed(model: nn.Module) -> nn.Module:
    return _with_copied_hooks(model, _Copier())


def _with_copied_hooks(module: nn.Module, copier: "_Copier") -> nn.Module:
    children = compat.named_children(module)
    twins = {name: None if own is None else _with_copied_hooks(own, copier) for name, own in children.items()}
    if not compat.user_hooks(module) and all(twins[name] is child for name, child in children.items()):
        return module
    return compat.twin(module, twins, replace_hook=copier.copy)


class _Copier:
    """`copy.deepcopy` would take a function as it is, and would copy every tensor that has been recorded."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = _DEPTH) -> Any:
        if not depth or isinstance(value, nn.Module | nn.Parameter | ModuleType | type):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, value)  # holds the original, and ends a circle of references
            self._copies[id(value)] = (value, self._copy(value, partial(self.copy, depth=depth - 1)))
        return self._copies[id(value)][1]

    def _copy(self, value: Any, inner: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.nbytes <= _LARGEST_TENSOR else value
        if isinstance(value, list | set | deque):
            return copy.copy(value)
        if isinstance(value, dict):
            copied = copy.copy(value)
            dict.update(copied, {key: inner(item) for key, item in value.items()})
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
    return str(code.__module__).partition(".")[0] in (
        "torch",
        "transformers",
        "builtins",
        "threading",
        "_io",
        "logging",
    )


def _function(function: FunctionType, inner: Any) -> FunctionType:
    names = function.__globals__
    own = {**names, **{name: inner(names[name]) for name in function.__code__.co_names if name in names}}
    defaults = tuple(map(inner, function.__defaults__ or ()))
    cells = tuple(map(inner, function.__closure__ or ()))
    copied = FunctionType(function.__code__, own, function.__name__, defaults, cells)
    copied.__kwdefaults__ = inner(function.__kwdefaults__)
    return copied

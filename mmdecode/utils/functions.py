"""Copying a function, which `copy.deepcopy` takes as it is."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def copy_function(
    function: FunctionType, replace: Callable[[Any], Any], namespace: dict[str, Any] | None = None
) -> FunctionType:
    """The same code, with `replace` applied to its closure's cells and its defaults, and `namespace` as its globals."""
    cells = tuple(map(replace, function.__closure__ or ()))
    defaults = tuple(map(replace, function.__defaults__ or ()))
    copied = FunctionType(function.__code__, namespace or function.__globals__, function.__name__, defaults, cells)
    copied.__kwdefaults__ = {name: replace(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copied

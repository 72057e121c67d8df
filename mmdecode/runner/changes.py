"""Finding what a user has changed in a model: hooks, patched code, and modules of their own."""

import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmdecode import compat

_STOCK_PACKAGES = frozenset({"transformers", "torch", "kernels", "builtins", "contextlib", "functools", "typing"})


def is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _STOCK_PACKAGES


def _foreign(code: Any) -> bool:
    """Whether a callable was written outside transformers and torch. A wrapper can copy a name, but not its globals."""
    if isinstance(code, MethodType):
        return _foreign(code.__func__)
    if isinstance(code, partial):
        return _foreign(code.func)
    if not isinstance(code, FunctionType):
        return callable(code) and not isinstance(code, type) and not is_stock(type(code))
    if code.__globals__.get("__name__", "").partition(".")[0] not in _STOCK_PACKAGES:
        return True
    return _foreign(getattr(code, "__wrapped__", None))


def _callees(function: Any, seen: set[str]) -> Iterator[tuple[str, Any]]:
    """The globals that a function names, and those of the functions of its own module among them."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if isinstance(function, FunctionType):
        for name in set(function.__code__.co_names) & function.__globals__.keys() - seen:
            seen.add(name)
            value = function.__globals__[name]
            yield name, value
            if getattr(value, "__module__", None) == function.__module__:
                yield from _callees(value, seen)


def patched_class(kind: type[nn.Module]) -> bool:
    """Whether its `forward`, or a function that it calls, is not transformers' own."""
    return _foreign(kind.forward) or any(_foreign(value) for _, value in _callees(kind.forward, set()))


def patched_instance(module: nn.Module) -> bool:
    forward = compat.instance_forward(module)
    restored = isinstance(forward, MethodType) and forward.__func__ is type(module).forward
    return forward is not None and not restored


def own_attention(config: Any, attention: nn.Module) -> bool:
    """Whether the attention function that the config selects is the user's."""
    name = compat.attention_implementation(config)
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    return _foreign(ALL_ATTENTION_FUNCTIONS.get(name, eager))


def changed_parts(root: nn.Module) -> bool:
    """Whether anything inside a module has hooks or code that is not stock.

    An adapted or quantised linear layer is no such change: it takes each token by itself.
    """
    kinds: set[type[nn.Module]] = set()

    def changed(module: nn.Module) -> bool:
        if hasattr(module, "in_features"):
            return any(map(compat.user_hooks, module.modules()))
        if not isinstance(module, nn.ModuleList):
            kinds.add(type(module))
        return compat.user_hooks(module) or patched_instance(module) or any(map(changed, module.children()))

    return changed(root) or any(map(patched_class, kinds))

"""Finding what a user has changed in a model: hooks, patched code, and modules of their own."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmdecode import compat

_STOCK_PACKAGES = frozenset({"transformers", "torch", "kernels", "builtins", "contextlib", "functools", "typing"})
# What the model's own pass gives to a layer, and our loop does not.
_WITHHELD = frozenset({"attention_mask", "position_ids", "cache_position", *compat.CACHE_KEYWORDS})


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


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _callees(function: Any, seen: set[str]) -> Iterator[tuple[str, Any]]:
    """The globals that a function names, and those of the functions of its own module among them."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if isinstance(function, nn.Module):  # transformers wraps a function in one, so that a kernel can replace it
        for inner in _enclosed(type(function).forward):
            yield from _callees(inner, seen)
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


def own_generate(model: Any) -> bool:
    """Whether its `generate` is the user's, or remote code."""
    return _foreign(getattr(model, "generate", None))


def own_attention(config: Any, attention: nn.Module) -> bool:
    """Whether the attention function that the config selects is the user's."""
    name = compat.attention_implementation(config)
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    return _foreign(ALL_ATTENTION_FUNCTIONS.get(name, eager))


def patched_attention_operator() -> bool:
    return _foreign(nn.functional.scaled_dot_product_attention)


def withheld_argument(module: nn.Module) -> str | None:
    """An argument that our loop does not pass, and that a hook or patch on this module names.

    Such code usually acts on the image's places, which a trial on a few tokens does not reach.
    """
    code = [*compat.keyword_hooks(module), compat.instance_forward(module)]
    if is_stock(type(module)):
        code.append(type(module).forward)
    return min(_WITHHELD.intersection(_words(code, set())), default=None)


def _words(values: Iterable[Any], seen: set[int]) -> Iterator[str]:
    """The parameters and string constants of the user's code among `values`, and of the code that it refers to."""
    for value in values:
        if id(value) not in seen and (isinstance(value, CodeType) or _foreign(value)):
            seen.add(id(value))
            if isinstance(value, CodeType):
                yield from value.co_varnames
                yield from (constant for constant in value.co_consts if isinstance(constant, str))
            yield from _words(_parts(value), seen)


def _parts(code: Any) -> Iterator[Any]:
    if isinstance(code, CodeType):
        yield from code.co_consts
    elif isinstance(code, partial):
        yield code.func
    elif isinstance(code, FunctionType):
        yield code.__code__
        yield from map(code.__globals__.get, code.__code__.co_names)
        yield from _enclosed(code)
    elif isinstance(code, MethodType):
        yield code.__func__
        yield from vars(type(code.__self__)).values()
    else:
        yield from vars(type(code)).values()


def changed_parts(root: nn.Module) -> bool:
    """Whether anything inside a module has hooks or code that is not stock.

    An adapted or quantised linear layer is no such change: it takes each token by itself.
    """
    kinds: set[type[nn.Module]] = set()

    def changed(module: nn.Module) -> bool:
        if hasattr(module, "in_features"):
            kinds.update(filter(is_stock, [type(module)]))
            return any(map(compat.user_hooks, module.modules())) or patched_instance(module)
        if not isinstance(module, nn.ModuleList):
            kinds.add(type(module))
        return compat.user_hooks(module) or patched_instance(module) or any(map(changed, module.children()))

    return changed(root) or any(map(patched_class, kinds))

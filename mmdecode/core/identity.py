"""A method's key: a text that is equal, in any process, only for the same code with the same settings."""

from __future__ import annotations

import copyreg
import dis
import hashlib
import importlib
import importlib.util
import logging
import site
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cached_property
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmdecode import compat
from mmdecode.core.notation import is_plain, outline, settings

_PACKAGE = "mmdecode"
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
# What Python notes in a class. None of it is behaviour, and some of it differs between processes.
_BOOKKEEPING = frozenset(
    {
        *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"),
        *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
        *("__dataclass_fields__", "__dataclass_params__", "__repr__", "__slotnames__", "_abc_impl"),
    }
)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_ORIGINS = ("name_or_path", "transformers_version")  # where a model came from, and not what it is
_NOT_SETTINGS = (*_ORIGINS, "architectures", "dtype")  # saving a model adds these two to its configuration

_after_use: dict[int, tuple[str, str]] = {}  # by a method's id: what it hashed to after a run, and its key before


class _UnidentifiableError(Exception):
    """A value that has nothing but its address to tell it from others."""


def method_key(method: Any) -> str | None:
    key = _present_key(method)
    after, before = _after_use.get(id(method), (None, None))
    return before if key == after else key


@contextmanager
def keeping_keys(methods: Iterable[Any]) -> Iterator[None]:
    """What `methods` count or cache during the block leaves their keys alone. Any later change gives a new key."""
    distinct = {id(method): method for method in methods}
    keys = {address: method_key(method) for address, method in distinct.items()}
    try:
        yield
    finally:
        for address, method in distinct.items():
            if (before := keys[address]) and (after := _present_key(method)):
                if address not in _after_use:
                    weakref.finalize(method, _after_use.pop, address, None)
                _after_use[address] = (after, before)


def is_own(kind: type) -> bool:
    return _package(kind.__module__) == _PACKAGE


def _present_key(method: Any) -> str | None:
    if is_own(type(method)) and _says_all(method):
        return outline(method)
    hasher = _Hasher(_plug_in_packages(type(method)))
    try:
        hasher.add(method)
    except Exception as error:  # other people's objects refuse to be read in many ways
        logging.getLogger(__name__).info("%s has no key: %r", method.name, error)
        return None
    return f"{outline(method)}#{hasher.hexdigest()[:16]}"


def _plug_in_packages(kind: type) -> set[str]:
    """Those of a method's classes. A base class that is no method, such as `nn.Module`, stays a library's."""
    return {_package(base.__module__) for base in kind.__mro__ if any(map(is_own, base.__mro__))}


def _says_all(method: Any) -> bool:
    """Whether a built-in method's outline tells it from every other."""
    named = {item.name: item for item in settings(type(method))}
    for name, value in _attributes(method).items():
        if name not in named or not is_plain(value):
            return False
        if isinstance(value, str) and named[name].default is None and (value == "none" or value.isdigit()):
            return False  # reads as None, or as a number
    return True


def _attributes(value: object) -> dict[str, Any]:
    """An object's attributes by name, without those that are known to be caches."""
    kind = type(value)
    found = dict(getattr(value, "__dict__", {}))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and hasattr(value, name):  # a slot
                found[name] = getattr(value, name)
    caches = {name for name in found if isinstance(getattr(kind, name, None), cached_property)}
    for base in filter(is_dataclass, kind.__mro__):
        caches |= {item.name for item in fields(base) if not item.init and (is_own(base) or not item.compare)}
    return {name: found[name] for name in sorted(found.keys() - caches)}


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        module = vars(sys.modules[package])
        places = [module.get("__file__"), *module.get("__path__", ())]
    else:
        found = importlib.util.find_spec(package) if package else None
        places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return any(place.startswith(folders) for place in places if isinstance(place, str))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_pure_python(kind: type) -> bool:
    """Whether all of an instance's state is in its attributes."""
    return not any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in kind.__mro__[:-1])


class _Hasher:
    """Hashes all that can be reached from a value. The user's code counts by its content, and a library's by name."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages  # the method's own, which are followed even if they are installed
        self._hash = hashlib.sha256()
        # Each object's number, for cycles. Holding the object stops another from taking its address.
        self._seen: dict[int, tuple[int, object]] = {}

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._write(repr(value))
        elif type(value) is tuple:
            self._all("tuple", value)
        elif type(value) is frozenset:
            self._unordered(value)
        elif id(value) in self._seen:
            self._write(f"object {self._seen[id(value)][0]}")
        else:
            self._note(value)
            self._first_sight(value)

    def _write(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _note(self, value: object) -> None:
        self._seen.setdefault(id(value), (len(self._seen), value))

    def _all(self, tag: str, values: Sequence[Any]) -> None:
        self._write(f"{tag} {len(values)}")
        for value in values:
            self.add(value)

    def _unordered(self, values: Iterable[Any]) -> None:
        """A set's order differs between processes, so each member is hashed by itself."""
        digests = []
        for value in values:
            own = _Hasher(self._packages)
            own._seen = {} if type(value) in _ATOMS else dict(self._seen)
            own.add(value)
            digests.append(own.hexdigest())
        self._all("set", sorted(digests))

    def _is_library(self, module: str | None) -> bool:
        package = _package(module)
        if package == _PACKAGE or package in sys.stdlib_module_names:
            return True
        return package not in self._packages and _is_installed(package)

    def _first_sight(self, value: Any) -> None:
        if type(value) is list:
            self._all("list", value)
        elif type(value) in (dict, MappingProxyType):
            self._all("dict", list(value.items()))
        elif type(value) is set:
            self._unordered(value)
        elif isinstance(value, Tensor):
            self._tensor(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            self._all("array", (str(value.dtype), value.shape))
            self._hash.update(value.tobytes())
        elif isinstance(value, nn.Module):
            self._network(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, ModuleType):
            self._all("module", (value.__name__,))
        elif (parts := _wrapped(value)) is not None:
            self._all(type(value).__name__, parts)
        else:
            self._object(value)

    def _tensor(self, tensor: Tensor) -> None:
        self._all("tensor", (str(tensor.dtype), tuple(tensor.shape)))
        values = tensor.detach().cpu().to_dense().flatten()
        # A lone value may have any stride, and only a stride of 1 can be viewed as bytes.
        values = values.contiguous() if len(values) > 1 else values.new_tensor(values.tolist())
        self._hash.update(values.view(torch.uint8).numpy().data)

    def _network(self, network: nn.Module) -> None:
        """A library's private attributes are its caches. Its public ones, the weights and the hooks decide."""
        own = {name: value for name, value in _attributes(network).items() if name not in _MODULE_BOOKKEEPING}
        if self._is_library(type(network).__module__):
            own = {name: value for name, value in own.items() if not name.startswith("_") and name not in _ORIGINS}
        hooks = compat.forward_hooks(network)
        # transformers adds hooks of its own on first use.
        hooks = [hook for hook in hooks if _package(getattr(hook, "__module__", None)) != "transformers"]
        self._all("network", (type(network), own, *compat.registries(network), hooks))

    def _class(self, kind: type) -> None:
        if self._is_library(kind.__module__):
            # Only the package, since classes move between its modules.
            self._all("library class", (_package(kind.__module__), kind.__qualname__))
            return
        self._all("class", (kind.__name__, kind.__bases__))
        self._constants({name: member for name, member in vars(kind).items() if name not in _BOOKKEEPING})

    def _constants(self, named: dict[str, Any]) -> None:
        """Values that code refers to. Here a bare `object()` is a marker, which its name identifies."""
        for name in sorted(named):
            if type(named[name]) is object:
                self._note(named[name])
            self.add((name, named[name]))

    def _function(self, function: FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        if self._is_library(module):
            self._all("library function", (_package(module), code.co_qualname))
            if "<" not in code.co_qualname:  # neither a lambda nor made by a call, so its name says all
                return
            self._code(code)
        else:
            self._code(code)
            self._globals(function)
            self.add(vars(function))
        defaults = {f"default {number}": value for number, value in enumerate(function.__defaults__ or ())}
        self._constants({**defaults, **(function.__kwdefaults__ or {})})
        self._constants(dict(zip(code.co_freevars, map(_content, function.__closure__ or ()), strict=True)))
        for value in (*defaults.values(), *map(_content, function.__closure__ or ())):
            self._members(value, code)

    def _code(self, code: CodeType) -> None:
        """Instructions and constants, without the file, the line numbers and the docstring."""
        for part in _codes(code):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(part)]
            steps = [(name, None if isinstance(value, CodeType) else value) for name, value in steps]
            self._all("code", (part.co_argcount, part.co_varnames, part.co_exceptiontable, *steps))

    def _globals(self, function: FunctionType) -> None:
        """The helpers and constants that a function names, and the modules that it imports as it runs."""
        space, code = function.__globals__, function.__code__
        steps = [step for part in _codes(code) for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used = {name: space[name] for name in sorted(names & space.keys() - {"__name__", "__file__"})}
        self._constants(used)
        for value in used.values():
            self._members(value, code)
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, wanted = (earlier.argval for earlier in steps[place - 2 : place])
                self._members(self._imported(step.argval, space, wanted, level), code)

    def _imported(self, name: str, space: dict[str, Any], wanted: Any, level: int) -> ModuleType | None:
        if not level and self._is_library(name):
            return None
        try:
            return importlib.__import__(name, space, None, wanted or (), level)
        except ImportError:  # the function may do without it
            return None

    def _members(self, module: object, code: CodeType, outer: tuple[object, ...] = ()) -> None:
        """What `code` may take from one of the user's modules, as in `helpers.scale`."""
        if not isinstance(module, ModuleType) or module in outer or self._is_library(module.__name__):
            return
        names = {name for part in _codes(code) for name in part.co_names if not name.startswith("__")}
        used = {name: vars(module)[name] for name in sorted(names & vars(module).keys())}
        self._constants(used)
        for value in used.values():
            self._members(value, code, (*outer, module))

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is object:
            raise _UnidentifiableError("a bare object")
        if _package(kind.__module__) == "transformers" and (described := _described(value)) is not None:
            self._all("described", (kind, described))
        elif _is_pure_python(kind) and (is_own(kind) or not self._is_library(kind.__module__)):
            self._all("instance", (kind, _attributes(value)))
        else:
            self._pickled(value)

    def _pickled(self, value: Any) -> None:
        """By the parts that pickle would store. It refuses locks, open files and the like."""
        reducer = copyreg.dispatch_table.get(type(value))
        parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(parts, str):  # the name of a constant, such as `torch.float32`
            self._all("constant", (type(value), parts, getattr(value, "__wrapped__", None)))
        else:
            self._all("pickled", [list(part) if isinstance(part, Iterator) else part for part in parts])


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return ...


def _wrapped(value: Any) -> tuple[Any, ...] | None:
    """What one of Python's wrappers around a function consists of; `None` for any other value."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType):
        return value.__module__, value.__qualname__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, MemberDescriptorType | GetSetDescriptorType):
        return (value.__name__,)
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return (value.__wrapped__,)
    return None


def _described(value: Any) -> Any:
    """transformers' tokenizers and configurations, without what depends on their use or their origin."""
    if hasattr(type(value), "get_vocab"):
        return tuple(sorted(value.get_vocab().items())), value.chat_template
    if hasattr(type(value), "to_diff_dict"):
        return _without_origins(value.to_dict())
    return None


def _without_origins(described: Any) -> Any:
    if not isinstance(described, dict):
        return described
    names = [name for name in described if not str(name).startswith("_") and name not in _NOT_SETTINGS]
    return tuple((name, _without_origins(described[name])) for name in sorted(names, key=str))

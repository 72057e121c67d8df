"""Methods by name: the built-in ones, those of installed plug-ins, and the `name:key=value` notation."""

import math
import os
import re
import types
from collections.abc import Iterable, Sequence
from dataclasses import Field, fields, is_dataclass
from importlib.metadata import entry_points
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from mmdecode import dropping, hallucination, image_ar, speculative
from mmdecode.core.method import Drafter, Method
from mmdecode.errors import MMDecodeError, require, unknown

Methods = Method | str | Iterable[Method | str] | None

ENTRY_POINTS = "mmdecode.methods"
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def builtin() -> dict[str, type[Method]]:
    packages = (hallucination, speculative, dropping, image_ar)
    exports = (getattr(package, name) for package in packages for name in package.__all__)
    return {kind.__name__.lower(): kind for kind in exports if isinstance(kind, type) and issubclass(kind, Method)}


def names() -> list[str]:
    return list(dict.fromkeys([*builtin(), *(point.name.lower() for point in entry_points(group=ENTRY_POINTS))]))


def lookup(name: str) -> type[Method]:
    if kind := builtin().get(name.lower()):
        return kind
    for point in entry_points(group=ENTRY_POINTS):
        if point.name.lower() == name.lower():
            try:
                kind = point.load()
            except (ImportError, AttributeError) as error:
                raise MMDecodeError(f"The plug-in method {name!r} ({point.value}) failed to load: {error}") from error
            require(isinstance(kind, type) and issubclass(kind, Method), f"{point.value} is not a method class.")
            return kind
    raise unknown("method", name, names())


def settings(kind: type[Method]) -> list[Field[Any]]:
    return [item for item in fields(kind) if item.init] if is_dataclass(kind) else []


def resolve(methods: Methods) -> list[Method]:
    """Method objects from objects and specs. A string may join several specs with `+`."""
    resolved: list[Method] = []
    listed = isinstance(methods, Iterable) and not isinstance(methods, str)
    given: Any = () if methods is None else methods if listed else [methods]
    for item in given:
        if isinstance(item, str):
            resolved += map(parse, re.split(r"\+(?=\s*[A-Za-z])", item))
        elif isinstance(item, Method):
            resolved.append(item)
        elif isinstance(item, type) and issubclass(item, Method):
            raise MMDecodeError(f"Pass an instance, {item.__name__}(), not the class.")
        else:
            raise MMDecodeError(f"A method is an object such as mm.VCD() or a spec such as 'vcd', not {item!r}.")
    return resolved


def parse(spec: str) -> Method:
    name, _, rest = spec.partition(":")
    kind = lookup(name.strip())
    known, hints, values = [item.name for item in settings(kind)], get_type_hints(kind), {}
    # A comma separates settings only before `key=`, so that lists and sentences may hold commas.
    for part in re.split(r",(?=\s*[\w-]+\s*=)", rest.strip(", ")) if rest.strip(", ") else ():
        key, equals, text = (piece.strip() for piece in part.partition("="))
        key = key.replace("-", "_")
        require(equals, f"Cannot read {part!r} in {spec!r}. Write settings as name:key=value,key=value.")
        if key not in known:
            raise unknown(f"{kind.__name__} setting", key, known)
        require(key not in values, f"{key} is given twice in {spec!r}.")
        try:
            values[key] = _convert(text, hints[key])
        except (ValueError, KeyError):
            wanted = hints[key].__name__ if type(hints[key]) is type else str(hints[key]).replace("typing.", "")
            raise MMDecodeError(f"{kind.__name__}'s {key} must be of type {wanted}, not {text!r}.") from None
    try:
        return kind(**values)
    except TypeError as error:
        raise MMDecodeError(f"Cannot make {spec!r}: {error}") from None


def _convert(text: str, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        if type(None) in arguments and text.lower() in ("none", "auto"):
            return None
        for option in arguments:
            try:
                return _convert(text, option)
            except (ValueError, KeyError):
                continue
    elif origin is Literal:
        return {str(option): option for option in arguments}[text]
    elif origin in (tuple, list, Sequence):
        items: list[Any] = []
        for piece in re.split(r"[,/ ]+", text.strip("()[], ")):
            span = re.fullmatch(r"(\d{1,4})(?:-|\.\.)(\d{1,4})", piece) if arguments[0] is int else None
            items += range(int(span[1]), int(span[2]) + 1) if span else [_convert(piece, arguments[0])]
        return tuple(items)
    elif hint is bool:
        return _BOOLEANS[text.lower()]
    elif hint is str or hint is int or (hint is float and math.isfinite(float(text))):
        return hint(text)
    raise ValueError(text)


def spec(method: Method) -> str:
    """A method with all its settings, in the notation that `parse` reads."""
    pairs = ",".join(f"{item.name}={show(getattr(method, item.name))}" for item in settings(type(method)))
    return method.name.lower() + (f":{pairs}" if pairs else "")


def show(value: object) -> str:
    if isinstance(value, tuple | list | range):
        return "/".join(map(show, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float | os.PathLike) else f"<{type(value).__name__}>"


def with_drafter(methods: Sequence[Method], num_beams: int | None) -> list[Method]:
    """`methods` and `NGram`, unless they have a drafter already or search in a way that takes none."""
    own_search = any(type(method).search is not Method.search for method in methods)
    if own_search or (num_beams or 1) > 1 or any(isinstance(method, Drafter) for method in methods):
        return list(methods)
    return [*methods, speculative.NGram()]

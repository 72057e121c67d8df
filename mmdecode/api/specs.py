"""Methods in the notation `name:key=value+name`, and back."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import MISSING
from typing import Any, get_type_hints

from mmdecode.api import local_methods, sweeps
from mmdecode.api.registry import builtin, lookup, names
from mmdecode.api.spec_values import bare, read_value, write_value
from mmdecode.api.splitting import quote, split_methods, split_settings
from mmdecode.core.method import Method
from mmdecode.core.notation import settings, written, written_settings
from mmdecode.errors import MMDecodeError, require, unknown

Methods = Method | str | Iterable[Method | str] | None

NO_METHOD = ("baseline", "none", "plain")  # what a comparison takes for a set without methods
_MOST_PLUSES = 8  # in a path without quotes


def resolve(methods: Methods) -> list[Method]:
    """Method objects from objects and specs. A string may join several specs with `+`."""
    resolved: list[Method] = []
    listed = isinstance(methods, Iterable) and not isinstance(methods, str)
    given: Any = () if methods is None else methods if listed else [methods]
    for item in given:
        if isinstance(item, str):
            resolved += map(parse, split(item))
        elif isinstance(item, Method):
            resolved.append(item)
        elif isinstance(item, type) and issubclass(item, Method):
            raise MMDecodeError(f"Pass an instance, {item.__name__}(), not the class.")
        else:
            raise MMDecodeError(f"A method is an object such as mm.VCD() or a spec such as 'vcd', not {item!r}.")
    return resolved


def resolve_builtin(text: str) -> list[Method]:
    """For specs from a stranger. It runs no local file and loads no plug-in; a setting may still name a path."""
    sweeps.refuse(text)
    pieces = split_methods(text)
    for name, _ in map(_name_and_settings, pieces):
        if name.lower() not in builtin():
            raise unknown("built-in method", name, builtin())
    return [*map(parse, pieces)]


def split(text: str) -> list[str]:
    """The specs that `text` joins with `+`. A path may hold one without quotes, if there is no other reading."""
    sweeps.refuse(text)
    pieces, specs = split_methods(text), list[str]()
    while pieces:
        count = next((count for count in range(_MOST_PLUSES + 1, 1, -1) if _is_one_path(pieces[:count])), 1)
        piece, pieces = "+".join(pieces[:count]), pieces[count:]
        if specs and "=" in specs[-1] and not _stands_alone(piece):
            _refuse_stray(piece, specs[-1])
        specs.append(piece)
    return specs


def _stands_alone(piece: str) -> bool:
    """Whether it may be a method of its own, or else an option or the baseline of a comparison."""
    name = piece.partition(":")[0].strip().lower()
    if re.match(r"[\w-]+\s*=", name) or name in NO_METHOD or local_methods.NAME.match(piece):
        return True
    if name not in names():
        return False
    return ":" in piece or all(
        item.default is not MISSING or item.default_factory is not MISSING for item in settings(lookup(name))
    )


def _is_one_path(pieces: Sequence[str]) -> bool:
    """Whether a value that starts in the first piece and ends in the last names something on the disk."""
    if len(pieces) > 1 and (local := local_methods.NAME.match("+".join(pieces))):
        is_whole = local["path"].count("+") == len(pieces) - 1
        if is_whole and not _stands_alone(pieces[0]) and os.path.isfile(os.path.expanduser(local["path"])):
            return True
    if len(pieces) < 2 or "=" not in pieces[0]:
        return False
    start = split_settings(pieces[0])[-1].partition("=")[2]
    path = "+".join([start, *pieces[1:-1], split_settings(pieces[-1])[0]])
    return os.path.exists(os.path.expanduser(path.strip())) and not all(map(_stands_alone, pieces[1:]))


def _refuse_stray(piece: str, before: str) -> None:
    try:
        parse(piece)
    except MMDecodeError as error:
        start = split_settings(before.partition(":")[2] or before)[-1]
        key, _, value = start.partition("=")
        example = f"{key.strip()}={quote(f'{value}+{split_settings(piece)[0]}')}"
        raise MMDecodeError(f"{error} If the + is part of a value, put that in quotes, as in {example}.") from None


def _name_and_settings(spec: str) -> tuple[str, str]:
    """The name of a method in a local file has a colon of its own."""
    local = local_methods.NAME.match(spec)
    name = local[0] if local else spec.partition(":")[0]
    return name.strip(), spec[len(name) + 1 :]


def _hints(kind: type[Method]) -> dict[str, Any]:
    try:
        return get_type_hints(kind)
    except NameError as error:
        raise MMDecodeError(f"Cannot read the types of {kind.__name__}'s settings: {error}.") from None


def parse(spec: str) -> Method:
    sweeps.refuse(spec)
    name, rest = _name_and_settings(spec)
    kind = lookup(name)
    known, hints, values = [item.name for item in settings(kind)], _hints(kind) if rest else {}, {}
    for part in _parts(rest):
        key, equals, text = (piece.strip() for piece in part.partition("="))
        key = key.replace("-", "_")
        require(equals, f"Cannot read {part!r} in {spec!r}. Write settings as name:key=value,key=value.")
        if key not in known:
            raise unknown(f"{kind.__name__} setting", key, known)
        require(key not in values, f"{key} is given twice in {spec!r}.")
        try:
            values[key] = read_value(text, hints[key])
        except (ValueError, KeyError):
            wanted = hints[key].__name__ if type(hints[key]) is type else str(hints[key]).replace("typing.", "")
            raise MMDecodeError(f"{kind.__name__}'s {key} must be of type {wanted}, not {text!r}.") from None
    try:
        return kind(**values)
    except TypeError as error:
        raise MMDecodeError(f"Cannot make {spec!r}: {error}") from None


def _parts(text: str) -> list[str]:
    return split_settings(text.strip(", ")) if text.strip(", ") else []


def spec(method: Method) -> str:
    """A method with all its settings, in the notation that `parse` reads."""
    return spec_with(method, written_settings(method))


def spec_with(method: Method, keys: Sequence[str]) -> str:
    """A method with some of its settings. Only a value that would be misread is put in quotes."""
    may_show = written_settings(method)
    values = {key: getattr(method, key) for key in keys if key in may_show}
    try:
        hints = get_type_hints(type(method))
    except NameError:  # a class whose annotations name something local
        hints = {}
    texts = {key: write_value(value, hints.get(key)) for key, value in values.items()}
    if not _splits_back(texts):
        texts = {key: text if _is_safe(text, values[key]) else quote(bare(values[key])) for key, text in texts.items()}
    return written(method.name, texts)


def _splits_back(texts: dict[str, str]) -> bool:
    pairs = [f"{key}={text}" for key, text in texts.items()]
    whole = ",".join(pairs)
    return split_methods(whole) == [whole] and _parts(whole) == pairs and not sweeps.has_sweep(whole)


def _is_safe(text: str, value: object) -> bool:
    """Whether it is read whole, whatever its neighbours are."""
    is_quoted = text == quote(bare(value))
    return is_quoted or (_splits_back({"key": text}) and not re.search(r"""(?:^|=)\s*['"]|[{}]""", text))

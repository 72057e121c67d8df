"""Reading the sets that a comparison is given, of answers or of pictures: specs, methods, options and sweeps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from mmdecode.api import specs, sweeps
from mmdecode.api.splitting import split_settings, unquote
from mmdecode.core import notation
from mmdecode.core.method import Method
from mmdecode.core.notation import has_secret, is_plain
from mmdecode.errors import MMDecodeError, require, unknown

Part = str | Method | Mapping[str, Any]
Set = Part | Sequence[Part]
Sets = Set | Iterable[Set] | Mapping[str, Set]

MOST_SETS = 64  # in a comparison that has a sweep

_TRUTH = {"true": True, "false": False}
_OPTION = re.compile(r"\s*[\w-]+\s*=")


def _swept(sets: Sets) -> Iterator[tuple[str | None, list[Any]]]:
    """Each set's name, if it was given one, and its parts. A sweep gives a set for each of its combinations."""
    listed: Any = [sets] if isinstance(sets, str | Method) else sets or ()
    pairs = listed.items() if isinstance(listed, Mapping) else ((None, parts) for parts in listed)
    named = [(name, list(parts) if isinstance(parts, list | tuple) else [parts]) for name, parts in pairs]
    total = sum(math.prod(sweeps.size(part) for part in parts if isinstance(part, str)) for _, parts in named)
    require(
        total <= max(MOST_SETS, len(named)),
        f"The sweeps make {total:,} sets, and the limit is {MOST_SETS}. Give fewer values, or several comparisons.",
    )
    for name, parts in named:
        alternatives = [sweeps.expand(part) if isinstance(part, str) else [(part, ())] for part in parts]
        for combination in product(*alternatives):
            choices = [choice for _, own in combination for choice in own]
            yield f"{name} ({', '.join(choices)})" if name and choices else name, [part for part, _ in combination]


def parse_sets(sets: Sets, known: Mapping[str, type]) -> Iterator[tuple[str, list[Method], dict[str, Any]]]:
    """Each set's name, methods and options. `known` has the type of each option that a set may have."""
    for given, parts in _swept(sets):
        names, methods, options = [], [], {}
        for part in parts:
            for piece in specs.split(part) if isinstance(part, str) else [part]:
                if isinstance(piece, Mapping) or (isinstance(piece, str) and _OPTION.match(piece)):
                    own = dict(_options(piece, known))
                    options.update(own)
                    names += [
                        f"{key}={value:g}" if type(value) is float else f"{key}={value}" for key, value in own.items()
                    ]
                elif piece not in (None, "", *specs.NO_METHOD):
                    _refuse_answer_file(piece)
                    (method,) = [specs.parse(piece)] if isinstance(piece, str) else specs.resolve([piece])
                    methods.append(method)
                    names.append(piece.strip() if isinstance(piece, str) and not has_secret(method) else _short(method))
        yield str(given or "+".join(names)), methods, options


def _refuse_answer_file(piece: object) -> None:
    is_file = isinstance(piece, str) and re.fullmatch(r"[^=]*\.(?:jsonl?|[ct]sv|parquet|txt)", piece.strip())
    require(not is_file, f"{piece} is not a method. Give a file of answers with --answers.")


def _options(piece: str | Mapping[str, Any], known: Mapping[str, type]) -> Iterator[tuple[str, Any]]:
    pairs: Iterable[tuple[str, Any]]
    if isinstance(piece, str):
        parts = (part.partition("=") for part in split_settings(piece))
        pairs = ((name, unquote(text.strip())) for name, _, text in parts)
    else:
        pairs = ((name, str(value).strip()) for name, value in piece.items())
    for name, value in pairs:
        key = name.strip().replace("-", "_")
        require(key not in ("seed", "seeds"), "A seed is no option of a set. Repeat the sets with --seeds.")
        if key not in known:
            raise unknown("option of a set", key, known)
        try:
            yield key, _TRUTH[value.lower()] if known[key] is bool else known[key](value)
        except (ValueError, KeyError):
            raise MMDecodeError(f"{key} must be of type {known[key].__name__}, not {value!r}.") from None


def _short(method: Method) -> str:
    """A method's spec, without the settings that are at their defaults."""
    values = {item: getattr(method, item.name) for item in notation.settings(type(method))}
    return specs.spec_with(
        method, [item.name for item, value in values.items() if not _is_default(value, item.default)]
    )


def _is_default(value: object, default: object) -> bool:
    """Arrays compare element by element, so only plain values are compared."""
    return value is default or (is_plain(value) and is_plain(default) and value == default)

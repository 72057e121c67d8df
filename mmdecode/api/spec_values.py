"""One setting's value as the text of a spec, and back, by its type."""

import math
import os
import re
import types
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, Union, get_args, get_origin

from mmdecode.api.splitting import QUOTED, quote, unquote
from mmdecode.core.notation import is_plain, show

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ITEM = re.compile(rf"(?:{QUOTED.pattern})(?![^,/ ])|[^,/ ]+")  # of a list


def read_value(text: str, hint: Any) -> Any:
    """A value in quotes is text wherever text is allowed, even if it looks like a number or `none`."""
    inner = unquote(text)
    is_union = get_origin(hint) in (Union, types.UnionType)
    return inner if inner != text and is_union and str in get_args(hint) else _convert(inner, hint)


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
        for piece in _ITEM.findall(text.strip("()[], ")):
            span = re.fullmatch(r"(\d{1,4})(?:-|\.\.)(\d{1,4})", piece) if arguments[0] is int else None
            items += range(int(span[1]), int(span[2]) + 1) if span else [read_value(piece, arguments[0])]
        return tuple(items)
    elif hint is bool:
        return _BOOLEANS[text.lower()]
    elif hint is str or hint is int or (hint is float and math.isfinite(float(text))):
        return hint(text)
    raise ValueError(text)


def bare(value: object) -> str:
    """As `show`, with quotes around the items of a list that need them."""
    if not isinstance(value, tuple | list):
        return show(value)
    return "/".join(quote(item) if isinstance(item, str) and _is_misread_item(item) else show(item) for item in value)


def _is_misread_item(item: str) -> bool:
    return not item or bool(re.search(r"""[,/ ]|^[\s'"(\[\])]|[\s(\[\])]$""", item))


def write_value(value: object, hint: Any) -> str:
    """`show(value)` if that is read back as the value, or if quotes would not help."""
    text = show(value)
    wanted = tuple(value) if isinstance(value, list) else str(value) if isinstance(value, os.PathLike) else value
    for spelling in (text, quote(bare(value))) if is_plain(value) else ():
        with suppress(ValueError, KeyError):
            if read_value(spelling.strip(), hint) == wanted:
                return spelling
    return text

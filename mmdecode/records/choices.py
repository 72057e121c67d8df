"""The options of a multiple-choice question, and its hint."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from mmdecode.records.fields import Record, is_blank, plain
from mmdecode.records.photos import listed

OPTION_LISTS = ("options", "choices", "candidates")
_OPTION_COLUMN = re.compile(r"(?:option|choice)?([a-z])|(?:option|choice)(\d\d?)")


def hint_field(record: Record) -> str | None:
    return next((name for name in record.fields if plain(name) == "hint"), None)


def read_options(record: Record) -> tuple[dict[str, str], list[str]]:
    """The options that are not empty, by letter; and the fields that hold them."""
    for name, value in record.fields.items():
        if plain(name) in OPTION_LISTS and 0 < len(texts := _as_list(value)) <= len(ascii_uppercase):
            return _filled(dict(zip(ascii_uppercase, texts, strict=False))), [name]
    columns = _option_columns(record)
    return _filled({letter: record.fields[name] for letter, name in columns.items()}), list(columns.values())


def option_lines(options: Mapping[str, str]) -> str:
    return "\n".join(options.values() if _are_lettered(options) else map(". ".join, options.items()))


def lists_options(question: str, options: Mapping[str, str]) -> bool:
    """Whether a question has its options in it already, as MathVista's `query` does."""
    if _are_lettered(options):
        return all(text in question for text in options.values())
    return all(re.search(rf"\b{letter}[.):] *{re.escape(text)}", question) for letter, text in options.items())


def _are_lettered(options: Mapping[str, str]) -> bool:
    return all(re.match(rf"\(?{letter}[.):]\s*\S", text) for letter, text in options.items())


def _filled(options: Mapping[str, Any]) -> dict[str, str]:
    return {letter: str(value).strip() for letter, value in options.items() if not is_blank(value)}


def _as_list(value: Any) -> list[Any]:
    value = listed(value)
    if isinstance(value, Mapping) and "".join(map(str, value)).upper() == ascii_uppercase[: len(value)]:
        value = list(value.values())
    is_texts = isinstance(value, list | tuple) and all(isinstance(item, str | int | float | None) for item in value)
    return list(value) if is_texts else []


def _option_columns(record: Record) -> dict[str, str]:
    """`A`, `B`, ... or `option_1`, `option_2`, ... by letter, up to the first gap of two."""
    by_letter, by_number = {}, {}
    for name in record.fields:
        if (match := _OPTION_COLUMN.fullmatch(plain(name))) and match[1]:
            by_letter[ord(match[1]) - ord("a")] = name
        elif match:
            by_number[int(match[2])] = name
    first = min(1, *by_number) if by_number else 0
    places = by_letter if 0 in by_letter else {number - first: name for number, name in by_number.items()}
    columns: dict[str, str] = {}
    for place, letter in enumerate(ascii_uppercase):
        if place in places:
            columns[letter] = places[place]
        elif not columns or place + 1 not in places:
            break
    # A lower-case `a` and `b` alone are more often two things of another kind.
    return columns if len(columns) > 1 and list(columns.values()) != ["a", "b"] else {}

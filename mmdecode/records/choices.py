"""The options of a multiple-choice question, and its hint."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from mmdecode.errors import require
from mmdecode.records.fields import Record, is_blank, plain
from mmdecode.records.photos import listed

OPTION_LISTS = ("options", "choices", "candidates")
_OPTION_COLUMN = re.compile(r"(?:option|choice)?([a-z])|(?:option|choice)(\d\d?)")


def hint_field(record: Record) -> str | None:
    return next((name for name in record.fields if plain(name) == "hint"), None)


def read_options(record: Record) -> tuple[dict[str, str], list[str]]:
    """The options that are not empty, by letter; and the fields that hold them."""
    for name, value in record.fields.items():
        if plain(name) in OPTION_LISTS and (texts := _as_list(value)) is not None:
            require(len(texts) <= len(ascii_uppercase), f"{record.where} has more options than there are letters.")
            return _lettered(texts), [name]
    columns = _option_columns(record)
    return _lettered([record.fields[name] for name in columns]), columns


def option_lines(options: Mapping[str, str]) -> str:
    return "\n".join(text if _is_lettered(letter, text) else f"{letter}. {text}" for letter, text in options.items())


def lists_options(question: str, options: Mapping[str, str]) -> bool:
    """Whether a question has its options in it already, as MathVista's `query` does."""
    return all(
        text in question if _is_lettered(letter, text) else re.search(rf"\b{letter}[.):] *{re.escape(text)}", question)
        for letter, text in options.items()
    )


def _is_lettered(letter: str, text: str) -> bool:
    return text.startswith((f"{letter}. ", f"{letter}) ", f"({letter}) ", f"{letter}: "))


def _lettered(values: list[Any]) -> dict[str, str]:
    pairs = zip(ascii_uppercase, values, strict=False)
    return {letter: str(value).strip() for letter, value in pairs if not is_blank(value)}


def _as_list(value: Any) -> list[Any] | None:
    value = listed(value)
    if isinstance(value, Mapping) and "".join(map(str, value)).upper() == ascii_uppercase[: len(value)]:
        value = list(value.values())
    is_texts = isinstance(value, list | tuple) and all(isinstance(item, str | int | float | None) for item in value)
    return list(value) if is_texts else None


def _option_columns(record: Record) -> list[str]:
    """`A`, `B`, ... or `option_1`, `option_2`, ..., for as long as they follow each other."""
    by_letter, by_number = {}, {}
    for name in record.fields:
        if (match := _OPTION_COLUMN.fullmatch(plain(name))) and match[1]:
            by_letter[ord(match[1]) - ord("a")] = name
        elif match:
            by_number[int(match[2])] = name
    places = by_letter if 0 in by_letter else by_number
    first = 1 if places is by_number and 0 not in places else 0
    columns: list[str] = []
    while first + len(columns) in places and len(columns) < len(ascii_uppercase):
        columns.append(places[first + len(columns)])
    return columns if len(columns) > 1 else []

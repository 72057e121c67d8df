"""The `claims` of an answer's line, as far as they have the shape that `verify` writes."""

import sys
from typing import Any, NamedTuple

from mmdecode.scoring.entries import Entry


class Claim(NamedTuple):
    thing: str
    start: int  # characters of the answer
    end: int
    score: float | None
    sentence: str


def claims(entry: Entry, fate: str) -> tuple[Claim, ...]:
    """Other projects' files may use the field for anything, so whatever does not fit is passed over."""
    listed = entry.record.fields.get("claims")
    fitting = [item for item in listed if _fits(item, entry.answer)] if isinstance(listed, list) else []
    return tuple(_claim(item) for item in fitting if item.get("fate") == fate)


def _fits(item: Any, answer: str) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("thing"), str):
        return False
    start, end = item.get("start"), item.get("end")
    return type(start) is int and type(end) is int and 0 <= start <= end <= len(answer)


def _claim(item: dict[str, Any]) -> Claim:
    score: Any = item.get("score")
    sentence = item.get("sentence")
    is_number = type(score) in (int, float) and abs(score) <= sys.float_info.max
    text = sentence if isinstance(sentence, str) else ""
    return Claim(item["thing"], item["start"], item["end"], float(score) if is_number else None, text)

"""Showing users' and models' text in a terminal."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _spelt_out(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def visible(text: str) -> str:
    """`text` on one line, with all control characters spelt out."""
    return _spelt_out(text).replace("\n", "\\n").replace("\t", "\\t")


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot move the cursor, and in the terminal's encoding."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return _spelt_out(text).encode(encoding, "backslashreplace").decode(encoding)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")

"""Opening text in the encodings that editors and spreadsheets write."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO

from charset_normalizer import from_bytes

from mmdecode.errors import MMDecodeError

_BLOCK, _BLOCKS = 2**16, 16
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*..[^\xd8-\xdb][\0-\x7f]|.*[\0-\x7f]")  # in UTF-8, -16 and -32
# Any alphabet decodes as Windows-1252. These are UTF-8, and more accented letters in a row than western words have.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{3}|[\x80-\x9f\xa1-\xff]{4}"
)


def open_text(path: Path) -> TextIO:
    """The file's text, decoded strictly, with every kind of line end read as a newline."""
    sample = _sample(path)
    allowed = _allowed(sample)
    # The order decides among those that decode: on short files, the library's statistics misjudge even valid UTF-8.
    matches = from_bytes(sample, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: allowed.index(match.encoding), default=None)
    if match is None or "\0" in str(match)[:4096] or (match.encoding == "cp1252" and _is_foreign(path)):
        raise undecodable(path)
    return path.open(encoding="utf-8-sig" if match.encoding == "utf_8" else match.encoding)


def undecodable(path: Path) -> MMDecodeError:
    """The error that names the first line which is not plain UTF-8."""
    with path.open(encoding="utf-8", errors="replace") as text:
        line = 1
        while (piece := text.readline(_BLOCK)) and "\ufffd" not in piece and "\0" not in piece:
            line += piece.endswith("\n")
        if "\0" in piece + text.read(_BLOCK):
            return MMDecodeError(f"{path} is not JSON, a table or text, or is damaged: it holds a zero byte.")
    return MMDecodeError(
        f'{path}, line {line}: the text is neither UTF-8 nor Windows-1252. Save it as UTF-8 ("CSV UTF-8" in Excel).'
    )


def _is_foreign(path: Path) -> bool:
    with path.open("rb") as file:
        return any(not block.isascii() and _NOT_WESTERN.search(block) for block in _blocks(file))


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, _BLOCK), b"")


def _sample(path: Path) -> bytes:
    """The file's start, and the first blocks that are not ASCII."""
    with path.open("rb") as file:
        blocks = _blocks(file)
        sample = next(blocks, b"") + b"".join(islice((block for block in blocks if not block.isascii()), _BLOCKS))
        whole = _WHOLE_CHARACTERS.match(sample) if file.read(1) else None
    return whole[0] if whole else sample


def _allowed(sample: bytes) -> list[str]:
    if b"\0" in sample[:2]:
        return ["utf_32", "utf_16_le" if sample[0] else "utf_16_be"]
    is_from_a_mac = b"\r" in sample[:4096] and b"\n" not in sample[:4096]  # Excel's "CSV (Macintosh)"
    return ["utf_8", "utf_16", "utf_32", "mac_roman" if is_from_a_mac else "cp1252"]

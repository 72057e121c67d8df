"""Telling a file that was cut off from a short one, by the sizes that it states.

FFmpeg just stops at the cut. Times cannot tell either: a whole file may hold its last frame for seconds.
"""

import io
from collections.abc import Callable
from typing import IO

_MOST_PARTS = 200_000  # a fragmented MP4 has two for each fragment
_FLV_TAG_HEADER = 11


def is_truncated(file: IO[bytes], format: str) -> bool:
    """`format` is FFmpeg's name for it. One that states no sizes, such as a live recording, counts as whole."""
    before = file.tell()
    try:
        check = _CHECKS.get(format.partition(",")[0])
        return check is not None and check(file, file.seek(0, io.SEEK_END))
    finally:
        file.seek(before)


def _at(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _mp4(file: IO[bytes], length: int) -> bool:
    """Some phones append data of their own, which is no box."""
    offset = 0
    for _ in range(_MOST_PARTS):
        header = _at(file, offset, 16)
        size = int.from_bytes(header[:4])
        size = int.from_bytes(header[8:]) if size == 1 else size
        if len(header) < 8 or size < 8:
            return False
        if offset + size > length:
            return header[4:8] in (b"mdat", b"moof", b"moov")
        offset += size
    return False


def _matroska(file: IO[bytes], length: int) -> bool:
    """A header and then one segment, each with four bytes of name and a size of variable width."""
    offset = 0
    for _ in range(2):
        field = _at(file, offset + 4, 8)
        width = 9 - field[0].bit_length() if field else 9
        size, unknown = int.from_bytes(field[:width]), 2 ** (7 * width) - 1
        if width > 8 or size & unknown == unknown:
            return False
        offset += 4 + width + (size & unknown)
    return offset > length


def _avi(file: IO[bytes], length: int) -> bool:
    offset = 0
    while (header := _at(file, offset, 8))[:4] == b"RIFF" and header[4:] != b"\xff" * 4:
        offset += 8 + int.from_bytes(header[4:], "little")
    return offset > length


def _flv(file: IO[bytes], length: int) -> bool:
    """Each tag is followed by its own size."""
    size = int.from_bytes(_at(file, length - 4, 4))
    return size > length - 4 or int.from_bytes(_at(file, length - 3 - size, 3)) + _FLV_TAG_HEADER != size


_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {"mov": _mp4, "matroska": _matroska, "avi": _avi, "flv": _flv}

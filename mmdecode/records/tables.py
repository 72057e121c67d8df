"""CSV and TSV as spreadsheets save them, and MME's tables without a header."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import TextIO

from mmdecode.errors import MMDecodeError, require
from mmdecode.records.fields import Record, is_known, plain
from mmdecode.records.photos import is_media_name

Row = tuple[int, list[str]]  # a line number and the cells that start on it

MAX_LINE = 2**26  # characters, which leaves room for images in base64
_DELIMITERS = "\t,;|"
_HEAD = 50  # lines in which the header is looked for
_POSITIONS = ("image", "question", "label", "answer")  # of a table without a header, as in MME's results


def read_table(text: TextIO, source: str) -> Iterator[Record]:
    rest = bounded_lines(text, source)
    head = list(islice(rest, _HEAD))
    lines = chain(head, rest)
    samples = {delimiter: _sample(head, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda delimiter: _fitness(samples[delimiter]))
    if not (rows := samples[delimiter]):
        return
    if all(len(cells) == 1 for _, cells in rows):
        delimiter = "\t"  # one column, in which commas are text
    start, first = _first_row(rows)
    if not is_media_name(first[0]):
        yield from _with_header(_rows(lines, delimiter, source, start), source)
        return
    body = (
        split_tabs(islice(lines, start - 1, None), start)
        if delimiter == "\t"
        else _rows(lines, delimiter, source, start)
    )
    yield from _without_header(body, source)


def read_rows(rows: Iterator[Row], source: str) -> Iterator[Record]:
    """The records of a table that is split into cells already."""
    head = [(line, _trimmed(cells)) for line, cells in islice(rows, _HEAD)]
    start, first = _first_row(head)
    body = chain((row for row in head if row[0] >= start), rows)
    yield from _without_header(body, source) if is_media_name(first[0]) else _with_header(body, source)


def bounded_lines(text: TextIO, source: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
        require(len(line) <= MAX_LINE, f"{source}, line {number} is past the limit of {MAX_LINE:,} characters.")
        yield line


def _without_header(body: Iterable[Row], source: str) -> Iterator[Record]:
    for line, cells in body:
        require(
            len(cells) <= len(_POSITIONS)
            and is_media_name(cells[0])
            and "".join(cells[1:2]).lower() not in ("yes", "no"),
            f"{source}, line {line}: a table without a header holds an image file, a question, a label and an "
            "answer, in that order. Add a header row.",
        )
        fields = dict(zip(_POSITIONS, cells, strict=False))
        if len(cells) > 2 and source.lower().endswith(".txt"):
            fields["category"] = PurePath(source).stem
        yield Record(fields, source, line)


def split_tabs(lines: Iterable[str], start: int = 1) -> Iterator[Row]:
    """MME's files are not quoted, so a quotation mark is text unless a spreadsheet has wrapped the cell in them."""
    for line, text in enumerate(lines, start):
        if text.strip():
            try:
                (cells,) = csv.reader([text], delimiter="\t", strict=True)
            except csv.Error:
                cells = text.split("\t")
            yield line, _trimmed([cell.strip() for cell in cells], len(_POSITIONS))


def _trimmed(cells: list[str], least: int = 0) -> list[str]:
    """Without the empty cells at its end, beyond the first `least`."""
    end = len(cells)
    while end > least and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _rows(lines: Iterable[str], delimiter: str, source: str, start: int = 1, strict: bool = True) -> Iterator[Row]:
    """The rows from line `start` that are not blank."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(islice(lines, start - 1, None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = start
    try:
        for cells in reader:
            if any(cells := [cell.strip().lstrip("\ufeff").rstrip("\x1a") for cell in cells]):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise MMDecodeError(
            f"{source}, line {line}: {error}. Put the cell in double quotes, and double those inside it."
        ) from None


def _sample(head: list[str], delimiter: str) -> list[Row]:
    try:
        return [(line, _trimmed(cells)) for line, cells in _rows(head, delimiter, "", strict=False)]
    except MMDecodeError:
        return []


def _known(cells: list[str]) -> int:
    return sum(map(is_known, cells))


def _fitness(rows: list[Row]) -> tuple[int, int, int]:
    """How well a delimiter splits: into known column names, then file names, then rows of one width."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    images = sum(any(map(is_media_name, cells)) for _, cells in rows)
    return max((_known(cells) for _, cells in rows), default=0), images, max(widths.values(), default=0)


def _first_row(rows: list[Row]) -> Row:
    """The header, or the first data where there is none. Titles and notes above it are passed over."""
    data = next((number for number, (_, cells) in enumerate(rows) if any(map(is_media_name, cells))), len(rows))
    width = Counter(sum(map(bool, cells)) for _, cells in rows[data:] or rows).most_common(1)[0][0]
    best = max(rows[:data] or rows[:1], key=lambda row: (_known(row[1]), min(sum(map(bool, row[1])), width)))
    return best if _known(best[1]) or sum(map(bool, best[1])) >= width or data == len(rows) else rows[data]


def _with_header(rows: Iterator[Row], source: str) -> Iterator[Record]:
    line, header = next(rows)
    require(not any(map(is_media_name, header)), f"{source}, line {line}: the table needs a header row.")
    for name, count in Counter(plain(name) or name for name in header if name).items():
        require(count == 1, f"{source}, line {line}: {count} columns are called {name!r}. Rename or remove one.")
    width = len(_trimmed(header))
    for line, cells in rows:
        if cells == header:  # where two files were joined
            continue
        require(
            not any(cells[width:]),
            f"{source}, line {line} has {len(_trimmed(cells))} cells, and the header has {width}. "
            "Put a cell that holds the separator in double quotes.",
        )
        require(
            len(cells) > 1 or len(header) == 1 or is_media_name(cells[0]),
            f"{source}, line {line} has one cell, and the header has {len(header)}. Remove the line if it is a note.",
        )
        padded = [*cells, *[""] * len(header)]
        yield Record({name: cell for name, cell in zip(header, padded, strict=False) if name}, source, line)

"""A run as CSV or Parquet, with a row for every line and a column for every field."""

import csv
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mmdecode.errors import require
from mmdecode.exporting.saved_run import Line, SavedRun
from mmdecode.utils.spreadsheets import inert

_SPREAD = ("confidence", "unforced_confidence", "stats")  # their keys become columns
_MOST_COLUMNS = 10_000
_ROWS = 1024  # of a Parquet row group
_EXACT_FLOAT, _INT64 = 2**53, 2**63


def write_csv(saved: SavedRun, path: Path) -> int:
    names = list(_kinds(saved))
    # Excel takes a file without a byte-order mark for its own code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in _rows(saved))
    return saved.size


def write_parquet(saved: SavedRun, path: Path) -> int:
    import pyarrow
    import pyarrow.parquet

    types = {name: _arrow_type(kinds) for name, kinds in _kinds(saved).items()}
    schema = pyarrow.schema([(_encodable(name), own or pyarrow.string()) for name, own in types.items()])
    rows = _rows(saved)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, _ROWS)):
            columns = [[row.get(name) if own else _text(row.get(name)) for row in batch] for name, own in types.items()]
            writer.write_table(pyarrow.table(columns, schema=schema))
    return saved.size


def _rows(saved: SavedRun) -> Iterator[Line]:
    for line in saved.lines():
        row: Line = {}
        for name, value in line.items():
            is_spread = name in _SPREAD and isinstance(value, dict)
            row |= {f"{name}.{key}": item for key, item in value.items()} if is_spread else {name: value}
        yield row


def _kinds(saved: SavedRun) -> dict[str, set[str]]:
    kinds: dict[str, set[str]] = {}
    for row in _rows(saved):
        for name, value in row.items():
            kinds.setdefault(name, set()).update([] if value is None else [_kind(value)])
        require(len(kinds) <= _MOST_COLUMNS, f"{saved.path} has more than {_MOST_COLUMNS:,} different fields.")
    return kinds


def _kind(value: Any) -> str:
    if type(value) is int:
        return "int" if abs(value) < _EXACT_FLOAT else "long" if abs(value) < _INT64 else "str"
    is_texts = isinstance(value, list) and all(isinstance(item, str) and item == _encodable(item) for item in value)
    return "texts" if is_texts else type(value).__name__


def _arrow_type(kinds: set[str]) -> Any:
    """`None` for text, which is also what a column of mixed or nested values becomes."""
    import pyarrow

    choices = [
        ({"bool"}, pyarrow.bool_()),
        ({"int", "long"}, pyarrow.int64()),
        ({"int", "float"}, pyarrow.float64()),
        ({"texts"}, pyarrow.list_(pyarrow.string())),
    ]
    return next((own for allowed, own in choices if kinds and kinds <= allowed), None)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _text(value: Any) -> str | None:
    if value is None:
        return None
    return _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _cell(value: Any) -> str:
    text = _text(value) or ""
    return text if isinstance(value, int | float) else inert(text)

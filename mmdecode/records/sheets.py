"""Excel's workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, Note, require
from mmdecode.records.fields import Record
from mmdecode.records.tables import Row, read_rows

MAX_UNPACKED = 2**30  # bytes


def read_workbook(path: Path, source: str, note: Note) -> Iterator[Record]:
    """The first visible sheet that is not empty. Its cells are text, as they would be in a CSV file."""
    from openpyxl import load_workbook

    try:
        _check_archive(path, source)
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which do not matter here
                book = load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                sheets = [own for own in book.worksheets if own.sheet_state == "visible" and next(_rows(own), None)]
                if len(sheets) > 1:
                    note(
                        f"{source}: only the sheet {sheets[0].title!r} is read. To include "
                        f"{', '.join(repr(own.title) for own in sheets[1:])}, save each as a file of its own."
                    )
                yield from read_rows(_rows(sheets[0]), source) if sheets else ()
    except MMDecodeError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise MMDecodeError(f"{source} is a damaged workbook ({error!r:.100}). Save it as CSV.") from None


def _check_archive(path: Path, source: str) -> None:
    with zipfile.ZipFile(path) as archive:
        is_a_workbook = "xl/workbook.xml" in archive.namelist()
        require(is_a_workbook, f"{source} is a zip archive, but no Excel workbook. Save it as CSV, or unpack it.")
        size = sum(member.file_size for member in archive.infolist())
        require(size <= MAX_UNPACKED, f"{source} unpacks to over {MAX_UNPACKED >> 30} GiB. Save it as CSV.")


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state a wrong size, past which nothing would be read
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(cells := [*map(_text, values)]):
            yield line, cells


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(unescape(str(value))).strip()

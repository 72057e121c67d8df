"""From a path to its records. A file's content decides its format, whatever its name says."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, Note, require, warn
from mmdecode.records import columnar, mme
from mmdecode.records.encoding import open_text, undecodable
from mmdecode.records.fields import Record
from mmdecode.records.folders import METADATA, is_image_file, read_folder
from mmdecode.records.harnesses import from_sample_log, with_shared_images
from mmdecode.records.jsons import read_json
from mmdecode.records.photos import is_image_name, is_media_name
from mmdecode.records.sheets import read_workbook
from mmdecode.records.tables import read_table

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Record | Mapping[str, Any]]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ZIP = b"PK\x03\x04"
_COLUMNAR = (columnar.PARQUET, columnar.ARROW_FILE, columnar.ARROW_STREAM)
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "a spreadsheet of an old kind, or has a password. Save it as CSV or .xlsx",
    b"\x1f\x8b": "compressed. Unpack it first",
}


def read_records(
    path: str | os.PathLike[str],
    *,
    by_image: bool = False,
    questions: bool = True,
    note: Note = warn,
    takes_video: Callable[[], bool] = lambda: False,
) -> Iterator[Record]:
    """The records of a JSON, CSV, TSV, Excel, Parquet or Arrow file, of MME's text files, or of a folder.

    They are read as they are asked for. Records made from file names and from MME's files have the fields `image`,
    `question`, `label`, `answer` and `category`, as far as those are known. With `by_image`, a file in COCO's format
    gives its images and not its annotations. Without `questions`, a folder gives its images and not the questions of
    its metadata. A folder's videos have the field `video`; beside images, they are left out unless `takes_video()`.
    `note` is told of whatever is left out.
    """
    source, location = os.fspath(path), Path(os.path.expanduser(path))
    read_file = partial(_file, by_image=by_image, note=note)
    with reading(location, source):
        require(location.is_dir() or location.is_file(), f"{source} is not a regular file. Save the records to one.")
        if location.is_dir():
            yield from read_folder(location, source, read_file, note, questions, takes_video)
        else:
            yield from read_file(location, source)


def items_of(given: Any) -> Iterable[Any]:
    """A path or a record stands for a list of one. A dataset or a data frame gives its rows, as dictionaries."""
    if isinstance(given, Mapping) and given and all(hasattr(split, "features") for split in given.values()):
        raise MMDecodeError(f"This dataset has splits. Give one, as in dataset[{next(iter(given))!r}].")
    if hasattr(given, "itertuples"):  # iterating over a data frame gives the names of its columns
        columns = [*map(str, given.columns)]
        rows = given.astype(object).where(given.notna(), None).itertuples(index=False)
        return (dict(zip(columns, row, strict=True)) for row in rows)
    return [given] if isinstance(given, str | os.PathLike | Mapping) else given


def each_input(inputs: Inputs) -> Iterator[str | Record]:
    """The paths and the records that a caller has given."""
    for number, item in enumerate(items_of(inputs), 1):
        if isinstance(item, Record | Mapping):
            yield item if isinstance(item, Record) else Record(dict(item), "records", number)
        else:
            require(isinstance(item, str | os.PathLike), f"An input is a path or a record, not {item!r:.40}.")
            yield os.fspath(item)


@contextmanager
def reading(path: Path, source: str) -> Iterator[None]:
    """Turns what goes wrong while a file is read into an error that names it."""
    try:
        require(path.exists(), f"{source} does not exist.")
        yield
    except OSError as error:
        raise MMDecodeError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from None
    except UnicodeError as error:
        if path.is_file() and getattr(error, "encoding", "") in ("utf-8", "charmap"):
            raise undecodable(path) from None
        raise MMDecodeError(f"{source} is damaged or cut short: {error}.") from None


def is_binary_table(path: Path) -> bool:
    return _magic(path).startswith((_ZIP, *_COLUMNAR, *_REFUSED))


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _file(path: Path, source: str, by_image: bool, note: Note) -> Iterator[Record]:
    if is_media_name(path.name):
        yield Record({"image" if is_image_name(path.name) else "video": path.name}, source, 1)
        return
    records = _by_content(path, source, by_image, note)
    yield from _with_captions(records) if path.name in METADATA else records


def _by_content(path: Path, source: str, by_image: bool, note: Note) -> Iterator[Record]:
    magic = _magic(path)
    for start, cause in _REFUSED.items():
        require(not magic.startswith(start), f"{source} is {cause}.")
    if magic.startswith(_COLUMNAR):
        yield from columnar.read_columnar(path, source, magic)
    elif magic.startswith(_ZIP):
        yield from with_shared_images(partial(read_workbook, path, source, note))
    elif is_image_file(path):
        yield Record({"image": path.name}, source, 1)
    elif mme.is_mme(path) and not mme.is_results(path):
        yield from mme.read_questions(path, path.parent, source)
    elif _is_json(path):
        with open_text(path) as text:
            yield from map(from_sample_log, read_json(text, source, by_image, note))
    else:
        yield from with_shared_images(partial(_table, path, source))


def _is_json(path: Path) -> bool:
    if path.suffix.lower() in JSON_SUFFIXES:
        return True
    with open_text(path) as text:
        opening = text.read(4096).lstrip()
    # A table's title may be in brackets too.
    return opening.startswith("{") or (opening[:1] == "[" and opening[1:].lstrip()[:1] in '{["]')


def _table(path: Path, source: str) -> Iterator[Record]:
    with open_text(path) as text:
        yield from read_table(text, source)


def _with_captions(rows: Iterator[Record]) -> Iterator[Record]:
    """In an image folder's metadata, `text` is the caption, and so is the `prompt` that a picture was drawn from."""
    captions: tuple[str, ...] | None = None
    for row in rows:
        if captions is None:
            is_drawn = "seed" in row.fields and "record" not in row.fields
            is_caption = {"text": "?" not in str(row.fields.get("text")), "prompt": is_drawn}
            captions = tuple(name for name in is_caption if is_caption[name] and "file_name" in row.fields)
        yield replace(row, captions=captions)

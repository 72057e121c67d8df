"""All of a run's records, checked and grouped by image. They wait in a temporary database, not in memory."""

import json
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs import tasks
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.jobs.tasks import Photos, Task, fingerprint
from mmdecode.records import Record, read_records
from mmdecode.utils.plain import jsonable
from mmdecode.utils.templates import fill

Inputs = PathLike | Iterable[PathLike | Record | Mapping[str, Any]]

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE photos (id INTEGER PRIMARY KEY, name TEXT UNIQUE, mark TEXT, content BLOB);
    CREATE TABLE tasks (number INTEGER PRIMARY KEY, photos INTEGER, key TEXT UNIQUE, task TEXT, head TEXT);
    CREATE INDEX by_photos ON tasks (photos, number);
    CREATE TABLE seen (name TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
"""
_LONGEST_CHUNK = 1024
_SAMPLE = 2**14  # bytes from the middle of a photo


class Plan:
    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        self.settings = settings
        self.sources: list[str] = []  # the files and folders that were named
        self.size = 0
        self._missing: str | None = None  # the error, for as long as no image has been found
        self._found = False
        self._last: tuple[Any, tuple[int, str]] = (None, (0, ""))
        self._asks: dict[str, bool] = {}  # whether a source's records have questions of their own
        if settings.images is not None:
            require(Path(settings.images).expanduser().is_dir(), f"The image folder {settings.images} does not exist.")
        self._database = sqlite3.connect("")  # deleted when it is closed, or when the process dies
        try:
            self._database.executescript(_SCHEMA)
            for record, folders in islice(self._read(inputs), settings.limit):
                self._add(record, folders)
            require(self.size, "There are no records to run.")
            require(self._found, self._missing or "No record names an image.")
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.OperationalError):
                raise OSError(f"Cannot write to the temporary folder (TMPDIR): {error}.") from None
            raise

    def close(self) -> None:
        self._database.close()

    def _read(self, inputs: Inputs) -> Iterator[tuple[Record, tuple[Path, ...]]]:
        named, known = set(), {}
        for number, item in enumerate([inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs, 1):
            if isinstance(item, Record | Mapping):
                record = item if isinstance(item, Record) else Record(dict(item), "records", number)
                if record.source not in known:
                    known[record.source] = tasks.image_folders(record.source, self.settings)
                yield record, known[record.source]
                continue
            require(isinstance(item, str | os.PathLike), f"An input is a path or a record, not {item!r:.40}.")
            require(os.path.realpath(item) not in named, f"{item} is given twice.")
            named.add(os.path.realpath(item))
            self.sources.append(os.fspath(item))
            before, folders = self.size, tasks.image_folders(os.fspath(item), self.settings)
            yield from ((record, folders) for record in read_records(item))
            require(self.size > before, f"{item} holds no {'images' if os.path.isdir(item) else 'records'}.")

    def _add(self, record: Record, folders: tuple[Path, ...]) -> None:
        settings = self.settings
        names, question = tasks.image_names(record, settings), tasks.question_of(record, settings)
        require(
            self._asks.setdefault(record.source, question is not None) == (question is not None),
            f"{record.where}: some records have a question and some have none.",
        )
        prompt = fill(settings.prompt_template, tasks.common_prompt(settings) if question is None else question)
        labels = [sha256(name).hexdigest() if isinstance(name, bytes) else name for name in names]
        # Repeats are told apart by counting them, so that neither a seed nor a key depends on a record's place.
        asked = fingerprint(str(settings.fields.get(record, "id")), labels, question)
        identity = fingerprint(asked, self._count(fingerprint(asked, record.source)))
        fields = jsonable(record.fields)
        content = fingerprint(fields, labels)
        key = fingerprint(content, self._count(content))
        head = dict(zip(tasks.output_names(tuple(fields)), fields.values(), strict=True))
        if settings.prompt is None and question is None and not settings.audit:
            head.setdefault("prompt", tasks.common_prompt(settings))
        elif settings.prompt is not None and "prompt" not in head:
            head["prompt"] = settings.prompt
        task = [prompt, identity, tasks.is_yes_no(record, prompt, settings), tasks.caption_of(record, settings)]
        if isinstance(subtask := record.fields.get("category"), str):  # MME keeps each subtask's images apart
            folders = (*folders, folders[0] / subtask)
        group, mark = self._group(record, names, folders)
        stored = json.dumps([head, {"source": record.source, "line": record.line, "record": f"{key}-{mark}"}])
        row = (self.size, group, key, json.dumps(task), stored)
        self._database.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?)", row)
        self.size += 1

    def _count(self, name: str) -> int:
        (times,) = self._database.execute("SELECT times FROM seen WHERE name = ?", (name,)).fetchone() or (0,)
        self._database.execute("REPLACE INTO seen VALUES (?, ?)", (name, times + 1))
        return int(times)

    def _group(self, record: Record, names: Photos, folders: tuple[Path, ...]) -> tuple[int, str]:
        if self._last[0] == (names, folders):
            return self._last[1]
        photos = tuple(tasks.locate(name, folders) for name in names)
        if not self._found and any(photos):
            self._found = any(isinstance(photo, bytes) or os.path.isfile(photo) for photo in photos)
            self._missing = self._missing or (
                f"None of the images was found; {record.where} names {names[0]!r:.200}, which is not in {folders[0]}. "
                "Give their folder with --images."
            )
        name = fingerprint(
            *(sha256(one).digest() if isinstance(one, bytes) else os.path.normpath(one) for one in photos)
        )
        found = self._database.execute("SELECT id, mark FROM photos WHERE name = ?", (name,)).fetchone()
        if found is None:
            row = (name, mark := _mark(photos), pickle.dumps(photos))
            found = self._database.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?)", row).lastrowid, mark
        self._last = ((names, folders), found)
        return self._last[1]

    def tasks(self) -> Iterator[Task]:
        """Photo by photo, in the order in which the photos first appear."""
        rows = self._database.execute("SELECT photos, number, task FROM tasks ORDER BY photos, number")
        for group, members in groupby(rows, key=lambda row: row[0]):
            (content,) = self._database.execute("SELECT content FROM photos WHERE id = ?", (group,)).fetchone()
            photos = pickle.loads(content)
            yield from (Task(number, group, photos, *json.loads(task)) for _, number, task in members)

    def number(self, record: object) -> int | None:
        """The place of the record that an output line's `record` field stands for.

        Another photo under the same name makes it another record. A photo that has gone does not.
        """
        if not isinstance(record, str) or not record.isascii():
            return None
        key, _, mark = record.partition("-")
        query = "SELECT number FROM tasks JOIN photos ON id = tasks.photos WHERE key = ? AND mark IN (?, '')"
        found = self._database.execute(query, (key, mark)).fetchone()
        return None if found is None else int(found[0])

    def head(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """A record's own fields as the output names them, and those that say where it came from."""
        (stored,) = self._database.execute("SELECT head FROM tasks WHERE number = ?", (number,)).fetchone()
        fields, origin = json.loads(stored)
        return fields, origin

    def refuse_overwriting(self, path: PathLike) -> None:
        for source in self.sources:
            if os.path.exists(path) and os.path.samefile(path, os.path.expanduser(source)):
                raise MMDecodeError(f"{path} is an input of this run, and would be overwritten. Choose another name.")


def _mark(photos: Photos) -> str:
    """Tells files apart without reading them whole. Empty if one of them is missing."""
    samples = []
    for path in (photo for photo in photos if isinstance(photo, str)):
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return ""
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size - _SAMPLE) // 2)
            samples.append((size, sha256(file.read(_SAMPLE)).digest()))
    return fingerprint(samples)[:8]


def chunks(stream: Iterable[Task], photos: int) -> Iterator[list[Task]]:
    """The tasks about `photos` photos at a time."""
    chunk: list[Task] = []
    count = 0
    for task in stream:
        fresh = not chunk or task.group != chunk[-1].group
        if (fresh and count >= photos) or len(chunk) >= _LONGEST_CHUNK:
            yield chunk
            chunk, count = [], 0
        chunk.append(task)
        count += fresh
    if chunk:
        yield chunk

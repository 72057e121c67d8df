"""All of a run's records, checked and grouped by image. They wait in a temporary database, not in memory."""

import json
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, Note, require, warn
from mmdecode.jobs import tasks
from mmdecode.jobs.images import Photos, image_folders, locate, subfolders
from mmdecode.jobs.omissions import Omissions
from mmdecode.jobs.questions import Question, read_question
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.jobs.tasks import Task, fingerprint
from mmdecode.records import Record, read_records
from mmdecode.records.columns import Columns
from mmdecode.records.reading import Inputs, each_input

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
    def __init__(self, inputs: Inputs, settings: Settings, note: Note = warn) -> None:
        self.settings = settings
        self.sources: list[str] = []  # the files and folders that were named
        self.size = 0
        self.has_video = False
        self.notes: list[str] = []  # what was left out of the inputs
        self._tell = note
        self._missing: str | None = None  # the error, for as long as no image has been found
        self._found = False
        self._last: tuple[Any, tuple[int, str]] = (None, (0, ""))
        self._asks: dict[str, bool] = {}  # whether a source's records have questions of their own
        self._imageless: dict[str, Record | None] = {}  # a source's first record, until one has a place for an image
        if settings.images is not None:
            require(Path(settings.images).expanduser().is_dir(), f"The image folder {settings.images} does not exist.")
        self._database = sqlite3.connect("")  # deleted when it is closed, or when the process dies
        try:
            self._database.executescript(_SCHEMA)
            self._fill(inputs)
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.OperationalError):
                raise OSError(f"Cannot write to the temporary folder (TMPDIR): {error}.") from None
            if isinstance(error, RecursionError):
                raise MMDecodeError(f"Record {self.size + 1:,} is nested too deeply.") from None
            raise

    def close(self) -> None:
        self._database.close()

    def _note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self._tell(message)

    def _fill(self, inputs: Inputs) -> None:
        settings = self.settings
        columns, omissions = Columns(settings.prompt_template, settings.prompt is not None), Omissions(settings)
        surveyed = columns.survey(self._read(inputs), lambda pair: pair[0], self._note)
        for record, folders in islice(surveyed, settings.limit):
            question = read_question(record, settings, columns)
            self._check(record, question)
            omissions.add(record, question)
            self.has_video |= question.is_video
            self._add(record, question, folders)
        require(self.size, "There are no records to run.")
        if imageless := next(filter(None, self._imageless.values()), None):
            raise _no_image_field(imageless)
        if not self._found and self._missing:
            raise MMDecodeError(self._missing)
        for message in omissions.notes():
            self._note(message)

    def _read(self, inputs: Inputs) -> Iterator[tuple[Record, tuple[Path, ...]]]:
        named, known = set(), {}
        for item in each_input(inputs):
            if isinstance(item, Record):
                if item.source not in known:
                    known[item.source] = image_folders(item.source, self.settings)
                yield item, known[item.source]
                continue
            require(os.path.realpath(item) not in named, f"{item} is given twice.")
            named.add(os.path.realpath(item))
            self.sources.append(item)
            folders, is_empty = image_folders(item, self.settings), True
            wanted = {"by_image": not self.settings.audit, "questions": self.settings.prompt is None}
            for record in read_records(item, **wanted, note=self._note, takes_video=self._takes_video):
                is_empty = False
                yield record, folders
            require(not is_empty, f"{item} holds no {'images or videos' if os.path.isdir(item) else 'records'}.")

    def _takes_video(self) -> bool:
        try:
            return self.settings.prompter().takes_video
        except MMDecodeError:  # loading the model will tell
            return False

    def _check(self, record: Record, question: Question) -> None:
        """Some records of a source may be without an image. If all are, its field is more likely to be misnamed."""
        asks = question.own is not None
        require(
            self._asks.setdefault(record.source, asks) == asks,
            f"{record.where}: some records have a question and some have none.",
        )
        if question.image_fields or question.is_conversation:
            self._imageless[record.source] = None
        else:
            self._imageless.setdefault(record.source, record)

    def _add(self, record: Record, question: Question, folders: tuple[Path, ...]) -> None:
        settings = self.settings
        labels = [sha256(name).hexdigest() if isinstance(name, bytes) else name for name in question.images]
        # Repeats are told apart by counting them, so that neither a seed nor a key depends on a record's place.
        own_id = settings.fields.name(record, "id")
        id = None if own_id is None or (own_id in record.attached and question.own is None) else record.fields[own_id]
        asked = fingerprint(str(id), labels, question.own)
        identity = fingerprint(asked, self._count(fingerprint(asked, record.source)))
        fields = tasks.without_images(record.fields)
        # What is attached to an image counts only if it is shown, so that exporting into a folder changes no key.
        own = {name: value for name, value in fields.items() if name not in record.attached}
        caption = tasks.caption_of(record, settings)
        is_plain = question.is_plain and not (settings.audit and record.attached)
        shown = () if is_plain else (question.text, question.messages, question.options, caption)
        content = fingerprint(own, labels, *shown)
        key = fingerprint(content, self._count(content))

        task = [question.text, identity, question.yes_no, caption, question.messages, question.options or None]
        group, mark = self._group(record, question.images, folders)
        origin = {"source": record.source, "line": record.line, "record": f"{key}-{mark}"}
        row = (self.size, group, key, json.dumps(task), json.dumps([self._head(fields, question), origin]))
        self._database.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?)", row)
        self.size += 1

    def _head(self, fields: dict[str, Any], question: Question) -> dict[str, Any]:
        head = dict(zip(tasks.output_names(tuple(fields)), fields.values(), strict=True))
        if question.own is None and not self.settings.audit:
            head.setdefault("prompt", tasks.common_prompt(self.settings, question.is_video))
        elif question.is_conversation and question.own is not None:
            head.setdefault("prompt", question.own)
        if question.reference is not None:
            head.setdefault("input_answer", question.reference)
        return head

    def _count(self, name: str) -> int:
        (times,) = self._database.execute("SELECT times FROM seen WHERE name = ?", (name,)).fetchone() or (0,)
        self._database.execute("REPLACE INTO seen VALUES (?, ?)", (name, times + 1))
        return int(times)

    def _group(self, record: Record, names: Photos, folders: tuple[Path, ...]) -> tuple[int, str]:
        wanted = (names, folders, subfolders(record))
        if self._last[0] == wanted:
            return self._last[1]
        photos = locate(names, record, folders)
        if not self._found and any(photos):
            self._found = any(isinstance(photo, bytes) or os.path.isfile(photo) for photo in photos)
            self._missing = self._missing or _not_found(record, next(filter(None, names)), folders[0])
        name = fingerprint(
            *(sha256(one).digest() if isinstance(one, bytes) else os.path.normpath(one) for one in photos)
        )
        found = self._database.execute("SELECT id, mark FROM photos WHERE name = ?", (name,)).fetchone()
        if found is None:
            row = (name, mark := photo_mark(photos), pickle.dumps(photos))
            found = self._database.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?)", row).lastrowid, mark
        self._last = (wanted, found)
        return self._last[1]

    def tasks(self) -> Iterator[Task]:
        """Photo by photo, in the order in which the photos first appear."""
        rows = self._database.execute("SELECT photos, number, task FROM tasks ORDER BY photos, number")
        for group, members in groupby(rows, key=lambda row: row[0]):
            photos = self._photos(group)
            yield from (Task(number, group, photos, *json.loads(task)) for _, number, task in members)

    def task(self, number: int) -> Task:
        group, task = self._database.execute("SELECT photos, task FROM tasks WHERE number = ?", (number,)).fetchone()
        return Task(number, group, self._photos(group), *json.loads(task))

    def _photos(self, group: int) -> Photos:
        (content,) = self._database.execute("SELECT content FROM photos WHERE id = ?", (group,)).fetchone()
        photos: Photos = pickle.loads(content)
        return photos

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


def _no_image_field(record: Record) -> MMDecodeError:
    return MMDecodeError(
        f"{record.where}: no field has a usual name for the image. Name one of {', '.join(map(str, record.fields))} "
        "with --image-field. For questions without images, add an empty field called image."
    )


def _not_found(record: Record, name: str | bytes, folder: Path) -> str:
    start = f"None of the images was found; {record.where} names {name!r:.200}"
    if "://" in str(name):
        return f"{start}. URLs are not fetched: download the images, and give their paths or data URLs."
    return f"{start}, which is not in {folder}. Give their folder with --images."


def photo_mark(photos: Photos) -> str:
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

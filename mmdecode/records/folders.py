"""Folders: of images and videos, with or without Hugging Face's metadata; of a saved dataset; or of MME's questions."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mmdecode.defaults import DEFAULT_VIDEO_MODEL
from mmdecode.errors import MMDecodeError, Note
from mmdecode.records import mme
from mmdecode.records.fields import Record, asks_something
from mmdecode.records.photos import is_image_name, is_video_name
from mmdecode.utils.terminal import counted

ReadFile = Callable[[Path, str], Iterator[Record]]

METADATA_JSONL = "metadata.jsonl"
METADATA = (METADATA_JSONL, "metadata.csv", "metadata.parquet")
_SHARDS = (".arrow", ".parquet")
_SPLITS = ("train", "training", "validation", "valid", "val", "dev", "test", "testing", "eval")
_NOT_IMAGES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".md", ".xmp", ".caption", ".npz", *_SHARDS)
_TABLES = (".jsonl", ".csv", ".tsv", ".xlsx")
_EXAMPLES = 5


def read_folder(
    folder: Path, source: str, read_file: ReadFile, note: Note, questions: bool, takes_video: Callable[[], bool]
) -> Iterator[Record]:
    """Without `questions`, each image is one record whatever its metadata asks.

    `takes_video` is asked only about a folder that has both images and videos, as a phone's has.
    """

    def named(path: Path) -> str:
        return os.path.join(source, path.relative_to(folder))

    survey = _Survey.of(folder, note)
    if survey.videos and survey.has_images and not takes_video():
        note(
            f"{source}: left out {counted(len(survey.videos), 'video')}, such as {survey.videos[0].name}. To include "
            f"them, use a model that takes video, such as {DEFAULT_VIDEO_MODEL}."
        )
        survey.videos.clear()
    # MME's download holds its questions twice: beside the images, and as templates for the results.
    if of_mme := [path for path in survey.mme if not mme.is_results(path)]:
        for path in of_mme:
            yield from mme.read_questions(path, folder, named(path))
    elif files := survey.mme or ([] if survey.has_images else survey.shards):
        for path in (own for suffix, own in survey.examples.items() if suffix in _TABLES and not survey.mme):
            note(f"{source}: only its Arrow and Parquet files are read. To include {path.name}, name it as an input.")
        for path in files:
            yield from read_file(path, named(path))
    else:
        tables = [(path, read_file(path, named(path))) for path in survey.metadata]
        yield from _ImageFolder(folder, source, survey, note, questions).records(tables)


def walk(folder: Path, note: Note | None = None) -> Iterator[Path]:
    """The files at any depth, by name, leaving out hidden ones. A link to a folder elsewhere is followed once."""

    def unreadable(error: OSError) -> None:
        if note is not None:
            note(f"{error.filename} is left out: {error.strerror}.")

    root = Path(os.path.realpath(folder))
    elsewhere: set[Path] = set()

    def is_new(path: Path) -> bool:
        target = Path(os.path.realpath(path))
        if target.is_relative_to(root):
            return target == root / path.relative_to(folder)  # or else it is another name for a part of the folder
        if root.is_relative_to(target) and note is not None:
            note(f"{path} is left out, since it leads to a folder above. Name that one to include it.")
        is_unseen = target not in elsewhere and not root.is_relative_to(target)
        elsewhere.add(target)
        return is_unseen

    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if is_new(Path(parent, name))]
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def is_image_file(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    if is_image_name(path.name):
        return True
    if path.suffix.lower() in _NOT_IMAGES or not path.is_file():
        return False
    from mmdecode.utils.images import is_readable

    return is_readable(path)


def _is_video_file(path: Path) -> bool:
    """By its name. TypeScript has the suffix of MPEG-TS."""
    if path.suffix.lower() != ".ts":
        return is_video_name(path.name)
    from mmdecode.utils.video import VideoFile

    with suppress(MMDecodeError):
        return VideoFile(path).is_container
    return False


@dataclass
class _Survey:
    """What a folder holds besides images."""

    has_images: bool = False
    videos: list[Path] = field(default_factory=list)
    mme: list[Path] = field(default_factory=list)
    metadata: list[Path] = field(default_factory=list)
    shards: list[Path] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # by suffix
    examples: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, note: Note) -> "_Survey":
        survey, stems = cls(), set()
        for path in walk(folder, note):
            if _is_video_file(path):
                survey.videos.append(path)
            elif is_image_file(path):
                survey.has_images = True
                stems.add(path.with_suffix(""))
            elif mme.is_mme(path):
                survey.mme.append(path)
            elif path.name in METADATA:
                survey.metadata.append(path)
            else:
                survey.leave_out(path)
                # `datasets` keeps the results of `map` and `filter` beside the data.
                if path.suffix.lower() in _SHARDS and not path.name.startswith("cache-"):
                    survey.shards.append(path)
        # An iPhone saves the seconds around a photo beside it, under the same name.
        if live := {path for path in survey.videos if path.suffix.lower() == ".mov" and path.with_suffix("") in stems}:
            note(f"Left out {counted(len(live), 'video')} of live photos, such as {min(live)}. Name one to include it.")
            survey.videos = [path for path in survey.videos if path not in live]
        return survey

    def leave_out(self, path: Path) -> None:
        self.others[path.suffix.lower()] += 1
        self.examples.setdefault(path.suffix.lower(), path)


class _ImageFolder:
    def __init__(self, folder: Path, source: str, survey: _Survey, note: Note, questions: bool) -> None:
        self.folder, self.source, self.survey, self.note = folder, source, survey, note
        self.may_ask = questions
        self.listed: set[str] = set()
        self.has_questions = False
        self.count = 0

    def records(self, tables: list[tuple[Path, Iterator[Record]]]) -> Iterator[Record]:
        described = [(path, rows) for path, table in tables if (rows := self._rows(path, table)) is not None]
        self._tell_of_other_files()
        for path, rows in described:
            yield from self._described(path, rows)
        images = (path for path in walk(self.folder) if not is_video_name(path.name) and is_image_file(path))
        # Videos come last, so that an image's number does not depend on whether they are included.
        names = (path.relative_to(self.folder).as_posix() for path in chain(images, self.survey.videos))
        rest = (name for name in names if name not in self.listed)
        if not self.has_questions:
            yield from (self._record(name, _label(name)) for name in rest)
        elif first := next(rest, None):
            self.note(
                f"{self.source}: its metadata has no question for {1 + sum(1 for _ in rest):,} images, such as "
                f"{first}. They are left out; add rows for them."
            )

    def _rows(self, path: Path, table: Iterator[Record]) -> Iterator[Record] | None:
        """`None` for a file that only has the name of Hugging Face's metadata."""
        with suppress(MMDecodeError):
            first = list(islice(table, 1))
            if first and _file_columns(first[0]):
                return chain(first, table)
        self.survey.leave_out(path)
        return None

    def _described(self, path: Path, rows: Iterator[Record]) -> Iterator[Record]:
        start, absent = path.parent.relative_to(self.folder).as_posix(), 0
        for row in rows:
            columns = _file_columns(row)
            values = [row.fields[name] for name in columns]
            given = [name for value in values for name in (value if isinstance(value, list) else [value]) if name]
            names = [posixpath.normpath(posixpath.join(start, str(name).replace("\\", "/"))) for name in given]
            rest = {name: value for name, value in row.fields.items() if name not in (*columns, "image")}
            captions = tuple(dict.fromkeys(("text", *row.captions)))
            asks = self.may_ask and asks_something(replace(row, captions=captions))
            self.has_questions |= asks
            is_there = bool(names) and all(os.path.isfile(self.folder / name) for name in names)
            absent += not (asks or is_there)
            # An image with several captions is still one image to describe.
            if asks or (is_there and not self.listed.issuperset(names)):
                yield self._record(names[0] if len(names) == 1 else names, rest, captions)
            self.listed.update(names)
        if absent:
            self.note(f"{absent:,} rows of {path.name} in {self.source} name no file that exists, and are left out.")

    def _record(self, image: str | list[str], about: dict[str, Any], captions: tuple[str, ...] = ()) -> Record:
        self.count += 1
        kind = "video" if isinstance(image, str) and is_video_name(image) else "image"
        return Record({kind: image, **about}, self.source, self.count, attached=tuple(about), captions=captions)

    def _tell_of_other_files(self) -> None:
        survey = self.survey
        kinds = [
            survey.examples[suffix].relative_to(self.folder).as_posix() + (f" and {n - 1:,} like it" if n > 1 else "")
            for suffix, n in survey.others.most_common(_EXAMPLES)
        ]
        if kinds:
            more = ", and others" if len(survey.others) > _EXAMPLES else ""
            self.note(
                f"{self.source}: left out what is not an image that can be read: {', '.join(kinds)}{more}. "
                "To include a picture, save it as JPEG or PNG; to include a file of questions, name it as an input."
            )


def _file_columns(row: Record) -> list[str]:
    return [name for name in row.fields if f"_{name}".endswith(("_file_name", "_file_names"))]


def _label(name: str) -> dict[str, str]:
    """`train/cat/1.jpg` shows a cat."""
    parts = name.split("/")
    return {"label": parts[1]} if len(parts) == 3 and parts[0].lower() in _SPLITS else {}

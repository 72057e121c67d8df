"""Answers that were made elsewhere, as sets of a comparison."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.images import image_folders
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.records import Fields, Record, read_records
from mmdecode.records.fields import Role, plain
from mmdecode.records.photos import content_of, find_image, unwrapped
from mmdecode.records.reading import Inputs, each_input
from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.entries import Entry, as_question, read_answers
from mmdecode.scoring.join import pair
from mmdecode.scoring.sets import Answers

AnswerFiles = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]] | None


@dataclass
class Imported:
    name: str
    files: list[str]
    entries: list[Entry]

    def answers(self, questions: Mapping[int, Entry], paired: Mapping[int, Entry]) -> Answers:
        """Labels and photos are the questions'. The record stays the file's, for its margins and claims."""
        entries = [
            replace(question, record=paired[number].record, answer=paired[number].answer)
            for number, question in questions.items()
        ]
        about = {"methods": [], "options": {}, "answers": self.files[0], "imported": self.files}
        return Answers(self.name, "method", entries, about=about)


def default_names(paths: Sequence[PathLike]) -> list[str]:
    """Each file's stem, or its whole path where two stems are equal."""
    stems = [Path(path).stem for path in paths]
    return [
        stem if stem and stems.count(stem) == 1 else os.fspath(path) for stem, path in zip(stems, paths, strict=True)
    ]


def read_imported(given: AnswerFiles, fields: Fields, partial: bool, notes: list[str]) -> list[Imported]:
    found, answer_fields = [], set()
    for name, files in _named(given).items():
        entries: list[Entry] = []
        for file in files:
            own = _fields_of(file, fields)
            answer_fields.add(own.answer)
            entries += read_answers(file, own, partial, notes)
        found.append(Imported(name, files, entries))
    require(fields.answer in (None, *answer_fields), f"No file of answers has the field {fields.answer!r}.")
    return found


def _named(given: AnswerFiles) -> dict[str, list[str]]:
    if isinstance(given, Mapping):
        return {str(name): _paths(files) for name, files in given.items()}
    paths = _paths(given) if given else []
    require(len(set(paths)) == len(paths), "A file of answers is given twice.")
    return {name: [path] for name, path in zip(default_names(paths), paths, strict=True)}


def _paths(given: Any) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    is_paths = listed and all(isinstance(path, str | os.PathLike) for path in listed)
    require(is_paths, f"A set of answers is a file or a list of files, not {given!r:.40}.")
    return [os.fspath(path) for path in listed]


def _fields_of(file: str, fields: Fields) -> Fields:
    """Files from several projects name their fields differently, so a given name holds for those that have it."""
    names = {plain(name) for record in islice(read_records(file), 1) for name in record.fields}
    lacking: dict[str, Any] = {role: None for role in get_args(Role) if plain(getattr(fields, role) or "") not in names}
    return replace(fields, **lacking)


def paired(
    own: Imported, scorer: Benchmark, questions: Mapping[int, Entry], *, partial: bool, by_order: bool, closed: bool
) -> dict[int, Entry]:
    """Its answers by the number of their question. If `closed`, an answer to any other question is a mistake."""
    numbers, asked = list(questions), list(questions.values())
    try:
        found = pair(*scorer.comparable(own.entries, asked), partial=partial, by_order=by_order)
    except MMDecodeError as error:
        raise MMDecodeError(f"Cannot join the answers of {own.name!r} to the questions. {error}") from None
    if spare := len(own.entries) - len(found):
        excess = f"{spare:,} of the {len(own.entries):,} answers of {own.name!r} are to other questions"
        require(partial or not closed, f"{excess} than the reference's. Pass --partial to compare those that all have.")
        scorer.notes.append(f"{excess} and are left out.")
    return {numbers[place]: entry for place, entry in found.items()}


def listed_questions(inputs: Inputs, fields: Fields, settings: Settings) -> list[Entry]:
    """The questions of a comparison that runs no model, whose photos therefore need not be at hand."""
    records: list[Record] = []
    for item in each_input(inputs):
        records += [item] if isinstance(item, Record) else read_records(item, by_image=True)
    require(records, "The inputs hold no questions.")
    numbered = enumerate(records[: settings.limit], 1)
    return [replace(as_question(record, fields), number=number) for number, record in numbered]


def answered_questions(own: Imported, scorer: Benchmark, limit: int | None) -> list[Entry]:
    """Without inputs, the questions are those that the reference answers."""
    questions = scorer.label(own.entries[:limit])
    seen: dict[object, Entry] = {}
    for entry in questions:
        # A benchmark may ask a question twice under two ids. A caption's id is often just its line.
        key = (scorer.subject(entry) or id(entry), entry.question, entry.id if isinstance(entry.label, bool) else None)
        first = seen.setdefault(key, entry)
        require(first is entry, f"{own.name!r} answers a question twice: at {first} and at {entry}.")
    return questions


def with_photo(question: Entry, settings: Settings) -> Entry:
    """With the path of its photo, or with no image if that cannot be found. A file's URLs are never fetched."""
    image = unwrapped(question.image)
    if (content := content_of(image)) is not None:
        return replace(question, image=content)
    name = str(image if isinstance(image, str | int | os.PathLike) else question.photo or "")
    folders = image_folders(question.origin, settings)
    places = (find_image(name, folder / inner) for folder in folders for inner in ("", question.group))
    found = next(filter(None, places), None) if name else None
    return replace(question, image=found and str(found))

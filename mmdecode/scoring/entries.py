"""Questions, labels and answers, reduced to what scoring needs."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.records import Fields, Record, read_records
from mmdecode.records.encoding import open_text
from mmdecode.records.fields import is_blank, plain, video_fields
from mmdecode.records.photos import content_of, is_image_name
from mmdecode.records.reading import items_of
from mmdecode.records.run_lines import is_cut_off, manifest_path
from mmdecode.utils.reasoning import without_reasoning

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None
Sources = PathLike | Iterable[PathLike | Mapping[str, Any]]

_NUMBER = r"0*([^\D0]\d*|0)"  # the zeros can end in one place only, so that a long run of them fails in linear time
_COCO = re.compile(rf"(?:coco_[a-z]+\d{{4}}_)?{_NUMBER}(?:\.0)?")


@dataclass(frozen=True, slots=True)
class Entry:
    record: Record = field(repr=False)
    id: str | None = None
    image: Any = None  # as the record has it
    photo: str | None = None  # one spelling for all of a photo's names
    question: str = ""
    answer: str = ""
    label: Any = None
    group: str = ""  # POPE's variant, MME's subtask or AMBER's dimension
    number: int = 0  # its place in its file, which may have all its records on one line

    def get(self, name: str) -> Any:
        """Any other field, however its name is spelt."""
        fields = self.record.fields
        value = (
            fields[name] if name in fields else next((fields[key] for key in fields if plain(key) == plain(name)), None)
        )
        return None if is_blank(value) else value

    @property
    def origin(self) -> str:
        """The file that the question came from."""
        source = self.get("source")
        return source if isinstance(source, str) and "stats" in self.record.fields else self.record.source

    @property
    def margin(self) -> float | None:
        try:
            margin = float(self.get("margin"))
        except (TypeError, ValueError):
            return None
        return None if math.isnan(margin) else margin

    @property
    def cut_off(self) -> bool | None:
        """Whether the answer breaks off at the token limit, if the record says."""
        return is_cut_off(self.record.fields)

    def __str__(self) -> str:
        name = f"id {self.id}" if self.id is not None else self.photo
        return f"{self.record.where} ({name})" if name else self.record.where


def photo_key(image: Any) -> str | None:
    """`COCO_val2014_000000000139.jpg`, `val2017/000000000139.jpg` and `139` are one photo."""
    if isinstance(image, list | tuple):
        return " ".join(filter(None, map(photo_key, image))) or None
    if isinstance(image, Mapping):
        return photo_key(image.get("path") or image.get("bytes"))
    if (content := content_of(image)) is not None:
        return hashlib.blake2b(content, digest_size=8).hexdigest()
    if is_blank(image):
        return None
    name = str(image).strip().replace("\\", "/").rpartition("/")[2].lower()
    name = name.rpartition(".")[0] if is_image_name(name) else name
    return coco[1] if (coco := _COCO.fullmatch(name)) else name


def _id(value: Any) -> str | None:
    """JSON has 61 where a table has "61" or "61.0"."""
    return None if is_blank(value) else re.sub(rf"^{_NUMBER}(?:\.0+)?$", r"\1", str(value).strip())


def as_question(record: Record, fields: Fields) -> Entry:
    """A question or a label. Its own answer, if it has no other label, is the label."""
    label = fields.get(record, "label")
    return _entry(record, fields, fields.get(record, "answer") if is_blank(label) else label)


def as_answer(record: Record, fields: Fields) -> Entry | None:
    """`None` for a record without an answer. An empty answer is an answer."""
    if fields.answer is None and fields.label is None and {"answer", "prediction"} <= set(map(plain, record.fields)):
        # VLMEvalKit keeps the label in `answer`. A line of `run` has statistics, and its own answer there.
        fields = fields if "stats" in record.fields else replace(fields, answer="prediction", label="answer")
    answer = fields.get(record, "answer")
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if answer is None:
        return None
    require(not isinstance(answer, list | dict), f"{record.where}: the answer must be text, not {answer!r:.40}.")
    return replace(_entry(record, fields, fields.get(record, "label")), answer=without_reasoning(str(answer)))


def shown_by(record: Record, fields: Fields) -> Any:
    """A record's image, or else its video."""
    image = fields.get(record, "image")
    return record.fields[videos[0]] if is_blank(image) and (videos := video_fields(record)) else image


def _entry(record: Record, fields: Fields, label: Any) -> Entry:
    image, question = shown_by(record, fields), fields.get(record, "prompt")
    return Entry(
        record,
        id=_id(fields.get(record, "id")),
        image=image,
        photo=photo_key(image),
        question=question if isinstance(question, str) else "",
        label=None if is_blank(label) else label,
    )


def read_answers(sources: Sources, fields: Fields, partial: bool, notes: list[str]) -> list[Entry]:
    """The answers in files, or in mappings. Records without one are an error unless `partial`."""
    fields = replace(fields, answers=True)
    entries: list[Entry] = []
    failed: list[Record] = []
    for number, source in enumerate(items_of(sources), 1):
        if isinstance(source, Mapping):
            record = Record(dict(source), "the answers", number)
            own = [(record, as_answer(record, fields))]
        else:
            own = _answers_in(source, fields, partial, notes)
        entries += [replace(entry, number=place) for place, (_, entry) in enumerate(own, 1) if entry is not None]
        failed += [record for record, entry in own if entry is None]
    if failed:
        summary = f"{len(failed):,} of {len(failed) + len(entries):,} records have no answer"
        advice = "Run them again, or pass --partial to score the rest." if entries else "Name it with --answer-field."
        require(partial and entries, f"{summary}. The first is {_with_cause(failed[0])}. {advice}")
        notes.append(f"{summary} and are left out.")
    require(entries, "There are no answers to score.")
    return entries


def _answers_in(file: PathLike, fields: Fields, partial: bool, notes: list[str]) -> list[tuple[Record, Entry | None]]:
    own = [(record, as_answer(record, fields)) for record in read_records(file)]
    require(own, f"{file} holds no records.")
    if len(own) < (planned := _planned(file)):
        short = f"{file} is an unfinished run, with {len(own):,} of its {planned:,} records."
        require(partial, f"{short} Resume it, or pass --partial to score those.")
        notes.append(short)
    answered = [entry for _, entry in own if entry is not None]
    require(
        not answered or not all(_is_question(entry, fields) for entry in answered),
        f"{file} holds questions, not answers. Score a model's answers, and give this file as --labels.",
    )
    return own


def _with_cause(failed: Record) -> str:
    error = failed.fields.get("error")
    cause = f": {error}" if error else f"; its fields are {', '.join(map(str, failed.fields))}"
    return failed.where + cause.rstrip(".")


def _planned(output: PathLike) -> int:
    """How many records the manifest beside a run's output says that it should have; 0 if there is none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads(manifest_path(Path(output).expanduser()).read_bytes())
        return int(manifest["starts"][-1]["records"])
    return 0


def _is_question(entry: Entry, fields: Fields) -> bool:
    return fields.answer is None and not entry.question and "?" in entry.answer and entry.get("text") is not None


def paths(given: Paths) -> list[Path]:
    listed = [] if given is None else [given] if isinstance(given, str | os.PathLike) else given
    found = [Path(os.path.expanduser(path)) for path in listed]
    for path in found:
        require(path.exists(), f"{path} does not exist.")
    return found


def read_text(path: Path) -> str:
    try:
        with open_text(path) as text:
            return text.read()
    except (OSError, UnicodeError) as error:
        raise MMDecodeError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None

"""Reading a run's output back, with the images that its lines are about."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mmdecode.defaults import DEFAULT_PROMPT, DEFAULT_VIDEO_PROMPT
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.images import Photos, image_fields, image_folders, images_in, locate, name_or_content
from mmdecode.jobs.last_start import LastStart
from mmdecode.jobs.manifest import Manifest
from mmdecode.jobs.output import parts_folder
from mmdecode.jobs.plan import Plan, photo_mark
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.records import Record
from mmdecode.records.choices import lists_options, option_lines, read_options
from mmdecode.records.run_lines import is_cut_off
from mmdecode.utils.reasoning import without_reasoning
from mmdecode.utils.terminal import counted

Line = dict[str, Any]

_DEFAULTS = (DEFAULT_PROMPT, DEFAULT_VIDEO_PROMPT)
_OF_THE_RECORDS = ("prompt", "prompt_template", "id_field", "image_field", "prompt_field", "audit", "answer_field")


def as_record(line: Line) -> Record:
    return Record(line, str(line["source"]), line.get("line") or 0)


def where(line: Line) -> str:
    return f"{line.get('source')}, line {line.get('line')}"


def caption(line: Line) -> str:
    """The answer without any reasoning; empty if there is none."""
    return without_reasoning(line["answer"]) if isinstance(line.get("answer"), str) else ""


class SavedRun:
    def __init__(self, path: Path, images: PathLike | None = None) -> None:
        require(path.is_file(), f"{path} is not a file. Name the output of `mmdecode run`.")
        require(images is None or Path(images).expanduser().is_dir(), f"The image folder {images} does not exist.")
        self.path = path
        self.notes: list[str] = []
        self.manifest = Manifest(path)
        self._start = start = LastStart(self.manifest)
        self.inputs = start.inputs
        stored = self.manifest.stored.get("settings", {})
        settings = {name: stored[name] for name in _OF_THE_RECORDS if stored.get(name)}
        self.settings = Settings(images=images or start.images, limit=start.records, **settings)
        self._has_changes = False
        self._survey()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if plan := vars(self).get("_plan"):
            plan.close()

    def depends_on(self, path: Path) -> bool:
        return os.path.realpath(path) in self._own_files

    @cached_property
    def _own_files(self) -> set[str]:
        return {os.path.realpath(file) for file in (self.path, self.manifest.path, *self.inputs)}

    @cached_property
    def root(self) -> Path | None:
        """The folder that holds all of several inputs, whose images may well have the same names."""
        if len(self.inputs) < 2 or self.settings.images is not None:
            return None
        return Path(os.path.commonpath([*map(os.path.abspath, self.inputs)]))

    # Lines

    def lines(self) -> Iterator[Line]:
        """One for each record: its first answer, or else its last failure. A run that was stopped may hold several."""
        for place, line in enumerate(self._all_lines()):
            if self._places.get(line["record"]) == place:
                yield line

    def captioned(self, partial: bool) -> Iterator[Line]:
        """The lines that have something to say. Unless `partial`, all records must."""
        if gaps := self.planned - self.usable:
            summary = f"{gaps:,} of the {self.planned:,} records of {self.path} have no answer, or an empty one"
            require(self.usable, f"{summary}.")
            require(
                partial, f"{summary}. Pass --partial to export the rest. The run's command tries failed ones again."
            )
            self.note(f"{summary}, and are left out.")
        if self.cut_off:
            self.note(
                f"{counted(self.cut_off, 'answer')} cut off. Run again into a new output, with --whole-sentences."
            )
        return (line for line in self.lines() if caption(line))

    def own_question(self, line: Line) -> str | None:
        """`None` if one prompt was asked of all."""
        if self.settings.prompt is not None or self.settings.audit or line.get("prompt") in _DEFAULTS:
            return None
        record = as_record(line)
        names = [*self.settings.fields.names(record, "prompt"), "prompt"]
        question = next((str(line[name]) for name in names if isinstance(line.get(name), str)), None)
        options, _ = read_options(record)
        is_whole = question is None or lists_options(question, options)
        return question if is_whole else f"{question}\n{option_lines(options)}"

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def _all_lines(self) -> Iterator[Line]:
        for path in (self.path, *sorted(parts_folder(self.path).glob("*.jsonl"))):
            with path.open("rb") as file:
                for number, raw in enumerate(file, 1):
                    line = None
                    with suppress(ValueError, RecursionError):
                        line = json.loads(raw)
                    is_torn = line is None and (not raw.endswith(b"\n") or raw.strip()[:1] in b"\0")
                    if not (is_torn and self.manifest.stored) and raw.strip():
                        is_ours = isinstance(line, dict) and isinstance(line.get("record"), str) and "source" in line
                        require(is_ours, f"{path}, line {number} was not written by `mmdecode run`.")
                        assert isinstance(line, dict)
                        yield line

    def _survey(self) -> None:
        failures: dict[str, int] = {}  # by record, the place of a line
        answers: dict[str, int] = {}
        self.usable = self.cut_off = 0
        for place, line in enumerate(self._all_lines()):
            if "answer" not in line:
                failures[line["record"]] = place
            elif line["record"] not in answers:
                answers[line["record"]] = place
                self.usable += bool(caption(line))
                self.cut_off += bool(is_cut_off(line))
        self._places = failures | answers
        self.size = len(self._places)
        require(self.size, f"{self.path} holds no answers.")
        self.planned = max(self.size, self._start.records or 0)
        if self.size < self.planned:
            self.note(f"{self.path} is an unfinished run, with {self.size:,} of its {self.planned:,} records.")

    # Images

    def photos(self, line: Line) -> Photos:
        """Paths, or the content of images that the input held itself."""
        named, mark = self._named(line), line["record"].partition("-")[2]
        are_there = bool(named) and all(map(os.path.isfile, named))
        if are_there and mark in ("", photo_mark(named)):
            return named
        # The line's names are not the whole story, or the files have changed.
        number = self._plan.number(line["record"]) if self._plan else None
        photos = self._plan.task(number).photos if self._plan and number is not None else None
        if photos is None and (not named or mark == photo_mark(())):
            cause = "only its input held it, and that has changed or gone"
            if not self.inputs:
                cause = "it was only in memory. Save the records to a file, as with save_to_disk, and run that"
            raise MMDecodeError(f"Cannot find the image of {where(line)}: {cause}.")
        for photo in named if photos is None else photos:
            require(
                isinstance(photo, bytes) or os.path.isfile(photo),
                f"Cannot find the image of {where(line)}: {photo!r} does not exist. Give the folder with --images.",
            )
        if photos is None and not self._has_changes:
            self._has_changes = True
            self.note(f"Some images have changed since they were answered, such as {named[0]!r}.")
        return named if photos is None else photos

    def folder_of(self, line: Line) -> Path:
        """Where the names of its images start."""
        return image_folders(str(self._start.resolved(str(line["source"]))), self.settings)[0]

    def _named(self, line: Line) -> Photos:
        record = as_record(line)
        with suppress(MMDecodeError):
            values = images_in(record, image_fields(record, self.settings)).values()
            # Beside content that a dataset held, its path is only a hint.
            if not any(isinstance(value, Mapping) and "bytes" in value for value in values):
                names = tuple(name_or_content(value, record.where) for value in values)
                return locate(names, record, (self.folder_of(line), self._start.directory))
        return ()

    @cached_property
    def _plan(self) -> Plan | None:
        """The inputs read anew, for the images that only they hold."""
        with suppress(MMDecodeError):
            return Plan(self.inputs, self.settings, note=lambda message: None)
        return None

"""A run's output: appended to as answers arrive, and put in input order at the end.

The file is its own journal. Each line names its record, so what is left to do can always be read from it.
"""

import json
import os
import re
import shutil
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.locking import locked
from mmdecode.jobs.manifest import DECISIVE, FRAME_BUDGET, RESUMABLE, Manifest
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.tasks import output_names
from mmdecode.records.run_lines import is_cut_off
from mmdecode.utils.files import atomic_write, naming_errors

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")
_SYNC_SECONDS = 5.0  # the most that a power cut can lose
_BREAKS = re.compile("[\x7f-\x9f\u2028\u2029]")  # some readers end a line at these


@dataclass
class Counts:
    failed: int = 0
    cut_off: int = 0
    trimmed: int = 0


def encode(line: Mapping[str, Any]) -> bytes:
    text = _BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(line, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"


def whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The JSON lines of a file that may be missing, or still being written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                yield dict(json.loads(line))


def parts_folder(output: Path) -> Path:
    """Holds the other processes' lines, and files that are not yet whole."""
    return output.with_name(f".{output.name}.parts")


def writing(path: Path) -> AbstractContextManager[None]:
    return naming_errors(path, RESUMABLE)


class Journal:
    """Appends whole lines, each handed to the system at once."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan
        self._file = path.open("ab", buffering=0)
        self._synced = time.monotonic()

    def append(self, number: int, result: Mapping[str, Any]) -> None:
        fields, origin = self.plan.head(number)
        # Only some lines have fields such as `claims`, so only there must an input's field make way.
        fields = dict(zip(output_names(tuple(fields), tuple(result)), fields.values(), strict=True))
        self.write(encode({**fields, **result, **origin}))

    def write(self, data: bytes) -> None:
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()


class Output:
    """Holds the lock on an output while it is open. Nothing is changed until `begin`."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan, self.parts = path, plan, parts_folder(path)
        plan.refuse_overwriting(path)
        require(path.is_file() or not path.exists(), f"The output {path} must be a regular file.")
        require(
            path.suffix.lower() not in _TABLES,
            f"The output is JSON lines. Call it {path.stem}.jsonl, and make a table of it with `mmdecode export`.",
        )
        with ExitStack() as stack:
            lock = path.with_name(f".{path.name}.lock")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(
                    locked(lock, f"Another run is writing {path}. Wait for it, or choose another output.")
                )
            except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
                raise MMDecodeError(f"Cannot write {path}: {error.strerror}.") from None
            stack.callback(_remove_if_empty, self.parts)
            self.manifest = Manifest(path)
            if path.exists() and any(file.stat().st_size for file in self._files()):
                require(
                    self.manifest.stored,
                    f"{path} exists and has no manifest beside it, so it is not a run to resume. "
                    "Choose another output, or delete it.",
                )
            else:
                self.manifest.stored = {}  # no answers yet, so any settings will do
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _files(self) -> list[Path]:
        return [self.path, *sorted(self.parts.glob("*.jsonl"))]

    def _lines(self, path: Path) -> Iterator[tuple[int, int, bool]]:
        """(offset, record number, whether it has an answer) for each line that is whole."""
        end = 0
        with path.open("rb") as file:
            for count, raw in enumerate(file, 1):
                start, end = end, end + len(raw)
                try:
                    line = dict(json.loads(raw))
                except (ValueError, TypeError):
                    # A crash leaves the start of a line, or zeros.
                    require(
                        raw.strip()[:1] in b"{\0",
                        f"{path}, line {count} was not written by a run. Choose another output.",
                    )
                    continue
                number = self.plan.number(line.get("record"))
                require(
                    number is not None or ("error" in line and "record" in line),
                    f"{path}, line {count} answers a record that is not in the input: the records, their images or "
                    "--limit have changed, or an earlier mmdecode read only a part of each record. Repeat the first "
                    "command to resume, or choose another output.",
                )
                if number is not None:
                    yield start, number, "answer" in line

    def answered(self) -> bytearray:
        """1 for each record that needs no more work."""
        done = bytearray(self.plan.size)
        for path in self._files() if self.manifest.stored else ():
            for _, number, answered in self._lines(path):
                done[number] |= answered
        return done

    def begin(self, described: Mapping[str, Any], model: Mapping[str, Any], start: Mapping[str, Any]) -> Journal:
        is_budgeted = FRAME_BUDGET in model and FRAME_BUDGET in self.manifest.stored.get("model", ())
        self.manifest.check("model", model, (*DECISIVE, FRAME_BUDGET) if is_budgeted else DECISIVE)
        with writing(self.path):
            if not self.manifest.stored:
                shutil.rmtree(self.parts, ignore_errors=True)
            self.parts.mkdir(exist_ok=True)
        self.manifest.write(described, model, start, self.parts)
        with writing(self.path):
            self.path.touch()
            _mend(self.path)
            self.journal = Journal(self.path, self.plan)
        self._stack.callback(self.journal.close)
        return self.journal

    def finish(self) -> Counts:
        """Leave one line per record, in input order."""
        parts = self._files()[1:]
        for part in parts:
            with writing(part):
                _mend(part)
            with part.open("rb") as file:
                for raw in file:
                    self.journal.write(raw)
        self.journal.close()
        offsets, done = array("q", [-1]) * self.plan.size, bytearray(self.plan.size)
        for offset, number, answered in self._lines(self.path):
            if not done[number]:
                offsets[number], done[number] = offset, answered
        if -1 in offsets:
            raise OSError(f"{self.path} lacks {offsets.count(-1):,} records. The same command resumes.")
        counts = Counts(failed=done.count(0))
        with (
            atomic_write(self.path, folder=self.parts, advice=RESUMABLE) as ordered,
            self.path.open("rb") as source,
            ordered.open("wb") as target,
        ):
            for number, offset in enumerate(offsets):
                source.seek(offset)
                line, origin = json.loads(source.readline()), self.plan.head(number)[1]
                target.write(encode({**line, "source": origin["source"], "line": origin["line"]}))
                counts.cut_off += bool(is_cut_off(line))
                counts.trimmed += "trimmed" in line
        shutil.rmtree(self.parts)
        return counts


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _mend(path: Path) -> None:
    """Cut off a torn last line, or end one that lacks only its newline."""
    with path.open("r+b") as file:
        last = b"\n"
        for last in file:  # noqa: B007
            pass
        if not last.endswith(b"\n"):
            try:
                json.loads(last)
            except ValueError:
                file.truncate(file.tell() - len(last))
            else:
                file.write(b"\n")

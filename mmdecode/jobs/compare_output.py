"""Where a comparison's results go, and writing them without replacing anything of the user's."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdecode.errors import require
from mmdecode.jobs.manifest import RESUMABLE
from mmdecode.jobs.settings import PathLike
from mmdecode.scoring import report
from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.exports import format_table
from mmdecode.scoring.sets import Answers
from mmdecode.utils.files import atomic_write, naming_errors

_TABLES = {"results.md": "markdown", "results.csv": "csv", "results.tex": "latex"}
_PLOT = "recall.svg"


@dataclass(frozen=True)
class Places:
    folder: Path
    page: Path

    @classmethod
    def of(cls, output: PathLike) -> Places:
        path = Path(output).expanduser()
        if path.suffix.lower() in (".html", ".htm"):
            return cls(path.with_name(f"{path.stem}-answers"), path)
        require(path.is_dir() or not path.exists(), f"The output {path} must be a folder, or end in .html.")
        return cls(path, path / "report.html")

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    def check(self) -> None:
        check_replaceable(self.page, report.SIGNATURE)
        check_replaceable(self.results, b'"headline":')

    def save(self, result: dict[str, Any], scorer: Benchmark, sets: Sequence[Answers], gallery: int) -> None:
        """Adds to `result` the hashes of its tables and plot, and notes on those that were not written."""
        with naming_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        texts = {name: format_table(result, form) + "\n" for name, form in _TABLES.items()}
        result["exports"] = self._export({**texts, _PLOT: report.recall_svg(result)}, result["notes"])
        _save(self.results, _encoded(json.dumps(result, indent=2)))
        _save(self.page, _encoded(report.render(result, scorer, sets, gallery)))

    def _export(self, texts: Mapping[str, str], notes: list[str]) -> dict[str, str]:
        """People edit tables for their papers, so a file is replaced only if it is as it was written."""
        before, written = self._exported(), {}
        for name, text in texts.items():
            path, content = self.folder / name, _encoded(text)
            ours = (before.get(name), _hash(content))
            if path.exists() and not (path.is_file() and _hash(path.read_bytes()) in ours):
                notes.append(f"{path} is not as mmdecode wrote it, and was not updated. Move it to get a new one.")
            elif content:
                _save(path, content)
                written[name] = _hash(content)
            else:
                path.unlink(missing_ok=True)  # it shows an earlier comparison
        return written

    def _exported(self) -> dict[str, str]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads(self.results.read_bytes())["exports"])
        return {}


def check_replaceable(path: Path, signature: bytes) -> None:
    if path.exists():
        require(path.is_file(), f"{path} must be a regular file.")
        with path.open("rb") as file:
            head = file.read(1024)
        require(not head or signature in head, f"{path} exists and is not a report. Choose another output.")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _save(path: Path, content: bytes) -> None:
    with atomic_write(path, advice=RESUMABLE) as scratch:
        scratch.write_bytes(content)

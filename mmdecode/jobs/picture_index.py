"""The list of a folder's pictures. It is the `metadata.jsonl` of an image folder, so `datasets` and `score` read it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.output import encode
from mmdecode.records.folders import METADATA_JSONL
from mmdecode.utils.files import atomic_write, naming_errors

FORMAT, VERSION = "mmdecode-pictures", 1
_OF_THE_PICTURE = ("prompt", "seed", "guidance", "negative_prompt", "model")


class PictureIndex:
    """The pictures themselves say what is done. This follows them, and is rebuilt from them after a kill."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / METADATA_JSONL
        self.rows = {row["file_name"]: row for row in self._read()} if self.path.exists() else {}

    def _read(self) -> Iterable[dict[str, Any]]:
        for raw in self.path.read_bytes().splitlines(keepends=True):
            try:
                row = json.loads(raw)
            except (ValueError, RecursionError):
                if not raw.strip(b"\0 \r\n") or (raw.startswith(b'{"file_name"') and not raw.endswith(b"\n")):
                    continue  # torn by a power cut
                row = None
            if not isinstance(row, dict) or row.get("format") != FORMAT or not isinstance(row.get("file_name"), str):
                raise MMDecodeError(f"{self.path} was not written by `draw`, and would be lost. Choose another folder.")
            require(row.get("version") == VERSION, f"{self.path} has a version that this mmdecode cannot read.")
            if (self.folder / row["file_name"]).exists():
                yield row

    def put(self, file: Path, record: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
        name = file.relative_to(self.folder).as_posix()
        about = {key: record.get(key) for key in _OF_THE_PICTURE}
        self.rows[name] = {"file_name": name, **about, **({"fields": others} if others else {})}
        self.rows[name] |= {"format": FORMAT, "version": VERSION}
        return self.rows[name]

    def append(self, file: Path, record: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        with naming_errors(self.path), self.path.open("ab") as index:
            index.write(encode(self.put(file, record, others)))

    def save(self, order: Iterable[Path]) -> None:
        """Pictures of earlier batches come first."""
        places = {file.relative_to(self.folder).as_posix(): place for place, file in enumerate(order)}
        with atomic_write(self.path) as scratch, scratch.open("wb") as file:
            file.writelines(encode(self.rows[name]) for name in sorted(self.rows, key=lambda own: places.get(own, -1)))

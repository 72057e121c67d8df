"""Where a saved run found its inputs, as seen from the current folder."""

import os
from pathlib import Path
from typing import Any

from mmdecode.jobs.manifest import Manifest


class LastStart:
    """The latest of the `starts` in a run's manifest. Without one, it has no inputs and no size."""

    def __init__(self, manifest: Manifest) -> None:
        starts = manifest.stored.get("starts")
        start: dict[str, Any] = starts[-1] if starts else {}
        self.directory = _started_in(start, manifest.output)
        self.inputs = [*map(self.resolved, start.get("inputs", ()))]
        self.images = self.resolved(start["images"]) if start.get("images") else None
        self.records: int | None = start.get("records")

    def resolved(self, name: str) -> Path:
        """A path as the run was given it."""
        return self.directory / os.path.expanduser(name)


def _started_in(start: dict[str, Any], output: Path) -> Path:
    """The first of the likely folders that holds the inputs. Version 0.1 did not record its own."""
    beside = output.resolve().parent
    recorded = [Path(os.path.normpath(beside / start["directory"]))] if "directory" in start else []
    places, names = [*recorded, Path.cwd(), beside], start.get("inputs", ())
    return next((place for place in places if all((place / name).exists() for name in names)), places[0])

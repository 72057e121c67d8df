"""Exported files appear whole or not at all, and never take the place of another unasked."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from mmdecode.errors import require
from mmdecode.exporting.saved_run import SavedRun
from mmdecode.utils.files import atomic_write, naming_errors


class Existing(Enum):
    """What becomes of a file with other content. One with the same is no obstacle, so an export can be repeated."""

    REFUSE = auto()
    REPLACE = auto()
    KEEP = auto()


@contextmanager
def writing_file(path: Path, existing: Existing, saved: SavedRun) -> Iterator[Path]:
    """Gives a scratch path, which becomes `path` at the end of the block."""
    require(not path.is_dir(), f"{path} is a folder. Name a file.")
    require(path.is_file() or not path.exists(), f"{path} is not a regular file.")
    require(not saved.depends_on(path), f"{path} is the run itself, or one of its inputs. Choose another name.")
    with naming_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    is_taken = os.path.lexists(path)
    with atomic_write(path, replace=is_taken) as scratch:
        yield scratch
        if is_taken and existing is not Existing.REPLACE:
            require(is_copy(path, scratch), f"{path} already exists. Choose another name, or give --overwrite.")


def is_copy(path: Path, original: Path | bytes) -> bool:
    if not path.is_file():
        return False
    if isinstance(original, bytes):
        return path.stat().st_size == len(original) and path.read_bytes() == original
    return filecmp.cmp(path, original, shallow=False)

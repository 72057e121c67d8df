"""Keeping a second job from writing the same output."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmdecode.errors import MMDecodeError


@contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    """The file is removed with the lock still held; filelock notices a lock file that has gone under it."""
    try:
        held = FileLock(path, timeout=0).acquire()
    except Timeout:
        raise MMDecodeError(if_taken) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()

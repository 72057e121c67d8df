"""Writing files whole, and where mmdecode keeps what it can make or fetch again."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mmdecode.errors import MMDecodeError, shorten

if TYPE_CHECKING:
    from torch import Tensor


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmdecode"


@contextmanager
def refusing_long_names() -> Iterator[None]:
    """Something huge in place of a path is bad input, and the system's error would repeat all of it."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG or error.filename is None:
            raise
        raise MMDecodeError(f"{error.filename!r} is too long for the name of a file.") from None


@contextmanager
def naming_errors(path: Path, advice: str = "") -> Iterator[None]:
    """Say which file could not be written. The system's error for a full disk names none."""
    try:
        yield
    except OSError as error:
        message = shorten(f"Cannot write {path}: {error.strerror or error}. {advice}".rstrip())
        raise (OSError(message) if error.errno is None else OSError(error.errno, message)) from None


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], *, folder: Path | None = None, advice: str = "", replace: bool = True
) -> Iterator[Path]:
    """Gives a scratch path to write to, which replaces `path` once the block has ended without an error.

    The scratch file lies beside `path`, or in a `folder` on the same disk. `advice` ends the message of an error.
    Without `replace`, a file that is there by then is a `FileExistsError`.
    """
    target = Path(path)
    # A name of its own, since several threads or machines may write the same file at once.
    scratch = (folder or target.parent) / f".{target.name[:40]}.{secrets.token_hex(6)}.partial"
    try:
        with naming_errors(target, advice):
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            with suppress(OSError):  # there may be no old file, and some disks have no permissions
                shutil.copymode(target, scratch)
            if replace:
                scratch.replace(target)
            else:
                _rename_new(scratch, target)
    finally:
        with suppress(OSError):
            scratch.unlink()


def _rename_new(scratch: Path, target: Path) -> None:
    try:
        os.link(scratch, target)  # unlike a rename, it never takes another file's place
    except OSError:  # some disks have no links
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        scratch.replace(target)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with atomic_write(path) as scratch:
        try:
            save_file(tensors, scratch)
        except SafetensorError as error:  # its name for a full disk too
            raise OSError(str(error)) from None

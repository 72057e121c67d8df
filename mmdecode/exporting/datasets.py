"""Training sets: a `.txt` beside each image, or one `metadata.jsonl` for a folder of them."""

import io
import os
import shutil
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from mmdecode.errors import MMDecodeError, require
from mmdecode.exporting.saved_run import Line, SavedRun, caption, where
from mmdecode.exporting.targets import Existing, is_copy, writing_file
from mmdecode.jobs.output import encode
from mmdecode.jobs.tasks import fingerprint
from mmdecode.records.folders import METADATA_JSONL
from mmdecode.records.photos import is_image_name
from mmdecode.utils.files import atomic_write, naming_errors


class _File(NamedTuple):
    path: Path
    content: Path | bytes  # a file to copy, or the bytes


def write_sidecars(
    saved: SavedRun, folder: Path | None, prefix: str, partial: bool, existing: Existing
) -> tuple[Path, int]:
    shared: dict[Path, str] = {}  # sidecars that a trainer would also take for another picture's
    pictures_in = cache(_pictures_by_stem)

    def files() -> Iterator[tuple[Line, _File]]:
        for line in saved.captioned(partial):
            images = _images(saved, line, folder)
            require(len(images) == 1, f"A sidecar belongs to one image, and {where(line)} has {len(images)}.")
            # Trainers read only the first line.
            text = " ".join(_with_prefix(prefix, caption(line)).split())
            image, sidecar = images[0].path, images[0].path.with_suffix(".txt")
            require(not saved.depends_on(sidecar), f"{sidecar} is an input of the run. Name another folder with -o.")
            if others := pictures_in(image.parent).get(image.stem, set()) - {image.name}:
                shared.setdefault(sidecar, min(others))
            yield line, images[0]
            yield line, _File(sidecar, f"{text}\n".encode(errors="replace"))

    kept = _check(files(), existing)
    if shared:
        sidecar, other = next(iter(shared.items()))
        raise MMDecodeError(f"{sidecar} would also be the caption of {other}. Rename that, or name a folder with -o.")
    if kept:
        saved.note(f"{kept:,} files with other content were there already, and are kept.")
    root: Path | None = None
    for _, file in files():
        _write(file, existing)
        root = file.path.parent if root is None else Path(os.path.commonpath([root, file.path.parent]))
    return folder or root or Path(), saved.usable - kept


def write_metadata(
    saved: SavedRun, output: Path | None, prefix: str, partial: bool, existing: Existing
) -> tuple[Path, int]:
    """As `datasets.load_dataset("imagefolder")` reads it."""
    is_a_file = output is not None and output.suffix.lower() == ".jsonl"
    folder = _common_folder(saved, partial) if output is None else output.parent if is_a_file else output
    target = output if output is not None and is_a_file else folder / METADATA_JSONL

    def rows() -> Iterator[tuple[Line, list[_File]]]:
        return ((line, _images(saved, line, folder)) for line in saved.captioned(partial))

    _check(((line, file) for line, images in rows() for file in images), existing)
    has_one_each = all(len(images) == 1 for _, images in rows())
    with writing_file(target, existing, saved) as scratch, scratch.open("wb") as file:
        for line, images in rows():
            names = [Path(os.path.relpath(image.path, folder)).as_posix() for image in images]
            named = {"file_name": names[0]} if has_one_each else {"file_names": names}
            file.write(encode({**named, **_own_question(saved, line), "text": _with_prefix(prefix, caption(line))}))
        file.flush()
        is_refused = target.exists() and existing is Existing.REFUSE and not is_copy(target, scratch)
        for _, images in () if is_refused else rows():
            for image in images:
                _write(image, existing)
    return target, saved.usable


def _pictures_by_stem(folder: Path) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name in filter(is_image_name, os.listdir(folder) if folder.is_dir() else ()):
        found.setdefault(Path(name).stem, set()).add(name)
    return found


def _with_prefix(prefix: str, text: str) -> str:
    return f"{prefix}{text}" if not prefix or prefix[-1].isspace() else f"{prefix} {text}"


def _own_question(saved: SavedRun, line: Line) -> dict[str, str]:
    question = saved.own_question(line)
    return {} if question is None else {"question": question}


def _common_folder(saved: SavedRun, partial: bool) -> Path:
    """The folder that was run, or else the deepest one that holds all the images."""
    if len(saved.inputs) == 1 and saved.inputs[0].is_dir() and saved.settings.images is None:
        return saved.inputs[0]
    parents = {image.path.parent for line in saved.captioned(partial) for image in _images(saved, line, None)}
    require(parents, f"The records of {saved.path} have no images.")
    return Path(os.path.commonpath(list(parents)))


def _images(saved: SavedRun, line: Line, folder: Path | None) -> list[_File]:
    """Where each of a line's images will lie. One that is elsewhere is copied into `folder`."""
    files = []
    for photo in saved.photos(line):
        if isinstance(photo, bytes):
            if folder is None:
                raise MMDecodeError(f"The image of {where(line)} is no file. Name a folder for the images with -o.")
            files.append(_File(folder / _name_for(photo), photo))
            continue
        path, start = Path(os.path.abspath(photo)), saved.root or Path(os.path.abspath(saved.folder_of(line)))
        if folder is None or path.is_relative_to(os.path.abspath(folder)):
            files.append(_File(path, path))
        else:
            files.append(_File(folder / (path.relative_to(start) if path.is_relative_to(start) else path.name), path))
    return files


def _name_for(content: bytes) -> str:
    from PIL import Image

    from mmdecode.utils.images import DAMAGED

    try:
        with Image.open(io.BytesIO(content)) as image:
            kind = str(image.format).lower()
    except DAMAGED:
        kind = "heic"  # the only one that is answered without Pillow knowing it
    return f"{sha256(content).hexdigest()[:16]}.{'jpg' if kind in ('jpeg', 'mpo') else kind}"


def _check(files: Iterator[tuple[Line, _File]], existing: Existing) -> int:
    """Refuse before anything is written. Returns how many files with other content are to be kept."""
    contents: dict[str, str] = {}
    taken: list[Path] = []
    for line, (path, content) in files:
        if content == path:
            continue
        key, own = fingerprint(os.path.abspath(path).casefold()), fingerprint(content)
        require(
            contents.setdefault(key, own) == own,
            f"{where(line)} and an earlier record would both be written to {path}. Give the images different names"
            + (", or export several answers about one image --to metadata." if path.suffix == ".txt" else "."),
        )
        require(not path.is_dir(), f"{path} is a folder.")
        if os.path.lexists(path) and not is_copy(path, content):
            # A caption must never end up beside another picture of the same name.
            require(
                path.suffix == ".txt" or existing is Existing.REPLACE, f"{path} is another image. Choose another -o."
            )
            taken.append(path)
    if taken and existing is Existing.REFUSE:
        raise MMDecodeError(
            f"{len(taken):,} files exist with other content, such as {taken[0]}, so nothing was written. Give "
            "--keep-existing to leave them, or --overwrite to replace them."
        )
    return len(taken) if existing is Existing.KEEP else 0


def _write(file: _File, existing: Existing) -> None:
    path, content = file
    is_taken = os.path.lexists(path)
    if is_taken and (content == path or existing is not Existing.REPLACE or is_copy(path, content)):
        return
    with naming_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, replace=is_taken, advice="The same command goes on from here.") as scratch:
        if isinstance(content, bytes):
            scratch.write_bytes(content)
        else:
            shutil.copyfile(content, scratch)

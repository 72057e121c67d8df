"""The file that `--show-kept` writes."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from mmdecode.errors import require
from mmdecode.utils.pictures import check_target, save_png, stored_record

_RECORD = {"shows": "kept patches"}


def _is_ours(path: Path) -> bool:
    return (stored_record(path) or {}).items() >= _RECORD.items()


def check_picture_path(name: str, inputs: Sequence[str] | None) -> Path:
    """Only an earlier such picture is ever replaced, because a forgotten file name makes the flag take a photo's."""
    path = Path(name).expanduser()
    check_target(path, overwrite=True)
    if path.exists():
        spare = _is_ours(path) and not any(path.samefile(Path(image).expanduser()) for image in inputs or ())
        require(
            spare, f"--show-kept would replace {name!r}, which is an input or was not drawn by it. Name a new file."
        )
    return path


def save_picture(image: Image.Image, path: Path) -> None:
    save_png(image, path, _RECORD, overwrite=True)

"""COCO's format for results, which its caption evaluation and the CHAIR scripts read."""

import json
from pathlib import Path

from mmdecode.errors import require
from mmdecode.exporting.saved_run import Line, SavedRun, as_record, caption, where
from mmdecode.records import Fields, Record
from mmdecode.records.fields import is_blank
from mmdecode.scoring.entries import photo_key, shown_by


def write_results(saved: SavedRun, path: Path, partial: bool) -> int:
    seen: set[int | str] = set()
    with path.open("w", encoding="ascii") as file:
        for count, line in enumerate(saved.captioned(partial)):
            image_id = _image_id(saved, line)
            if image_id in seen:
                saved.note("Some images have several captions, and COCO's evaluation takes only one of each.")
            if isinstance(image_id, str):
                saved.note("Some images have no number, so their names are their ids.")
            seen.add(image_id)
            file.write(("," if count else "[") + "\n" + json.dumps({"image_id": image_id, "caption": caption(line)}))
        file.write("\n]\n")
    return saved.usable


def _image_id(saved: SavedRun, line: Line) -> int | str:
    given = line.get("image_id")
    if is_blank(given):
        given = _in_place_of_an_id(as_record(line), saved.settings.fields)
    require(not is_blank(given), f"{where(line)} has no image_id, and no image name or id to take for one.")
    text = str(given).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else str(given)


def _in_place_of_an_id(record: Record, fields: Fields) -> object:
    """The number in the image's name, or that name, or else the record's own id."""
    image = shown_by(record, fields)
    key = photo_key(image)
    if key and key.isdecimal():
        return key
    return image if isinstance(image, str) else fields.get(record, "id")

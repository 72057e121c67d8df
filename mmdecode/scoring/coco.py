"""What photos really show: from COCO's annotation files, or from a table of objects."""

from __future__ import annotations

import json
import mmap
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError, require
from mmdecode.records import Fields, read_records
from mmdecode.scoring.entries import Entry, as_question, photo_key, read_text

MAX_BYTES = 2 * 2**30  # instances_train2017.json, COCO's largest, has 470 MB
OBJECT_FIELDS = ("objects", "mscoco_gt_words", "gt_objects")

_OUTLINES = re.compile(rb'"segmentation"\s*:\s*\[[^"{}]*\]')
_KEPT = ("image_id", "category_id", "caption")


@dataclass
class Annotations:
    """By photo. A photo that a file lists without annotations has an empty list."""

    objects: dict[str, list[str]] = field(default_factory=dict)
    captions: dict[str, list[str]] = field(default_factory=dict)
    instances: bool = False  # whether objects came from COCO's instances, which CHAIR completes with the captions

    @classmethod
    def read(cls, paths: Sequence[Path], photos: Collection[str], kinds: Sequence[str]) -> Annotations:
        """What `paths` say of `photos`. A folder's files named for `kinds` are read until they cover the photos."""
        found = cls()
        for path in paths:
            if not path.is_dir():
                found._add(path, photos)
                continue
            for kind, file in _files_in(path, kinds):
                covered = found.captions if kind == "captions" else found.objects
                if not set(photos) <= covered.keys():
                    found._add(file, photos)
        # COCO's files come in pairs, and instances alone would inflate CHAIR.
        if found.instances and not found.captions:
            for path in paths:
                twin = path.parent / path.name.replace("instances", "captions", 1)
                if path.name.startswith("instances") and twin.is_file():
                    found._add(twin, photos)
        return found

    def _add(self, path: Path, photos: Collection[str]) -> None:
        document = _document(path)
        if isinstance(document, dict) and isinstance(document.get("annotations"), list):
            try:
                self._add_coco(document, photos)
            except (KeyError, TypeError, AttributeError) as error:
                raise MMDecodeError(f"{path} is not in COCO's format: a record lacks {error}.") from None
            return
        is_table = isinstance(document, dict) and all(isinstance(value, list) for value in document.values())
        for photo, names in document.items() if is_table else _rows(path):
            if (key := photo_key(photo)) and key in photos:
                self.objects.setdefault(key, []).extend(object_names(names, f"{path}, photo {photo}"))

    def _add_coco(self, document: dict[str, Any], photos: Collection[str]) -> None:
        notes = document["annotations"]
        captioned = bool(notes) and "caption" in notes[0]
        self.instances |= not captioned
        found = self.captions if captioned else self.objects
        names = {} if captioned else {category["id"]: category["name"] for category in document["categories"]}
        by_image = defaultdict(list)
        for note in notes:
            by_image[note["image_id"]].append(note["caption"] if captioned else names[note["category_id"]])
        files = {image["id"]: photo_key(image.get("file_name")) for image in document.get("images", ())}
        for image in by_image.keys() | files.keys():
            # A file's name wins over another image's id.
            for key in (files.get(image), photo_key(image)):
                if key and key in photos and (key == files.get(image) or key not in found):
                    found[key] = by_image[image]


def _files_in(folder: Path, kinds: Sequence[str]) -> list[tuple[str, Path]]:
    """COCO's files with their kinds, the validation split first. If the first kind has none, the object tables."""
    files = [*folder.glob("*.json"), *folder.glob("annotations/*.json")]
    files.sort(key=lambda file: ("val" not in file.name, file))
    named = [(kind, file) for kind in kinds for file in files if file.name.startswith(kind)]
    if any(kind == kinds[0] for kind, _ in named):
        return named
    tables = [("instances", file) for file in files if "objects" in file.name and "instances" in kinds]
    wanted = " or ".join(f"{kind}*.json" for kind in kinds)
    require(tables, f"{folder} holds no {wanted}. Name the files themselves.")
    return tables


def _document(path: Path) -> Any:
    """The file's JSON without outlines and boxes, which are nine tenths of COCO's; `None` if it is not one value."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is past the limit of {MAX_BYTES >> 30} GiB for labels.")
    require(path.stat().st_size, f"{path} is empty.")

    def slim(item: dict[str, Any]) -> dict[str, Any]:
        return (
            {key: item[key] for key in _KEPT if key in item} if "category_id" in item and "image_id" in item else item
        )

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        lean = _OUTLINES.sub(b'"segmentation":0', content)
    try:
        try:
            return json.loads(lean, object_hook=slim)
        except UnicodeError:
            return json.loads(read_text(path), object_hook=slim)
    except (json.JSONDecodeError, RecursionError, MMDecodeError):
        return None


def _rows(path: Path) -> Iterator[tuple[Any, Any]]:
    for record in read_records(path):
        entry = as_question(record, Fields())
        names = listed_objects(entry)
        require(
            names is not None and (entry.photo or entry.id),
            f"{record.where} is neither COCO's annotation nor an object table: that has an image and its `objects`.",
        )
        yield entry.photo or entry.id, names


def listed_objects(entry: Entry) -> Any:
    """A record's own objects. An empty cell lists none."""
    fields = {name.strip().lower(): value for name, value in entry.record.fields.items()}
    return next((fields[name] for name in OBJECT_FIELDS if name in fields), None)


def object_names(names: Any, where: str) -> list[str]:
    """A list of names, or a table's cell that holds one."""
    if isinstance(names, str):
        return [name for part in re.split("[,;|]", names) if (name := part.strip(" []'\""))]
    require(
        isinstance(names, list) and all(isinstance(name, str) for name in names),
        f"{where}: objects must be a list of names, not {names!r:.40}.",
    )
    return list(names)

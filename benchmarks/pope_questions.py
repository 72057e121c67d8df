"""POPE's questions for every photo of a COCO folder, and the folder's two halves.

Photos that POPE's own files leave out get questions by its recipe (Li et al., arXiv 2305.10355): in each of three
splits, up to three objects that are there and as many that are not.
"""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

SPLITS = ("adversarial", "popular", "random")
SURE = 0.9  # the score from which a detector's label counts as present
_PAIRS = 3  # per photo and split


class Question(NamedTuple):
    text: str
    present: bool


def _published(coco: Path) -> dict[Path, list[Question]]:
    asked = defaultdict(list)
    for split in SPLITS:
        for line in map(json.loads, (coco / f"pope_{split}.jsonl").read_text().splitlines()):
            asked[coco / "images" / line["image"]].append(Question(line["text"], line["label"] == "yes"))
    return asked


def halves(coco: Path) -> dict[str, list[Path]]:
    """The photos that POPE asks about first are for reporting."""
    photos = sorted((coco / "images").glob("*.jpg"))
    reporting = list(_published(coco))[: len(photos) // 2]
    return {"reporting": reporting, "tuning": [photo for photo in photos if photo not in reporting], "all": photos}


def _objects(coco: Path, least_score: float) -> dict[Path, list[str]]:
    """Per photo, the largest first."""
    instances = json.loads((coco / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in instances["categories"]}
    found: dict[int, dict[str, None]] = defaultdict(dict)
    for annotation in sorted(instances["annotations"], key=lambda own: -own["area"]):
        if annotation.get("score", 1) >= least_score:
            found[annotation["image_id"]][names[annotation["category_id"]]] = None
    return {coco / "images" / image["file_name"]: list(found[image["id"]]) for image in instances["images"]}


def _about(name: str, present: bool) -> Question:
    return Question(f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?", present)


def _built(
    own: list[str], possible: list[str], common: Counter[str], together: Counter[tuple[str, ...]], seed: str
) -> Iterator[Question]:
    present, absent = own[:_PAIRS], sorted(set(common) - set(possible))
    adversarial = sorted(absent, key=lambda name: -sum(together[name, other] for other in own))
    popular = sorted(absent, key=lambda name: -common[name])
    for ranked in (adversarial, popular, random.Random(seed).sample(absent, len(absent))):
        for there, missing in zip(present, ranked, strict=False):
            yield _about(there, True)
            yield _about(missing, False)


def questions(coco: Path) -> dict[Path, list[Question]]:
    objects, possible = _objects(coco, SURE), _objects(coco, 0)
    common = Counter(name for own in objects.values() for name in own)
    together = Counter(pair for own in objects.values() for pair in permutations(own, 2))
    built = {photo: list(_built(own, possible[photo], common, together, photo.name)) for photo, own in objects.items()}
    return {**built, **_published(coco)}

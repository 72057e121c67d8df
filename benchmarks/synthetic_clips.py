"""Synthetic clips made of labelled MS-COCO photos, with questions whose answers follow from the labels.

    python -m benchmarks.synthetic_clips COCO FOLDER

COCO holds `images/`, `instances.json` and `chair_objects.json`. A clip shows four photos, one after the other. One
lasts about a second, and the others from 3 to 10. Some pan slowly, and all have a sensor's noise. The result is
FOLDER/questions.jsonl beside the clips, which `mmdecode run` also reads.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

SCENES = 4
SIZE, RATE = (640, 480), 10
BRIEF, LONG = (1.0, 1.5), (3.0, 10.0)  # seconds
PAN_SHARE, PAN_SPEED = 0.4, (2.0, 8.0)  # of the long scenes; pixels a second
NOISE = 4.0  # standard deviation, of 255
SMALLEST_SUBJECT = 0.03  # of its photo


@dataclass(frozen=True)
class Photo:
    path: Path
    subject: str  # its largest thing that is no person
    things: frozenset[str]  # all that its labels or captions name


def labelled(coco: Path) -> list[Photo]:
    instances = json.loads((coco / "instances.json").read_text())
    named = json.loads((coco / "chair_objects.json").read_text())
    classes = {category["id"]: category["name"] for category in instances["categories"]}
    found = defaultdict(list)
    for instance in instances["annotations"]:
        found[instance["image_id"]].append((instance["area"], classes[instance["category_id"]]))
    photos = []
    for image in instances["images"]:
        area, subject = max((own for own in found[image["id"]] if own[1] != "person"), default=(0, ""))
        if area >= SMALLEST_SUBJECT * image["width"] * image["height"]:
            things = frozenset(named[str(image["id"])]) | {name for _, name in found[image["id"]]}
            photos.append(Photo(coco / "images" / image["file_name"], subject, things))
    return photos


def casts(photos: Sequence[Photo], random: Random) -> Iterator[list[Photo]]:
    """Groups in which no photo's subject is in another. No photo is used twice."""
    left = random.sample(photos, len(photos))
    while left:
        cast = [left.pop()]
        for photo in list(left):
            is_apart = all(photo.subject not in own.things and own.subject not in photo.things for own in cast)
            if is_apart and len(cast) < SCENES:
                cast.append(photo)
                left.remove(photo)
        if len(cast) == SCENES:
            yield cast


def scene(photo: Photo, seconds: float, speed: float) -> Iterator[Image.Image]:
    travel = abs(speed) * seconds
    wide = ImageOps.fit(Image.open(photo.path).convert("RGB"), (SIZE[0] + int(travel) + 1, SIZE[1]))
    for frame in range(round(seconds * RATE)):
        left = speed * frame / RATE + (travel if speed < 0 else 0)
        yield wide.resize(SIZE, Image.Resampling.BICUBIC, (left, 0, left + SIZE[0], SIZE[1]))


def film(path: Path, cast: Sequence[Photo], brief: int, random: Random) -> None:
    noise = np.random.default_rng(random.getrandbits(32))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", RATE, options={"crf": "20", "preset": "ultrafast"})
        stream.width, stream.height = SIZE
        for number, photo in enumerate(cast):
            seconds = random.uniform(*(BRIEF if number == brief else LONG))
            pans = number != brief and random.random() < PAN_SHARE
            for picture in scene(photo, seconds, pans * random.choice((-1, 1)) * random.uniform(*PAN_SPEED)):
                noisy = np.asarray(picture) + NOISE * noise.standard_normal((*SIZE[::-1], 3), np.float32)
                frame = av.VideoFrame.from_ndarray(noisy.round().clip(0, 255).astype(np.uint8), "rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def questions(cast: Sequence[Photo], brief: int, subjects: Sequence[str], random: Random) -> Iterator[dict[str, Any]]:
    """Whether each subject appears, and four of other photos; and for each two subjects, which comes first."""
    absent = [name for name in subjects if all(name not in photo.things for photo in cast)]
    asked = [(photo.subject, "brief" if number == brief else "present") for number, photo in enumerate(cast)]
    for name, kind in asked + [(name, "absent") for name in random.sample(absent, SCENES)]:
        text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the video? Answer Yes or No."
        yield {"kind": kind, "question": text, "answers": ["Yes", "No"], "label": "No" if kind == "absent" else "Yes"}
    for first, second in combinations(cast, 2):
        one, two = random.sample((first.subject, second.subject), 2)
        text = f"Which appears first in the video?\nA. {one}\nB. {two}\nAnswer with the letter."
        yield {"kind": "order", "question": text, "answers": ["A", "B"], "label": "A" if one == first.subject else "B"}


def build(coco: Path, folder: Path, seed: int = 0) -> list[dict[str, Any]]:
    random, photos, records = Random(seed), labelled(coco), []
    subjects = sorted({photo.subject for photo in photos})
    folder.mkdir(parents=True, exist_ok=True)
    for number, cast in enumerate(list(casts(photos, random))):
        name, brief = f"clip{number:02}.mp4", random.randrange(SCENES)
        film(folder / name, cast, brief, random)
        records += [{"video": name, **own} for own in questions(cast, brief, subjects, random)]
    (folder / "questions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    records = build(arguments.coco, arguments.folder)
    print(f"{len(records)} questions about {len({record['video'] for record in records})} clips")


if __name__ == "__main__":
    main()

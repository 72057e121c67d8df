"""Labels photos with an object detector, as a COCO folder on which `fast_quality --half all` can ask POPE's questions.

    python -m benchmarks.detected_objects PHOTOS FOLDER

The labels are a model's. They are for when every labelled photo has had a part in choosing a setting.
"""

import argparse
import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from benchmarks.pope_questions import SPLITS, SURE
from mmdecode.utils.images import open_image

DETECTOR = "facebook/detr-resnet-50"
_SIZE = {"shortest_edge": 480, "longest_edge": 800}  # the least that it was trained on
_POSSIBLE = 0.1  # an object with this score is not asked about as an absent one


@torch.no_grad()
def detections(photos: list[Path]) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    processor = AutoImageProcessor.from_pretrained(DETECTOR, size=_SIZE)
    detector = AutoModelForObjectDetection.from_pretrained(DETECTOR)
    for photo in photos:
        output = detector(**processor(open_image(photo), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, threshold=_POSSIBLE)
        areas = (found["boxes"][:, 2:] - found["boxes"][:, :2]).prod(1)
        columns = zip(found["labels"].tolist(), found["scores"].tolist(), areas.tolist(), strict=True)
        names = detector.config.id2label
        yield photo, [{"category_id": own, "name": names[own], "score": s, "area": a} for own, s, a in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=150, help="photos with an object of which the detector is sure")
    given = parser.parse_args()
    photos = sorted(given.photos.glob("*.jpg"))
    random.Random(0).shuffle(photos)
    (given.folder / "images").mkdir(parents=True)

    images, annotations, names = [], [], {}
    for number, (photo, objects) in enumerate(detections(photos)):
        if not any(own["score"] >= SURE for own in objects):
            continue
        shutil.copy(photo, given.folder / "images")
        images.append({"id": number, "file_name": photo.name})
        names |= {own["category_id"]: own.pop("name") for own in objects}
        annotations += [{"image_id": number, **own} for own in objects]
        if len(images) == given.count:
            break
    categories = [{"id": number, "name": name} for number, name in names.items()]
    instances = {"images": images, "annotations": annotations, "categories": categories}
    (given.folder / "instances.json").write_text(json.dumps(instances))
    for split in SPLITS:  # no question about these photos is published, so all are built
        (given.folder / f"pope_{split}.jsonl").touch()


if __name__ == "__main__":
    main()

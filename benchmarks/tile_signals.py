"""Which cheap signal finds the tiles worth encoding? Measured on photos that the quality benchmark never uses.

A signal is scored by how much of the target lies in the tiles that it picks: small labelled objects, or small text.

    python -m benchmarks.tile_signals DATA
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

import mmdecode as mm
from benchmarks import small_text
from mmdecode.adapters.features import grid
from mmdecode.api.call import Call
from mmdecode.core.method import Dropper
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import portion
from mmdecode.dropping.survey import survey
from mmdecode.dropping.tiledrop import lost_detail
from mmdecode.dropping.tokens import top
from mmdecode.utils.images import open_image

_SMALL = 0.02  # of the image's area

Case = tuple[str, Image.Image, dict[str, list[Sequence[float]]]]  # its kind, and the target boxes of each question


class Listener(Dropper):
    """Drops nothing, and notes the attention that the overview's tokens get from the encoder and from the question."""

    def drop(self, segment: Segment) -> Iterator[int]:
        assert segment.prompt is not None
        self.encoder = survey(segment.row, -1, segment.prompt.images[0]).salience
        self.decoder, visual = torch.zeros_like(self.encoder), segment.layout.visual
        for layer in range(segment.depth):
            yield layer + 1
            self.decoder += segment.attention(torch.arange(int(visual[-1]) + 1, len(segment.layout))).sum(0)[visual]


def pixel_signals(canvas: Tensor, rows: int, columns: int) -> dict[str, Tensor]:
    tiles = canvas.mean(0).unflatten(0, (rows, -1)).unflatten(2, (columns, -1)).transpose(1, 2).flatten(0, 1)
    lost, boxes = lost_detail(canvas, rows, columns), grid(rows, columns)
    return {
        "nearness to the centre": -((boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5).norm(dim=1),
        "variance": tiles.flatten(1).var(1),
        "edges": tiles.diff(dim=1).abs().mean((1, 2)) + tiles.diff(dim=2).abs().mean((1, 2)),
        "lost detail, mean": lost.mean(1),
        "lost detail, peak": lost.amax(1),
    }


def coverage(targets: Sequence[Sequence[float]], tiles: Tensor) -> float:
    boxes = torch.tensor(targets)[:, None]
    shared = torch.minimum(boxes[..., 2:], tiles[:, 2:]) - torch.maximum(boxes[..., :2], tiles[:, :2])
    return float((shared.clamp(min=0).prod(2) / (boxes[..., 2:] - boxes[..., :2]).prod(2)).sum(1).mean())


def cases(coco: Path, count: int) -> Iterator[Case]:
    labels = json.loads((coco / "instances.json").read_text())
    reported = {json.loads(line)["image"] for line in (coco / "pope_adversarial.jsonl").read_text().splitlines()}
    names = {category["id"]: category["name"] for category in labels["categories"]}
    photos: list[tuple[Path, Any]] = []
    for image in (image for image in labels["images"] if image["file_name"] not in reported):
        targets, size = defaultdict(list), (image["width"], image["height"])
        for label in (label for label in labels["annotations"] if label["image_id"] == image["id"]):
            x, y, width, height = np.divide(label["bbox"], size * 2).tolist()
            if 0 < width * height < _SMALL:
                targets[f"Is there a {names[label['category_id']]} in the image?"].append((x, y, x + width, y + height))
        photos.append((coco / "images" / image["file_name"], targets))
    paths = [path for path, _ in photos]
    for number, (path, targets) in enumerate([photo for photo in photos if photo[1]][:count]):
        yield "small objects", open_image(path), targets
        sample = small_text.render(("photo", "collage")[number % 2], paths[number:], f"signals {number}")
        yield f"text on a {sample.kind}", sample.image, {small_text.QUESTION: list(sample.boxes)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, default=24)
    given = parser.parse_args()
    listener, scores = Listener(), defaultdict(lambda: defaultdict(list))
    asking = Call(mm.load().adapter, methods=[listener], max_new_tokens=1)
    for kind, image, targets in tqdm(cases(given.data / "coco", given.photos), total=2 * given.photos):
        visual = asking.prompt(image, "").images[0]
        tiling, covered = asking.adapter.tiling(visual), defaultdict(list)
        signals, tiles = pixel_signals(asking.adapter.canvas(visual), *tiling), grid(*tiling)
        count = portion(mm.TileDrop().keep, len(tiles) + 1) - 1
        for question, boxes in targets.items():
            overview = asking.adapter.with_tiles(asking.prompt(image, question), 0, [])
            list(asking.run([asking.request(overview, 0)]))
            for name, weights in (("encoder attention", listener.encoder), ("question's attention", listener.decoder)):
                signals[name] = F.adaptive_avg_pool2d(weights.view(1, round(len(weights) ** 0.5), -1), tiling).flatten()
            covered["chance"].append(count / len(tiles))
            for name, signal in signals.items():
                covered[name].append(coverage(boxes, tiles[top(signal, count)]))
        for name, values in covered.items():
            scores[name][kind].append(np.mean(values))
    kinds = {kind: len(values) for kind, values in scores["chance"].items()}
    print("| Signal |", " | ".join(f"{kind} ({count})" for kind, count in kinds.items()), "|")
    print("|---" * (len(kinds) + 1) + "|")
    for name, own in scores.items():
        cells = [f"{np.mean(v):.0%} ± {196 * np.std(v, ddof=1) / len(v) ** 0.5:.0f}" for v in own.values()]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

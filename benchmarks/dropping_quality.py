"""POPE and small text on SmolVLM-256M, for every dropper, the baselines and plain downscaling.

Each tile is encoded once and kept in FOLDER, where the results also go, image by image. A second run resumes.

    python -m benchmarks.dropping_quality DATA FOLDER
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import mmdecode as mm
from benchmarks import small_text
from mmdecode.adapters.features import Features
from mmdecode.api.call import Call
from mmdecode.api.vlm import VLM
from mmdecode.core import noise
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt, Visual, digest
from mmdecode.core.state import RequestState
from mmdecode.dropping.survey import Survey
from mmdecode.scoring.yesno import person
from mmdecode.utils.images import open_image

ONE_WORD = "\nAnswer the question using a single word or phrase."
PLAIN = "All tiles"
IN_CACHE = ("ZipVL", "Evict")  # their first token is the plain one, so POPE cannot tell them from it


@dataclass(frozen=True)
class RandomTiles(mm.TileDrop):
    def score(self, row: RequestState, visual: Visual) -> Tensor:
        return noise.uniform([row.image_key("tiles")], len(visual.pixels) - 1, torch.device("cpu"))[0]


# VisionZip comes first, because its pass through the encoder also leaves the plain features.
DROPPERS = (
    "VisionZip",
    "DivPrune",
    "FastV",
    "PyramidDrop",
    "MustDrop",
    *IN_CACHE,
    "RandomDrop",
    "PoolDrop",
    "StrideDrop",
)
CONTENDERS: dict[str, dict[str, Any]] = {
    **{name: {"methods": f"{name}:keep=0.25"} for name in DROPPERS},
    PLAIN: {},
    **{f"TileDrop {keep}": {"methods": mm.TileDrop(keep)} for keep in (0.6, 0.35, 0.2)},
    "Random tiles 0.35": {"methods": RandomTiles(0.35)},
    **{f"max_side {side}": {"max_side": side} for side in (1024, 512)},
}

MAIN = (PLAIN, "TileDrop 0.35", "max_side 1024")  # the last two encode five tiles each


class TileStore(EncoderCache):
    """A memory whose encoded tiles outlive the process."""

    def __init__(self, folder: Path) -> None:
        super().__init__(2**28)
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _path(self, key: Hashable) -> Path:
        return self.folder / f"{digest(key).hex()}.pt"

    def get(self, key: Hashable) -> Any:
        if (value := super().get(key)) is None and self._path(key).exists():
            with torch.serialization.safe_globals([Features, Survey]):
                super().put(key, value := torch.load(self._path(key), weights_only=True))
        return value

    def put(self, key: Hashable, value: object) -> None:
        super().put(key, value)
        features = value.features if isinstance(value, Survey) else value
        if isinstance(features, Features) and features.tile is not None and not features.tile.any():
            torch.save(value, unfinished := self.folder / "unfinished")
            unfinished.replace(self._path(key))


def pope(coco: Path) -> dict[Path, list[dict[str, Any]]]:
    questions = defaultdict(list)
    for line in map(json.loads, (coco / "pope_adversarial.jsonl").read_text().splitlines()):
        questions[coco / "images" / line["image"]].append(line)
    return questions


class Bench:
    def __init__(self, vlm: VLM, memory: EncoderCache, names: Sequence[str]) -> None:
        self.askings = {name: Call(vlm.adapter, memory=memory, **CONTENDERS[name]) for name in names}
        self.small = Call(vlm.adapter, max_side=512)

    def _prompts(self, image: Image.Image, questions: Sequence[str]) -> dict[int | None, list[Prompt]]:
        """Per `max_side`. The image is prepared at full size once, and each question is put behind it."""
        plain, prompts = self.askings[PLAIN], {}
        ends = [self.small.prompt(image, question) for question in questions]
        for side, asking in {asking.max_side: asking for asking in self.askings.values()}.items():
            start = asking.prompt(image, questions[0])
            head = start.ids[: plain.adapter.spans(start)[0].stop]
            prompts[side] = [replace(start, ids=head + end.ids[plain.adapter.spans(end)[0].stop :]) for end in ends]
            assert prompts[side][0].ids == start.ids
        return prompts

    def answers(
        self, image: Image.Image, questions: Sequence[str], tokens: int, seed: int, lead: str = ""
    ) -> dict[str, list[str]]:
        prompts, answers = self._prompts(image, questions), {}
        for name, asking in self.askings.items():
            if tokens > 1 or name not in IN_CACHE:
                own = enumerate(replace(p, ids=p.ids + asking.adapter.tokenize(lead)) for p in prompts[asking.max_side])
                requests = [asking.request(prompt, seed, tag=at) for at, prompt in own]
                requests = [replace(each, params=replace(each.params, max_new_tokens=tokens)) for each in requests]
                outputs = sorted(asking.run(requests), key=lambda output: output.tag)
                answers[name] = [output.text for output in outputs]
                asking.engine.executor.prefix_cache.clear()
        return answers

    def objects(self, photo: Path, lines: Sequence[dict[str, Any]], seed: int) -> dict[str, Any]:
        answers = self.answers(open_image(photo), [line["text"] + ONE_WORD for line in lines], 1, seed)
        labels = [line["label"] == "yes" for line in lines]
        scores = {
            name: sum(person(text) == label for text, label in zip(own, labels, strict=True)) / len(labels)
            for name, own in answers.items()
        }
        return {"scores": scores, "answers": answers}

    def text(self, sample: small_text.Sample, seed: int) -> dict[str, Any]:
        answers = self.answers(sample.image, [small_text.QUESTION], 4 * len(sample.words), seed, small_text.LEAD)
        scores = {name: sample.recall(text) for name, (text,) in answers.items()}
        return {"scores": scores, "answers": answers, "words": sample.words}


def tasks(photos: int, texts: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Each kind with its images' numbers, which are also seeds. In turns, so a short run has some of each."""
    queues = [[("pope", number) for number in range(photos)]]
    for first, (kind, count) in enumerate(zip(small_text.KINDS, texts, strict=True)):
        queues.append([(kind, first + 3 * turn) for turn in range(count)])
    return (task for turn in zip_longest(*queues) for task in turn if task)


def results(path: Path) -> dict[tuple[str, int], dict[str, Any]]:
    """The latest line about each image."""
    return {(line["task"], line["number"]): line for line in map(json.loads, path.read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=30, help="of POPE's adversarial split, six questions each")
    parser.add_argument(
        "--texts", type=int, nargs=4, default=[10] * 4, help=f"images of: {', '.join(small_text.KINDS)}"
    )
    parser.add_argument("--main", action="store_true", help=f"on the images still to do, run only {', '.join(MAIN)}")
    given = parser.parse_args()
    bench = Bench(mm.load(), TileStore(given.folder / "tiles"), MAIN if given.main else list(CONTENDERS))
    questions = pope(given.data / "coco")
    photos, path = list(questions), given.folder / "quality.jsonl"
    path.touch()
    done = {task for task, line in results(path).items() if given.main or len(line["scores"]) > len(MAIN)}
    for task, number in tqdm([task for task in tasks(given.photos, given.texts) if task not in done]):
        if task == "pope":
            result = bench.objects(photos[number], questions[photos[number]], number)
        else:
            result = bench.text(small_text.render(task, photos, f"quality {number}"), number)
        with path.open("a") as file:
            print(json.dumps({"task": task, "number": number, **result}), file=file)


if __name__ == "__main__":
    main()

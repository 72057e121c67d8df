"""What the fast settings cost in quality: POPE, CHAIR and small text, each beside the exact model.

    python -m benchmarks.fast_quality COCO FOLDER exact fast '{"encoder_precision": "int8"}'

A setting is `exact`, `fast`, or the options of `mm.wrap` in JSON, with a `patch_keep` for `PatchMerge` or
else a lower `resolution`. Answers are saved in FOLDER photo by photo, and a
second run resumes. `--half tuning` is for choosing settings, and the other half for reporting them.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import mmdecode as mm
from benchmarks import small_text
from benchmarks.lower_resolution import LowerResolution
from benchmarks.pope_questions import Question, halves, questions
from mmdecode.api.call import Call
from mmdecode.api.vlm import VLM
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.records import Fields
from mmdecode.scoring.benchmark import Settings, Tally
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.entries import read_answers
from mmdecode.scoring.intervals import RESAMPLES, interval
from mmdecode.scoring.yesno import person

ONE_WORD = "\nAnswer the question using a single word or phrase."
CAPTION, CAPTION_TOKENS = "Please describe this image in detail.", 96
TILE = 512
NAMED: dict[str, dict[str, Any]] = {"exact": {}, "fast": {"fast": True}}
TASKS = ("pope", "chair", "text", "tile")  # the last is the one tile of a small-text image that holds its first line
_AT_ONCE = 8  # photos

Counts = dict[str, tuple[float, float]]  # for one photo, each figure's numerator and denominator


class Bench:
    """Asks one task about some of a half's photos, which it knows by their numbers."""

    def __init__(self, coco: Path, half: str, synonyms: Path | None = None) -> None:
        self.coco = coco
        self.half = half
        self.synonyms = synonyms
        self.photos = halves(coco)[half]
        self.questions = questions(coco)

    def ask(self, vlm: VLM, task: str, numbers: Sequence[int]) -> list[Any]:
        if task == "chair":
            photos = [self.photos[number] for number in numbers]
            return [
                answer.text for answer in vlm.ask_many(photos, CAPTION, max_side=TILE, max_new_tokens=CAPTION_TOKENS)
            ]
        if task == "pope":
            return [self._objects(vlm, self.photos[number]) for number in numbers]
        return [self._read(vlm, task, number) for number in numbers]

    def _objects(self, vlm: VLM, photo: Path) -> dict[str, str]:
        texts = sorted({question.text for question in self.questions[photo]})
        answers = vlm.ask_many(photo, [text + ONE_WORD for text in texts], max_side=TILE, max_new_tokens=8)
        return {text: answer.text for text, answer in zip(texts, answers, strict=True)}

    def _sample(self, task: str, number: int) -> small_text.Sample:
        kinds = list(small_text.KINDS)
        sample = small_text.render(kinds[number % len(kinds)], self.photos, f"{self.half} {number}")
        return sample if task == "text" else _first_line(sample)

    def _read(self, vlm: VLM, task: str, number: int) -> dict[str, Any]:
        sample = self._sample(task, number)
        options: dict[str, Any] = {"methods": "tiledrop"} if task == "text" else {"max_side": TILE}
        call = Call(vlm.adapter, max_new_tokens=4 * len(sample.words), **options)
        prompt = call.prompt(sample.image, small_text.QUESTION)
        led = replace(prompt, ids=prompt.ids + call.adapter.tokenize(small_text.LEAD))
        (output,) = call.run([call.request(led, 0)])
        return {"answer": output.text, "recall": sample.recall(output.text)}

    def counts(self, task: str, results: Sequence[Any]) -> list[Counts]:
        """For the results of the first photos, in order."""
        pairs = list(zip(self.photos, results, strict=False))
        if task == "chair":
            scorer = Chair(Settings(self.coco, self.synonyms))
            records = [{"image": photo.name, "answer": caption} for photo, caption in pairs]
            return list(map(_chair, scorer.tally(scorer.label(read_answers(records, Fields(), False, [])))))
        if task == "pope":
            return [_accuracy(self.questions[photo], answers) for photo, answers in pairs]
        return [{"words read": (result["recall"], 1)} for result in results]


def _first_line(sample: small_text.Sample) -> small_text.Sample:
    image: Image.Image = sample.image
    left, top, right, bottom = sample.boxes[0]
    x = min(max(0, round((left + right) / 2 * image.width) - TILE // 2), image.width - TILE)
    y = min(max(0, round((top + bottom) / 2 * image.height) - TILE // 2), image.height - TILE)
    words = sample.words if len(sample.boxes) == 1 else sample.words[:1]
    return replace(sample, image=image.crop((x, y, x + TILE, y + TILE)), words=words)


def _accuracy(asked: Sequence[Question], answers: dict[str, str]) -> Counts:
    right = sum(person(answers[question.text], question.text) == question.present for question in asked)
    return {"accuracy": (right, len(asked))}


def _chair(tally: Tally) -> Counts:
    return {
        "CHAIRs": (tally["hallucinating"], 1),
        "CHAIRi": (tally["hallucinated"], tally["mentions"]),
        "recall": (tally["recalled"], tally["objects"]),
    }


def configured(loaded: VLM, setting: str) -> VLM:
    options = dict(NAMED[setting]) if setting in NAMED else json.loads(setting)
    keep = options.pop("patch_keep", None)
    if side := options.pop("resolution", None):
        smaller = LowerResolution(loaded.model, loaded.processor)
        smaller.side = side
        loaded, keep = VLM(smaller), 1.0
    vlm: VLM = mm.wrap(loaded.adapter, **options)
    return vlm if keep is None else VLM(vlm.adapter.approximated(replace(vlm.approximation, patch_keep=keep)))


def saved(path: Path) -> dict[int, Any]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {line["number"]: line["result"] for line in map(json.loads, lines)}


def complete(bench: Bench, vlm: Callable[[], VLM], task: str, count: int, path: Path) -> dict[int, Any]:
    done = saved(path)
    missing = iter([number for number in range(count) if number not in done])
    while numbers := list(islice(missing, _AT_ONCE)):
        results = bench.ask(vlm(), task, numbers)
        with path.open("a") as file:
            for number, result in zip(numbers, results, strict=True):
                print(json.dumps({"number": number, "result": result}), file=file)
    return saved(path)


def compared(own: Sequence[Counts], control: Sequence[Counts]) -> Iterator[str]:
    """Each figure in percent, and its difference from the control's, with intervals from resampling the photos."""
    draws = np.random.default_rng(0).integers(len(own), size=(RESAMPLES, len(own)))
    draws = np.vstack([np.arange(len(own)), draws])  # the first row is the sample itself

    def percent(counts: Sequence[Counts], name: str) -> Any:
        parts, wholes = np.array([each[name] for each in counts], float)[draws].sum(1).T
        return 100 * parts / wholes

    def shown(values: Any, sign: str = "") -> str:
        return f"{values[0]:{sign}.1f} ({{low:{sign}.1f}} to {{high:{sign}.1f}})".format(**interval(values[1:]))

    for name in own[0]:
        ours, theirs = percent(own, name), percent(control, name)
        yield f"{name} {shown(ours)}, change {shown(ours - theirs, '+')}, kept {shown(100 * ours / theirs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="+", help="the first is the control")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--half", choices=["reporting", "tuning", "all"], default="reporting")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--photos", type=int, default=105)
    parser.add_argument("--synonyms", type=Path, help="CHAIR's table, where it cannot be downloaded")
    given = parser.parse_args()

    bench, loaded = Bench(given.coco, given.half, given.synonyms), mm.load(given.model, dtype="float32")
    folder = given.folder / Path(given.model).name / given.half
    folder.mkdir(parents=True, exist_ok=True)
    for task in given.tasks:
        control = None
        for setting in given.settings:
            name = "".join(letter for letter in setting if letter.isalnum())
            results = complete(
                bench, partial(configured, loaded, setting), task, given.photos, folder / f"{task}-{name}.jsonl"
            )
            counts = bench.counts(task, [results[number] for number in range(given.photos)])
            control = control or counts
            for line in compared(counts, control):
                print(f"{task}, {setting}: {line}", flush=True)


if __name__ == "__main__":
    main()

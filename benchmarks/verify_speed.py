"""What `Verify` adds to a whole request, from the photo's file to the last word: one tile, float32, 160 tokens.

    python -m benchmarks.verify_speed COCO_FOLDER [--model NAME] [--count N] [--stock | --batch N]

The model writes the same tokens for every contender. The photos are from the reporting half.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import mmdecode as mm
from benchmarks.captions import SIDE, prepare
from benchmarks.pope_questions import halves
from benchmarks.timing import interleave, machine, ratio
from mmdecode.defaults import DEFAULT_MODEL, DETAILED_PROMPT

TOKENS = 160


def stock(vlm: mm.VLM, photos: list[Path]) -> int:
    inputs = prepare(vlm.processor, photos, DETAILED_PROMPT)
    return int(vlm.model.generate(**inputs, max_new_tokens=TOKENS).shape[1] - inputs["input_ids"].shape[1])


def ours(vlm: mm.VLM, methods: str | None, photos: list[Path]) -> int:
    options = {"methods": methods, "max_side": SIDE, "max_new_tokens": TOKENS}
    if len(photos) == 1:
        return vlm.ask(photos[0], DETAILED_PROMPT, **options).stats.new_tokens
    answers = vlm.ask_many(photos, DETAILED_PROMPT, batch_size=len(photos), **options)
    return sum(answer.stats.new_tokens for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=10)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--stock", action="store_true", help="also time the model's own generate")
    either.add_argument("--batch", type=int, default=1, help="photos in each of the --count turns")
    given = parser.parse_args()

    vlm = mm.load(given.model, device="cpu")
    contenders = {spec or "no method": partial(ours, vlm, spec) for spec in (None, "verify", "verify:refill=0")}
    if given.stock:
        contenders["stock"] = partial(stock, vlm)
    first, *photos = halves(given.coco)["reporting"][: given.count * given.batch + 1]
    turns = [photos[start : start + given.batch] for start in range(0, len(photos), given.batch)]
    runs = interleave(contenders, turns, warm_up=[[first]])
    assert len({tuple(tokens for _, tokens in own) for own in runs.values()}) == 1, "the work differs"

    seconds = {name: [own for own, _ in run] for name, run in runs.items()}
    print(f"{machine()}\n\n| | Seconds | Against no method |\n|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {fmean(own):.2f} | {ratio(own, seconds['no method'])} |")


if __name__ == "__main__":
    main()

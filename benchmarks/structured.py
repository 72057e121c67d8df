"""Answers to a schema: how fast they are decoded, and how many are valid. One tile, greedy, no drafter.

    python -m benchmarks.structured speed PHOTOS [--count 12] [--fast]
    python -m benchmarks.structured valid PHOTOS [--count 100] [--fast]

Speed is that of decoding alone, against free text of as many tokens. Validity is judged by `jsonschema`, and its
control is the same question with no schema.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import jsonschema

import mmdecode as mm
from benchmarks.captions import SIDE
from benchmarks.timing import machine, ratio
from mmdecode.defaults import DEFAULT_MODEL


def fields(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT, SETTING, COUNT = {"type": "string"}, {"enum": ["indoor", "outdoor"]}, {"type": "integer"}
SCHEMAS = {
    "short values": fields(main_object=TEXT, colour=TEXT, setting=SETTING, people=COUNT),
    "with a sentence": fields(description={**TEXT, "maxLength": 100}, colour=TEXT, setting=SETTING, people=COUNT),
}


def question(schema: dict[str, Any]) -> str:
    return f"Describe the image as JSON with the fields {', '.join(schema['properties'])}."


def decoding_seconds(answer: mm.Answer) -> float:
    return answer.stats.seconds - answer.stats.first_token_seconds


def speed(vlm: mm.VLM, photos: list[Path], count: int) -> None:
    for name, schema in SCHEMAS.items():
        pairs = []
        for photo in photos[: count + 1]:
            structured = vlm.ask(photo, question(schema), schema=schema, max_side=SIDE)
            length = dict.fromkeys(("min_new_tokens", "max_new_tokens"), len(structured.tokens))
            pairs.append((vlm.ask(photo, question(schema), max_side=SIDE, **length), structured))
        free, constrained = zip(*pairs[1:], strict=True)  # the first is the warm-up
        gain = ratio([*map(decoding_seconds, free)], [*map(decoding_seconds, constrained)])
        tokens, passes = (fmean(answer.stats[key] for answer in constrained) for key in ("new_tokens", "passes"))
        print(f"{name}: {tokens:.0f} tokens in {passes:.0f} passes, {gain}", flush=True)


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def valid(vlm: mm.VLM, photos: list[Path], count: int) -> None:
    schema = SCHEMAS["with a sentence"]
    sets = {"schema": {"schema": schema}, "schema and vcd": {"schema": schema, "methods": "vcd"}, "no schema": {}}
    for name, options in sets.items():
        answers = vlm.ask_many(photos[:count], question(schema), max_side=SIDE, seed=0, draft="auto", **options)
        finished = [answer for answer in answers if not answer.truncated]
        good = sum(is_valid(answer.text, schema) for answer in finished)
        print(f"{name}: {len(finished)} of {len(answers)} finished, and {good} of those are valid", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "valid"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int)
    parser.add_argument("--fast", action="store_true")
    given = parser.parse_args()

    print(machine())
    measure, count = (speed, 12) if given.what == "speed" else (valid, 100)
    measure(
        mm.load(given.model, device="cpu", fast=given.fast), sorted(given.photos.glob("*.jpg")), given.count or count
    )


if __name__ == "__main__":
    main()

"""How many of the questions of `benchmarks.synthetic_clips` each way of showing a clip gets right.

    python -m benchmarks.video_quality FOLDER [SET...] [--fast]

A set is a spec, or `all` for every frame at one a second. Answers are saved clip by clip, and the same command
resumes. Without a set, it prints the table for all that are saved. Intervals are from resampling whole clips.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

import mmdecode as mm
from mmdecode.api.call import Call
from mmdecode.api.messages import conversation
from mmdecode.api.splicing import PromptSplicer
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.defaults import DEFAULT_VIDEO_MODEL

BASELINE = "all"
CONTROLS = {
    "framedrop": "framedrop:even=true",
    "framedrop:hold=true": "framedrop:even=true",
    "framedrop:keep=0.25": "framedrop:keep=0.25,even=true",
}
KINDS = ("present", "brief", "absent", "order")
RESAMPLES = 10_000

Line = dict[str, Any]


def read(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def answer_clip(vlm: mm.VLM, video: mm.Video, records: Sequence[Line], specs: Sequence[str]) -> dict[str, list[Line]]:
    """All sets share the encoded frames, since none of them changes how a frame is encoded."""
    memory, answered = EncoderCache(), {}
    plain = Call(vlm.adapter, memory=memory)
    splicer = PromptSplicer(plain.adapter, memory)
    prompts = []
    for record in records:
        messages, _ = conversation(video, record["question"], None, plain.reader)
        prompts.append(splicer.prompt(messages, "clip", partial(plain.prompt, video, record["question"])))
    for spec in specs:
        call = Call(vlm.adapter, memory=memory, methods=None if spec == BASELINE else spec)
        answered[spec] = []
        for record, prompt in zip(records, prompts, strict=True):
            inputs = call.varied({"choices": record["answers"]})
            (output,) = call.run([inputs.request(prompt, 0)])
            answer = inputs.answer(output)
            cost = {"frames": answer.stats.counts["frames"], "tokens": answer.stats.visual_tokens_kept}
            answered[spec].append({**record, "answer": answer.text, "probabilities": answer.probabilities, **cost})
    return answered


def run(folder: Path, specs: Sequence[str], model: str, fast: bool) -> None:
    vlm, path = mm.load(model, dtype="float32", fast=fast), folder / "answers.jsonl"
    names = {spec: f"{spec} --fast" if fast else spec for spec in specs}
    done = {(line["set"], line["video"]) for line in read(path)}
    for clip, records in groupby(read(folder / "questions.jsonl"), key=lambda record: record["video"]):
        if left := [spec for spec in specs if (names[spec], clip) not in done]:
            answered = answer_clip(vlm, mm.read_video(folder / clip, fps=1), list(records), left)
            with path.open("a") as file:
                file.writelines(
                    json.dumps({"set": names[spec], **line}) + "\n" for spec in left for line in answered[spec]
                )


def report(lines: Sequence[Line]) -> None:
    sets: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        sets[line["set"]][line["video"]].append(line)
    clips = sorted(set.intersection(*map(set, sets.values())))
    draws = np.random.default_rng(0).integers(len(clips), size=(RESAMPLES, len(clips)))

    def mean(name: str, value: Any, kinds: Sequence[str] = KINDS) -> np.ndarray:
        """For each clip."""
        return np.array([np.mean([value(own) for own in sets[name][clip] if own["kind"] in kinds]) for clip in clips])

    def right(name: str, kinds: Sequence[str] = KINDS) -> np.ndarray:
        return 100 * mean(name, lambda line: line["answer"] == line["label"], kinds)

    def spread(overall: float, resampled: np.ndarray, form: str = ".1f") -> str:
        low, high = np.percentile(resampled, (2.5, 97.5))
        return f"{overall:{form}} ({low:{form}} to {high:{form}})"

    def ranked(name: str, kind: str) -> np.ndarray:
        """For each clip, how often a thing of this kind is thought likelier to appear than an absent one."""
        yes = [
            {
                key: [own["probabilities"]["Yes"] for own in sets[name][clip] if own["kind"] == key]
                for key in (kind, "absent")
            }
            for clip in clips
        ]
        return 100 * np.array([np.greater.outer(own[kind], own["absent"]).mean() for own in yes])

    base = right(BASELINE)
    print(f"{sum(len(sets[BASELINE][clip]) for clip in clips)} questions about {len(clips)} clips\n")
    print(
        "| Set | Frames | Tokens | Accuracy | Kept, % | "
        + " | ".join(map(str.title, KINDS))
        + " | AUROC, present | AUROC, brief |"
    )
    for name in sets:
        own = right(name)
        cells = [f"{mean(name, lambda line, key=key: line[key]).mean():.1f}" for key in ("frames", "tokens")]
        cells.append(spread(own.mean(), own[draws].mean(1)))
        cells.append(spread(100 * own.mean() / base.mean(), 100 * own[draws].mean(1) / base[draws].mean(1)))
        cells += [f"{right(name, [kind]).mean():.1f}" for kind in KINDS]
        cells += [f"{ranked(name, kind).mean():.1f}" for kind in ("present", "brief")]
        print(f"| `{name}` | {' | '.join(cells)} |")
    measures = {"accuracy": right, "AUROC on the brief scene": partial(ranked, kind="brief")}
    for name, control in CONTROLS.items():
        for title, measure in measures.items() if name in sets and control in sets else ():
            gain = measure(name) - measure(control)
            print(f"{name} over its control, in {title}: {spread(gain.mean(), gain[draws].mean(1), '+.1f')} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--model", default=DEFAULT_VIDEO_MODEL)
    parser.add_argument("--fast", action="store_true")
    arguments = parser.parse_args()
    if arguments.sets:
        run(arguments.folder, arguments.sets, arguments.model, arguments.fast)
    report(read(arguments.folder / "answers.jsonl"))


if __name__ == "__main__":
    main()

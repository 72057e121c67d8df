"""Drafters against our plain decoding, on one tile and 128 tokens.

speed    decoding with each --with against no method, in turns, on images that are encoded beforehand
levels   for each --with, how often a chain's guess at each level is accepted once the levels above it were
passes   tokens per pass of each --with, whose drafters keep learning from photo to photo
learn    the same for a run's last quarter, with and without --learn, and the share of the time that learning took

Except for `speed`, give the drafters a size, such as `msd:path=drafter,nodes=5,top_k=1` for `levels`.
"""

import argparse
import gc
from collections.abc import Sequence
from itertools import count
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np

import mmdecode as mm
from benchmarks.captions import PROMPT, SIDE, TOKENS
from benchmarks.decode import maker
from benchmarks.timing import machine, now, ratio
from mmdecode.api.call import Call
from mmdecode.api.specs import resolve
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.defaults import DEFAULT_MODEL
from mmdecode.training.online import OnlineLearner

LEVELS = 4
TURN = 8  # tokens per row


def tokens_by_pass(call: Call, photos: Sequence[Path], prompt: str) -> list[list[int]]:
    """For each photo, how many tokens each pass gave. The prefill is left out."""
    counts: list[list[int]] = [[] for _ in photos]
    requests = (call.ask(photo, prompt, seed=number, tag=number) for number, photo in enumerate(photos))
    for outputs in call.engine.steps(requests):
        for output in outputs:
            counts[output.tag].append(len(output.new_tokens))
    return [own[1:] for own in counts]


def per_pass(counts: Sequence[Sequence[int]]) -> str:
    """With a 95% interval from resampling the photos."""
    totals = np.array([(sum(own), len(own)) for own in counts])
    drawn = totals[np.random.default_rng(0).integers(len(totals), size=(2000, len(totals)))].sum(1)
    low, high = np.percentile(drawn[:, 0] / drawn[:, 1], [2.5, 97.5])
    return f"{totals[:, 0].sum() / totals[:, 1].sum():.2f} ({low:.2f} to {high:.2f})"


def per_level(counts: Sequence[Sequence[int]]) -> str:
    accepted = np.concatenate([own[:-1] for own in counts]) - 1  # the end of an answer cuts its last pass short
    reached = [int((accepted >= level).sum()) for level in range(LEVELS + 1)]
    return " | ".join(f"{reached[level + 1] / max(1, reached[level]):.2f}" for level in range(LEVELS))


def accuracy(
    vlm: mm.VLM, spec: str, photos: Sequence[Path], given: argparse.Namespace, options: dict[str, Any]
) -> None:
    call = Call(vlm.adapter, methods=maker(spec, given.table)(), batch_size=given.batch[0], **options)
    counts = tokens_by_pass(call, photos, given.prompt)
    print(f"| {spec} | {per_level(counts) if given.part == 'levels' else per_pass(counts)} |", flush=True)


class Decoding:
    """One batch on an engine of its own, timed from when every row has its first token."""

    def __init__(self, call: Call, photos: Sequence[Path], prompt: str, seed: int) -> None:
        requests = [call.ask(photo, prompt, seed=seed + number, tag=number) for number, photo in enumerate(photos)]
        self._steps = call.engine.steps(requests)
        self.answers: list[list[int]] = [[] for _ in photos]
        self.seconds, self.tokens, self.passes = 0.0, 0, 0
        self.is_over = False
        while not all(self.answers):
            self._step()
        self.tokens = self.passes = 0

    def advance_to(self, tokens: int) -> None:
        began = now()
        while self.tokens < tokens and not self.is_over:
            self._step()
        self.seconds += now() - began

    def _step(self) -> None:
        outputs = next(self._steps, None)
        self.is_over = outputs is None
        for output in outputs or ():
            self.answers[output.tag] += output.new_tokens
            self.tokens += len(output.new_tokens)
            self.passes += bool(output.new_tokens)


def in_turns(batches: Sequence[Decoding], rows: int) -> None:
    """A shared machine's speed drifts within seconds, by more than a resting drafter costs. So turns are short.

    A request's own clock then counts the others' turns too, so `draftmodel` without `nodes` starts too early here.
    """
    for turn in count(1):
        first = turn % len(batches)
        for batch in (*batches[first:], *batches[:first]):
            batch.advance_to(turn * TURN * rows)
        if all(batch.is_over for batch in batches):
            return


def speed(vlm: mm.VLM, photos: Sequence[Path], batch: int, given: argparse.Namespace, options: dict[str, Any]) -> None:
    """The first batch warms up, and is where the drafters first learn what this batch size costs."""
    makers = {"no method": list, "control: the same": list, **{spec: maker(spec, given.table) for spec in given.sets}}
    runs: dict[str, list[Decoding]] = {name: [] for name in makers}
    for start in range(0, len(photos) - batch + 1, batch)[: 1 + given.rounds]:
        for name, make in makers.items():
            call = Call(vlm.adapter, methods=make(), batch_size=batch, **options)
            runs[name].append(Decoding(call, photos[start : start + batch], given.prompt, seed=start))
        gc.collect()  # or the garbage of setting up is collected in some contender's time
        in_turns([own[-1] for own in runs.values()], batch)

    plain = runs["no method"][1:]
    expected = [answer for run in plain for answer in run.answers]
    for name, (_, *own) in runs.items():
        tokens = sum(run.tokens for run in own)
        answers = [answer for run in own for answer in run.answers]
        cells = [
            f"{1e3 * sum(run.seconds for run in own) / tokens:.1f} ms",
            ratio([run.seconds for run in plain], [run.seconds for run in own]),
            f"{tokens / sum(run.passes for run in own):.2f} per pass",
            f"{sum(map(eq, answers, expected))} of {len(expected)} the same",
        ]
        print(f"| {batch} | {name} | {' | '.join(map(str, cells))} |", flush=True)


def learn(vlm: mm.VLM, spec: str, photos: Sequence[Path], given: argparse.Namespace, options: dict[str, Any]) -> None:
    """The last quarter is then decoded again with the weights as they were. `mmdecode run` takes the same steps."""
    began, learner = now(), OnlineLearner(resolve(spec), vlm.adapter)
    call, quarter = Call(vlm.adapter, methods=learner.methods, **options), len(photos) // 4
    for _ in call.run(call.ask(photo, given.prompt, seed=0) for photo in photos[:-quarter]):
        learner.learn()
    share = learner.seconds / (now() - began)
    before, after = (
        per_pass(tokens_by_pass(Call(vlm.adapter, methods=own, **options), photos[-quarter:], given.prompt))
        for own in (spec, learner.methods)
    )
    print(f"| {spec} | {before} | {after} | {share:.1%} | {learner.adopted} of {learner.adopted + learner.rejected} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "levels", "passes", "learn"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--with", dest="sets", action="append", required=True, metavar="SPEC[+SPEC]")
    parser.add_argument("--table", type=Path, default=Path("table.json"), help="for `warm`, as in benchmarks.decode")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--batch", type=int, action="append", help="by default 1; repeatable for speed")
    parser.add_argument("--rounds", type=int, default=10, help="for speed: the most batches to time")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--temperature", type=float, action="append", help="repeatable; by default 0")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    given = parser.parse_args()
    given.batch = given.batch or [1]
    photos = sorted(given.photos.glob("*.jpg"))[1 : given.count + 1]
    if given.part == "speed" and len(photos) < 2 * max(given.batch):
        parser.error("speed needs photos for two batches, since the first warms up. Raise --count.")
    vlm, memory = mm.load(given.model, device="cpu"), EncoderCache()
    print(machine())

    for temperature in given.temperature or [0.0]:
        print(f"\nTemperature {temperature}")
        options = {"max_side": SIDE, "max_new_tokens": TOKENS, "temperature": temperature, "memory": memory}
        if given.part == "speed":
            for batch in given.batch:
                speed(vlm, photos, batch, given, options)
        else:
            for spec in given.sets:
                (learn if given.part == "learn" else accuracy)(vlm, spec, photos, given, options)


if __name__ == "__main__":
    main()

"""All that needs a GPU, in under ten minutes and with no network: the tests, then decoding against stock `generate`.

The models have real shapes and random weights. Those say nothing of drafters, whose gain depends on the text, so there
are none here. `--small` goes through the same code on a CPU, with tiny models and a stand-in for CUDA graphs.
"""

import argparse
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers as tf

import mmdecode as mm
from benchmarks.gpu_models import SUBJECTS, Subject
from benchmarks.gpu_tests import run_tests
from benchmarks.timing import Ratio, interleave, machine, ratio
from mmdecode.checking.measure import Stopwatch
from mmdecode.runner import graphs

EAGER, COMPILED = "stock, eager", "stock, compiled static cache"
OURS = {
    "ours": {},
    "ours, vcd": {"methods": "vcd"},
    "graphs": {"runtime": "graphs"},
    "graphs, vcd": {"runtime": "graphs", "methods": "vcd"},
}
_SPEED_TARGETS, _VCD_TARGETS = (1.5, 3), (1.15, 1.05)  # must, and aim
_TEST_SHARE, _COMPILE_SHARE = 0.3, 0.6  # of the whole time, and of a model's
_FEWEST_ROUNDS = 2

Batch = dict[str, torch.Tensor]
Contender = Callable[[Batch], float]  # generates, and gives the seconds per token after the first


class OutOfTime(BaseException):
    """Not an `Exception`, which the compiler would catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def ring(*given: object) -> None:
        raise OutOfTime(f"not ready after {seconds:.0f} s")

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds, 5)  # again and again, in case it is swallowed
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@dataclass
class Race:
    """One model at one batch size."""

    rows: int
    failures: dict[str, str] = field(default_factory=dict)
    whole: dict[str, list[float]] = field(default_factory=dict)  # seconds per request, in each round
    decoding: dict[str, list[float]] = field(default_factory=dict)  # seconds per token

    @property
    def ok(self) -> bool:
        return not self.failures.keys() - {COMPILED}

    def speed_up(self, name: str, peer: str) -> Ratio | None:
        return ratio(self.decoding[peer], self.decoding[name]) if {name, peer} <= self.decoding.keys() else None


def seconds_per_token(generate: Callable[..., Any], tokens: int, batch: Batch) -> float:
    output = generate(**batch, max_new_tokens=tokens, do_sample=False, streamer=(watch := Stopwatch()))
    assert output.shape[1] == batch["input_ids"].shape[1] + tokens
    return watch.seconds[1]


def ours(model: Any, **options: Any) -> torch.Tensor:
    output = mm.generate(model, seed=0, return_dict_in_generate=True, **options)
    if options.get("runtime") == "graphs" and graphs.of(model.get_output_embeddings()).has_failed:
        raise RuntimeError("a CUDA graph failed, for the reason that is logged above")
    return output.sequences


def contenders(model: Any, tokens: int, compiles: bool) -> dict[str, Contender]:
    ways = {EAGER: model.generate}
    ways |= {name: partial(ours, model, **options) for name, options in OURS.items()}
    if compiles:  # last, so that the others are warm before it takes its time
        config = tf.CompileConfig()
        if model.device.type == "cpu":  # traced, but no code is generated
            config = tf.CompileConfig(backend="eager", mode=None)
            config._compile_all_devices = True
        ways[COMPILED] = partial(model.generate, cache_implementation="static", compile_config=config)
    return {name: partial(seconds_per_token, generate, tokens) for name, generate in ways.items()}


def warm_up(name: str, run: Contender, batch: Callable[[], Batch], compile_seconds: float) -> str | None:
    """Why this contender cannot be timed, if it cannot."""
    try:
        with time_limit(compile_seconds) if name == COMPILED else nullcontext():
            for _ in range(2 if name == COMPILED else 1):  # its second call may compile or record again
                run(batch())
    except (Exception, OutOfTime) as error:
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
    return None


def race(subject: Subject, rows: int, given: argparse.Namespace, compile_seconds: float, deadline: float) -> Race:
    result = Race(rows)
    ready = contenders(subject.model, given.tokens, compiles=compile_seconds > 0)
    for name, run in list(ready.items()):
        print(f"Warming up at batch {rows}: {name}", file=sys.stderr, flush=True)
        if failure := warm_up(name, run, partial(subject.batch, rows), compile_seconds):
            result.failures[name] = failure
            del ready[name]

    def batches() -> Iterator[Batch]:
        for number in range(given.rounds):
            if number < _FEWEST_ROUNDS or time.monotonic() < deadline:
                yield subject.batch(rows)

    for name, runs in (interleave(ready, batches()) if ready else {}).items():
        result.whole[name], result.decoding[name] = map(list, zip(*runs, strict=True))
    return result


def print_table(result: Race) -> None:
    rounds = max(map(len, result.whole.values()), default=0)
    print(f"\nBatch {result.rows}, {rounds} rounds. Brackets give the least and greatest ratio.\n")
    print("| | Tokens/s | Decoding against eager | Against compiled | Whole request against eager |")
    print("|---|---|---|---|---|")
    for name, seconds in result.decoding.items():
        whole = ratio(result.whole[EAGER], result.whole[name]) if EAGER in result.whole else None
        ratios = [result.speed_up(name, EAGER), result.speed_up(name, COMPILED), whole]
        cells = [name, f"{result.rows * len(seconds) / sum(seconds):.0f}", *(str(own or "") for own in ratios)]
        print(f"| {' | '.join(cells)} |")
    for name, failure in result.failures.items():
        print(f"| {name} | failed: {failure.replace('|', '/')} | | | |")


def verdict(measured: Ratio | None, must: float, aim: float) -> str:
    if measured is None:
        return "not measured"
    sign = 1 if aim > must else -1
    met = sum(sign * measured.overall >= sign * target for target in (must, aim))
    return f"{measured}; must {must}x, aim {aim}x: {('MISSED', 'must met', 'aim met')[met]}"


def print_targets(result: Race) -> None:
    print()
    for name in ("ours", "graphs"):
        print(f"- {name}, decoding against stock eager: {verdict(result.speed_up(name, EAGER), *_SPEED_TARGETS)}")
        cost = result.speed_up(name, f"{name}, vcd")
        print(f"- {name}, VCD's time per token against plain: {verdict(cost, *_VCD_TARGETS)}", flush=True)


def measure(name: str, given: argparse.Namespace, seconds: float) -> bool:
    """Whether all but the compiled peer could be timed. That peer runs at the first batch size only."""
    deadline = time.monotonic() + seconds
    print(f"\n## The shape of {name}, {given.tokens} new tokens", flush=True)
    torch.manual_seed(0)
    subject, ok = SUBJECTS[name](given.small), True
    for number, rows in enumerate(given.batches):
        if number and time.monotonic() > deadline:
            print(f"\nBatch {rows} is left out, for lack of time.")
            continue
        result = race(subject, rows, given, 0 if number else max(1, _COMPILE_SHARE * seconds), deadline)
        print_table(result)
        print_targets(result)
        ok &= result.ok
        free_memory()
    return ok


def free_memory() -> None:
    torch.compiler.reset()
    graphs.release()
    gc.collect()
    torch.cuda.empty_cache()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, help="new tokens per request; 48 by default")
    parser.add_argument("--rounds", type=int, help="4 by default; fewer if time runs short")
    parser.add_argument("--batches", type=int, nargs="+", help="1 and 8 by default")
    parser.add_argument("--seconds", type=float, default=510, help="the time to plan for")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    parser.set_defaults(tokens=4 if small else 48, rounds=2 if small else 4, batches=[1, 2] if small else [1, 8])
    given = parser.parse_args()
    if given.tokens < 2 or min(given.rounds, *given.batches) < 1:
        parser.error("--tokens must be 2 or more, and --rounds and --batches 1 or more.")
    if not given.small and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. --small runs on a CPU.")
    return given


def main() -> int:
    given = arguments()
    deadline = time.monotonic() + given.seconds
    device = "A rehearsal on the CPU, whose figures mean nothing" if given.small else torch.cuda.get_device_name()
    print(f"{device}; {machine()}", flush=True)
    failed = []
    if not given.no_tests:
        print("\n## Tests\n", flush=True)
        processes = 1 if given.small else max(1, min(4, (os.cpu_count() or 1) // 2))
        if not run_tests(processes, _TEST_SHARE * given.seconds):
            failed.append("the tests")
    with _graphs_on_a_cpu() if given.small else nullcontext():
        for number, name in enumerate(SUBJECTS):
            try:
                ok = measure(name, given, (deadline - time.monotonic()) / (len(SUBJECTS) - number))
            except Exception:  # the other model may still run, as it does on a card that is too small for this one
                logging.exception("%s could not be measured.", name)
                ok = False
            failed += [] if ok else [name]
            free_memory()
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing of ours failed.")
    return 1 if failed else 0


def _graphs_on_a_cpu() -> Any:
    from tests.support.replay import standing_in

    return standing_in()


if __name__ == "__main__":
    sys.exit(main())

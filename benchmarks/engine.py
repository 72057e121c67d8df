"""The engine against another checkout of mmdecode, such as the last release, in one run.

    git worktree add ../release 7392638
    python -m benchmarks.engine speed chat --photos PHOTOS --peer ../release

speed    decoding: plain, ngram, vcd and batches of 8. Each side is a process of its own, and they take turns
chat     the first token of a conversation's second turn, against the peer asked afresh
cache    cache memory for 15 short prompts beside a long one, against what their tokens need
memory   peak memory for one long question in `ask_many`, against stock `generate`
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.timing import machine, ratio

_HERE = Path(__file__).parents[1]
_REST = 0.03  # seconds, for the paused side's threads to stop spinning
_DECODING = {  # methods, batch size, tokens
    "plain": (None, 1, 128),
    "ngram": ("ngram", 1, 128),
    "vcd": ("vcd", 1, 128),
    "batch 8": (None, 8, 128),
    "batch 8, long": (None, 8, 256),  # too long for its cache to be set aside at once
}


class Side:
    """A process that has one checkout's mmdecode, and does the jobs of `engine_jobs.py`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def do(self, job: str, *arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([job, *arguments], default=str), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def side(checkout: Path, *model: str) -> Iterator[Side]:
    command = [sys.executable, str(_HERE / "benchmarks/engine_jobs.py"), *model]
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Side(process)


def _decode_in_turns(peer: Side, ours: Side, round: int, *arguments: Any) -> dict[Side, Any]:
    """A side answers `None` when it has paused. Who goes first changes with the round."""
    order = (peer, ours) if round % 2 else (ours, peer)
    results = {own: own.do("decode", *arguments) for own in order}
    while paused := [own for own in order if results[own] is None]:
        for own in paused:
            time.sleep(_REST)
            results[own] = own.do("go on")
    return results


def speed(peer: Side, ours: Side, photos: Sequence[Path], count: int, cases: Sequence[str]) -> None:
    print("| Decoding | Peer, tokens/s | Ours, tokens/s | Speed-up | Same tokens |\n|---|---|---|---|---|")
    for name in cases:
        methods, batch, length = _DECODING[name]
        rounds = count if batch == 1 else max(2, count // 2)
        groups = [photos[at * batch :][:batch] for at in range(1 + rounds)]
        _, *results = (
            _decode_in_turns(peer, ours, number, methods, group, length) for number, group in enumerate(groups)
        )
        runs = {who: [result[own] for result in results] for who, own in (("peer", peer), ("ours", ours))}
        seconds = {who: [result["seconds"] for result in own] for who, own in runs.items()}
        tokens = {who: [row for result in own for row in result["tokens"]] for who, own in runs.items()}
        rates = (f"{sum(len(row) - 1 for row in tokens[who]) / sum(seconds[who]):.0f}" for who in runs)
        same = sum(a == b for a, b in zip(tokens["peer"], tokens["ours"], strict=True))
        cells = [name, *rates, str(ratio(seconds["peer"], seconds["ours"])), f"{same} of {len(tokens['ours'])}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def chat(peer: Side, ours: Side, photos: Sequence[Path], count: int) -> None:
    print("| Second turn | Afresh, s | In a chat, s | Speed-up | Same tokens |\n|---|---|---|---|---|")
    for name, options, rounds in (
        ("One tile", {"max_side": 512}, count),
        ("One tile, vcd", {"max_side": 512, "methods": "vcd"}, count // 2),
        ("All tiles", {}, max(2, count // 5)),
    ):
        pairs = []
        for photo in photos[: 1 + rounds]:
            turn = ours.do("second_turn", photo, options)
            pairs.append((peer.do("afresh", photo, turn["first"], options), turn))
        afresh, cached = ([own["seconds"] for own in column] for column in zip(*pairs[1:], strict=True))
        same = sum(a["tokens"] == b["tokens"] for a, b in pairs[1:])
        print(
            f"| {name} | {fmean(afresh):.2f} | {fmean(cached):.3f} | {ratio(afresh, cached)} | {same} of {rounds} |",
            flush=True,
        )


def cache(peer: Side, ours: Side) -> None:
    print("| max_new_tokens | Used | Tokens held at the end | Peer's peak | Our peak |\n|---|---|---|---|---|")
    for limit, used in ((16, 16), (48, 48), (256, 16)):
        theirs, mine = (own.do("cache", limit, used) for own in (peer, ours))
        shares = (f"{own['slots'] / own['needed']:.2f}x" for own in (theirs, mine))
        print(f"| {limit} | {used} | {mine['needed']:,} | {' | '.join(shares)} |", flush=True)


def memory(peer: Path, rounds: int) -> None:
    """Each figure needs a fresh process."""
    contenders = {"stock": (_HERE, "stock"), "peer": (peer, "ask_many"), "ours": (_HERE, "ask_many")}
    print("| Decoder | Stock, MiB | Peer, MiB | Ours, MiB | Ours against stock |\n|---|---|---|---|---|")
    for layers, width in ((4, 64), (8, 512)):
        peaks: dict[str, list[int]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, (checkout, route) in contenders.items():
                with side(checkout) as own:
                    peaks[name].append(own.do("peak", route, layers, width))
        cells = [f"{median(own):.0f}" for own in peaks.values()]
        print(
            f"| {layers} layers of width {width} | {' | '.join(cells)} | {ratio(peaks['ours'], peaks['stock'])} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["speed", "chat", "cache", "memory"])
    parser.add_argument("--photos", type=Path, default=Path())
    parser.add_argument("--peer", type=Path, required=True, help="a checkout")
    parser.add_argument("--count", type=int, default=10, help="photos")
    parser.add_argument("--case", dest="cases", action="append", choices=_DECODING, help="of speed; by default all")
    parser.add_argument("--model", help="by default, mmdecode's")
    given = parser.parse_args()
    photos = sorted(given.photos.resolve().glob("*.jpg"))
    print(machine(), end="\n\n")
    with ExitStack() as stack:
        peer, ours = (stack.enter_context(side(own, *filter(None, [given.model]))) for own in (given.peer, _HERE))
        parts = {
            "speed": partial(speed, peer, ours, photos, given.count, given.cases or [*_DECODING]),
            "chat": partial(chat, peer, ours, photos, given.count),
            "cache": partial(cache, peer, ours),
            "memory": partial(memory, given.peer, max(1, given.count // 5)),
        }
        for part in given.parts:
            parts[part]()
            print()


if __name__ == "__main__":
    main()

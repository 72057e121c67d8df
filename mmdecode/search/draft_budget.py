"""Pooling the drafters' guesses into trees, and cutting those to the size that gives most tokens per second."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import torch

from mmdecode.core.method import Drafter, Guess
from mmdecode.core.request import RequestState
from mmdecode.errors import require
from mmdecode.runner.kv_cache import bucket
from mmdecode.search.costs import Costs

if TYPE_CHECKING:
    from mmdecode.engine.engine import Engine
    from mmdecode.search.sampler import Verification

MAX_NODES = 64  # per tree, when the size is chosen automatically
_LONGEST_REST = 64  # steps without drafting
_SAVINGS = 16  # steps' worth of saved time that drafting may lose again, since its gains come in bursts
_DECAY = 0.95  # per step, of what is known about how far the drafters' odds can be trusted
_FADE = 0.005  # per step without a draft, of that distrust


def pool(drafts: Sequence[Sequence[Guess]], vocabulary: int, depth: int) -> list[Guess]:
    """One list by falling odds, without repeated paths, unknown tokens or paths longer than `depth`."""
    odds: dict[tuple[int, ...], float] = {(): 1.0}
    for guesses in drafts:
        paths: list[tuple[int, ...]] = []
        for parent, token, chance in guesses:
            above = paths[parent] if parent >= 0 else ()
            paths.append(path := (*above, token))
            if above in odds and len(path) <= depth and 0 <= token < vocabulary:
                odds[path] = min(odds[above], max(chance, odds.get(path, 0.0)))
    ranked = sorted(odds, key=odds.__getitem__, reverse=True)  # stable, so parents stay ahead
    numbers = {path: number - 1 for number, path in enumerate(ranked)}
    return [Guess(numbers[path[:-1]], path[-1], odds[path]) for path in ranked[1:]]


class DraftBudget:
    def __init__(self, engine: Engine) -> None:
        drafters = [method for method in engine.methods if isinstance(method, Drafter)]
        sizes = {drafter.size for drafter in drafters if drafter.size is not None}
        require(len(sizes) <= 1, f"Drafters share one tree, but ask for sizes {sorted(sizes)}. Give one size.")
        self.engine = engine
        self.size = sizes.pop() if sizes else None
        self.sources = [engine.drafting(drafter) for drafter in drafters]
        self.eager = any(source.eager for source in self.sources)
        self._names = tuple(method.name for method in engine.methods)
        self._limit = 15  # guesses to ask for
        self._expected = self._accepted = 1.0  # running sums; their ratio corrects the drafters' odds
        self._profit = 0.0  # running sum of the seconds that drafting saved
        self._learning = 0.0  # seconds that the drafters took over the last pass, which count as drafting
        self._rest, self._pause = 0, 1
        self._step: tuple[Costs, float, int, float, float] | None = None

    def hang(self, rows: Sequence[RequestState]) -> None:
        """Hang guesses on each row's root."""
        if not self.sources:
            return
        began = time.perf_counter()
        limit = (0 if self._rest else self._limit) if self.size is None else self.size - 1
        drafts = [source.draft(rows, limit) for source in self.sources] if limit else []
        vocabulary = self.engine.adapter.vocabulary
        rooms = [row.request.max_new_tokens - len(row.tokens) - 1 for row in rows]
        pooled = [pool([draft[at] for draft in drafts], vocabulary, room)[:limit] for at, room in enumerate(rooms)]
        if self.size is None:
            pooled = self._cut(pooled, time.perf_counter() - began + self._learning)
        for row, guesses in zip(rows, pooled, strict=True):
            for parent, token, _ in guesses:
                row.tree.add(parent + 1, token)

    def _cut(self, pooled: list[list[Guess]], drafting: float) -> list[list[Guess]]:
        engine, rows = self.engine, len(pooled)
        setting = (engine.runtime.name, self._names, bucket(rows), torch.get_num_threads())
        costs = Costs.of(engine.adapter.model, setting)
        ranked = sorted((-guess.odds, rank, row) for row, own in enumerate(pooled) for rank, guess in enumerate(own))
        gains = [0.0, *accumulate(-odds for odds, _, _ in ranked)]
        trust = self._accepted / self._expected
        options = costs.estimates(len(ranked))
        drafted, _ = max(options, key=lambda option: (rows + trust * gains[option[0]]) / (option[1] + drafting))
        counts = [0] * rows
        for _, _, row in ranked[:drafted]:
            counts[row] += 1
        if ranked:
            self._limit = min(MAX_NODES - 1, max(7, 2 * max(counts) + 1, self._limit * 3 // 4))
        self._step = (costs, time.perf_counter(), drafted, gains[drafted], drafting)
        return [own[:count] for own, count in zip(pooled, counts, strict=True)]

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        if self._step is not None:
            costs, began, drafted, expected, drafting = self._step
            self._step = None
            seconds = time.perf_counter() - began
            costs.record(drafted, seconds)
            accepted = sum(len(verdict.paths[row]) - 1 for row in rows)
            if drafted:
                self._expected = _DECAY * self._expected + expected + 0.05
                self._accepted = _DECAY * self._accepted + accepted + 0.05
            else:  # no evidence: distrust fades, or it would keep the drafters from ever proving themselves
                self._accepted += _FADE * (self._expected - self._accepted)
            plain = costs.plain
            self._back_off(plain * (1 + accepted / len(rows)) - seconds - drafting, plain)
        began = time.perf_counter()
        for source in self.sources:
            source.observe(rows, verdict)
        self._learning = time.perf_counter() - began

    def _back_off(self, saved: float, plain: float) -> None:
        """Once drafting has lost a whole step's time, rest; for twice as long each time that it keeps losing."""
        if self._rest:
            self._rest -= 1
        elif plain:
            self._profit = min(self._profit + saved, _SAVINGS * plain)
            if self._profit > plain:
                self._pause = 1
            elif self._profit < -plain:
                self._pause = min(2 * self._pause + 2, _LONGEST_REST)
                self._rest, self._profit = self._pause, -plain / 2

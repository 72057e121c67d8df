"""Pooling the drafters' guesses into trees, and cutting those to the size that gives most tokens per second."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import ClassVar

import torch

from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Verification
from mmdecode.core.method import Drafter
from mmdecode.core.state import RequestState
from mmdecode.errors import require
from mmdecode.search.costs import Costs
from mmdecode.search.ledger import MAX_NODES, Ledger

_LAG = 0.15  # the power of the number of rows by which an accepted guess loses worth
_MOST_BREAK_EVEN = 0.8  # so that the surest guesses are still made, and can correct the timings
_PACE_WEIGHT = 0.3  # of the latest step, in a running mean


def pool(
    drafts: Sequence[Sequence[Guess]],
    vocabulary: int,
    depth: int,
    is_allowed: Callable[[tuple[int, ...]], bool] = lambda path: True,
) -> list[Guess]:
    """One list by falling probability, without repeated or ruled-out paths, unknown tokens or paths past `depth`."""
    chances: dict[tuple[int, ...], float] = {(): 1.0}
    for guesses in drafts:
        paths: list[tuple[int, ...]] = []
        for parent, token, chance in guesses:
            above = paths[parent] if parent >= 0 else ()
            path = (*above, token)
            paths.append(path)
            if above in chances and len(path) <= depth and 0 <= token < vocabulary and is_allowed(path):
                chances[path] = min(chances[above], max(chance, chances.get(path, 0.0)))
    ranked = sorted(chances, key=chances.__getitem__, reverse=True)  # stable, so parents stay ahead
    numbers = {path: number - 1 for number, path in enumerate(ranked)}
    return [Guess(numbers[path[:-1]], path[-1], chances[path]) for path in ranked[1:]]


def _tokens_left(row: RequestState) -> int:
    return row.request.max_new_tokens - len(row.tokens) - 1


def _worth(rows: int) -> float:
    """Of an accepted guess, in tokens. A batch may have to wait for its slowest row, which the others' gains miss."""
    return float(rows**-_LAG)


def _is_allowed(row: RequestState, path: tuple[int, ...]) -> bool:
    if row.request.params.constraint is None:
        return True
    with row.catching():
        return path[-1] not in row.request.end_tokens and row.matcher.accepts(row.tokens, path)
    return False


def likeliest_chain(guesses: Sequence[Guess]) -> list[Guess]:
    """Of pooled guesses, the likeliest child of the root, then of that child, and so on."""
    chain: list[Guess] = []
    tip = -1
    for number, guess in enumerate(guesses):
        if guess.parent == tip:
            chain.append(Guess(len(chain) - 1, guess.token, guess.probability))
            tip = number
    return chain


@dataclass(frozen=True)
class _Bet:
    """A step whose size was chosen, until its outcome is known."""

    costs: Costs
    ledger: Ledger
    began: float
    plain: float  # seconds for a step without a draft; 0 if that was not known yet
    drafted: int  # nodes, over all rows
    expected: float  # accepted tokens, by the drafters' own word
    drafting_seconds: float


class DraftBudget:
    clock: ClassVar[Callable[[], float]] = time.perf_counter

    def __init__(self, engine: MethodContext) -> None:
        drafters = [method for method in engine.methods if isinstance(method, Drafter)]
        sizes = {drafter.size for drafter in drafters if drafter.size is not None}
        require(len(sizes) <= 1, f"Drafters share one tree, but ask for sizes {sorted(sizes)}. Give one size.")
        self.engine = engine
        self.size = sizes.pop() if sizes else None
        self.proposers = [engine.drafting(drafter) for drafter in drafters]
        self.eager = any(proposer.eager for proposer in self.proposers)
        self._names = tuple(method.name for method in engine.methods)
        reputations = tuple(proposer.reputation for proposer in self.proposers)
        self._reputation = None if None in reputations else reputations
        self._ledgers: dict[Costs, Ledger] = {}
        self._learning = 0.0  # seconds spent on the outcome of the last pass, which count as drafting
        self._bet: _Bet | None = None

    def hang(self, rows: Sequence[RequestState]) -> None:
        """Hang guesses on each row's root, and the tokens that its constraint forces."""
        if self.proposers:
            self._hang_guesses(rows)
        for row in rows:
            if row.request.params.constraint is not None and self.engine.drafts:
                with row.catching():
                    self._hang_forced(row)

    def _hang_forced(self, row: RequestState) -> None:
        """These are sure to pay, so they are outside the budget. The step then says nothing of the drafters."""
        forced = row.matcher.forced(row.tokens)[: min(MAX_NODES - 1, _tokens_left(row))]
        forced = list(takewhile(lambda token: token not in row.request.end_tokens, forced))
        node, size = 0, len(row.tree)
        for token in forced:
            if not self.engine.trees and row.tree.child(node, token) is None and node + 1 < len(row.tree):
                break  # the drafted chain goes another way
            node = row.tree.add(node, token)
        if len(row.tree) > size:
            self._bet = None

    def _hang_guesses(self, rows: Sequence[RequestState]) -> None:
        self._bet = None  # one is left over if all rows of its step failed
        if not any(map(_tokens_left, rows)):
            return
        pooled = self._paying_guesses(rows) if self.size is None else self._guesses(rows, self.size - 1)
        for row, guesses in zip(rows, pooled, strict=True):
            for parent, token, _ in guesses:
                row.tree.add(parent + 1, token)

    def observe(self, rows: Sequence[RequestState], verdict: Verification) -> None:
        if not self.proposers or not rows:
            return
        began = DraftBudget.clock()
        if self._bet is not None and rows[0].tree:
            self._settle(self._bet, accepted=sum(len(verdict.paths[row]) - 1 for row in rows), rows=len(rows))
            self._bet = None
        for proposer in self.proposers:
            proposer.observe(rows, verdict)
        self._learning = DraftBudget.clock() - began

    def _paying_guesses(self, rows: Sequence[RequestState]) -> list[list[Guess]]:
        began = DraftBudget.clock()
        costs = self._costs(len(rows))
        ledger = self._ledger(costs)
        if ledger.is_asleep:  # the sums below would take 1% of a small model's step
            ledger.note_sleep()
            costs.skip()
            return self._guesses(rows, 0)
        limit = ledger.limit if costs.plain else 0  # a draft is judged against a plain step, so those are timed first
        if limit:
            break_even = costs.break_even(len(rows)) / (ledger.trust * _worth(len(rows)))
            self.engine.prices.break_even = min(break_even, _MOST_BREAK_EVEN)
        pooled = self._guesses(rows, limit)
        return self._cut(pooled, costs, ledger, began - self._learning)

    def _guesses(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        if not limit:
            return [[] for _ in rows]
        drafts = [proposer.draft(rows, limit) for proposer in self.proposers]
        pooled = []
        for number, row in enumerate(rows):
            own = [draft[number] for draft in drafts]
            guesses = pool(own, self.engine.adapter.vocabulary, _tokens_left(row), partial(_is_allowed, row))
            pooled.append((guesses if self.engine.trees else likeliest_chain(guesses))[:limit])
        return pooled

    def _cut(self, pooled: list[list[Guess]], costs: Costs, ledger: Ledger, drafting_began: float) -> list[list[Guess]]:
        """Keep as many of the likeliest guesses, over all rows, as give most tokens per second."""
        drafting_seconds = DraftBudget.clock() - drafting_began
        ranked = sorted(
            (-guess.probability, rank, row) for row, own in enumerate(pooled) for rank, guess in enumerate(own)
        )
        gains = [0.0, *accumulate(-negated for negated, _, _ in ranked)]  # tokens expected of the best n guesses
        worth = ledger.trust * _worth(len(pooled))

        def tokens_per_second(option: tuple[int, float]) -> float:
            guesses, seconds = option
            return (len(pooled) + worth * gains[guesses]) / (seconds + drafting_seconds)

        best = max(costs.estimates(len(ranked)), key=tokens_per_second)
        drafted, _ = best
        self._note_pace(len(pooled) / tokens_per_second(best))
        counts = Counter(row for _, _, row in ranked[:drafted])
        if ranked:
            ledger.note_size(max(counts.values(), default=0))
        now = DraftBudget.clock()  # choosing the size counts as drafting too
        self._bet = _Bet(costs, ledger, now, costs.plain, drafted, gains[drafted], now - drafting_began)
        return [own[: counts[row]] for row, own in enumerate(pooled)]

    def _note_pace(self, seconds: float) -> None:
        prices = self.engine.prices
        prices.pace += _PACE_WEIGHT * (seconds - prices.pace)

    def _costs(self, rows: int) -> Costs:
        setting = (self.engine.runtime.name, self._names, torch.get_num_threads())
        return Costs.of(self.engine.adapter.model, setting, rows)

    def _ledger(self, costs: Costs) -> Ledger:
        """Drafts that lose in a full batch may pay in its tail, so each batch size is judged by itself."""
        if costs not in self._ledgers:
            self._ledgers[costs] = Ledger() if self._reputation is None else Ledger.of(costs, self._reputation)
        return self._ledgers[costs]

    def _settle(self, bet: _Bet, accepted: int, rows: int) -> None:
        seconds = DraftBudget.clock() - bet.began
        bet.costs.record(bet.drafted, seconds)
        bet.ledger.note_accuracy(bet.expected if bet.drafted else None, accepted)
        if plain := bet.plain:
            # A step without guesses is a plain one, however long it happened to take.
            steps = (seconds / plain if bet.drafted else 1.0) + bet.drafting_seconds / plain
            per_token = _worth(rows) / rows  # plain steps saved
            promised = bet.ledger.trust * bet.expected
            bet.ledger.note_saving(1 + accepted * per_token - steps, 1 + promised * per_token - steps)

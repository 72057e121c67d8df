"""Growing a tree of guesses: level by level where each level is a call to a network, and else best first."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from mmdecode.core.context import DraftPrices, MethodContext
from mmdecode.core.drafts import Guess
from mmdecode.core.method import Drafter
from mmdecode.core.state import RequestState
from mmdecode.runner.kernels.linears import best_kernel
from mmdecode.speculative.odds import likeliest

T = TypeVar("T")

FAINT = 0.02  # guesses below these odds never pay
_YIELD = 0.5  # tokens gained by expanding a node that is sure to be reached
_WORTH_A_ROW = 0.15  # probability below which a node is not expanded on a CPU, where rows are not free


def is_sized(engine: MethodContext) -> bool:
    """Whether some drafter has fixed the size of the tree that they all share."""
    return any(isinstance(method, Drafter) and method.size for method in engine.methods)


class Tip(NamedTuple):
    """A node whose children are wanted."""

    row: int
    parent: int  # among the tips of the level above; -1 for a root
    token: int
    probability: float
    guess: int  # among its row's guesses; -1 for a root


class Levels(Protocol):
    """A network at work on one draft."""

    def roots(self) -> Tensor:
        """Logits [rows, drafted tokens] after each row's last token."""
        ...

    def below(self, tips: Sequence[Tip]) -> Tensor:
        """Logits [tips, drafted tokens] after the tips of the next level, which are in the order of their rows."""
        ...


_Node = tuple[float, int, int]  # probability, parent guess, token


@dataclass(frozen=True)
class TreeBounds:
    depth: int
    width: int  # children per node, and tips per row and level
    thrifty: bool = False  # whether a guess must be expected to save more time than it takes
    confidence: float = 0.0  # a node whose own odds are lower is a leaf

    @property
    def most_tips(self) -> int:
        """That one row's tree can have below its root."""
        return (self.depth - 1) * self.width

    @property
    def faint(self) -> float:
        return FAINT if self.thrifty else 0.0


class LevelGrower:
    """EAGLE-2's dynamic tree: expand the likeliest nodes of each level, then keep the best of all."""

    def __init__(self, bounds: TreeBounds, device: torch.device, prices: DraftPrices) -> None:
        self.bounds, self.prices = bounds, prices
        self._has_kernel = device.type == "cpu" and best_kernel() == "native"
        self._level_seconds = 0.0  # a running mean

    def grow(
        self, levels: Levels, rows: Sequence[RequestState], limit: int, ids: Tensor | None = None
    ) -> list[list[Guess]]:
        """Each row's best `limit` guesses. `ids` maps a trimmed vocabulary to the target's."""
        nodes: list[list[_Node]] = [[] for _ in rows]
        tips = [Tip(number, -1, -1, 1.0, -1) for number in range(len(rows))]
        for level in range(min(self.bounds.depth, limit) if rows else 0):
            if level and not self._pays(tips, rows):
                break
            began = time.perf_counter()
            logits = levels.below(tips) if level else levels.roots()
            count = min(self.bounds.width, limit)
            children = likeliest([rows[tip.row] for tip in tips], level, logits, ids, count, self._has_kernel)
            least = max(self.prices.break_even, _WORTH_A_ROW if self.bounds.thrifty and logits.is_cpu else 0.0)
            tips = self._hang(tips, *children, nodes, limit, least)
            if level:  # the first also reads the accepted tokens
                self._level_seconds += 0.2 * (time.perf_counter() - began - self._level_seconds)
        return [_best(own, limit) for own in nodes]

    def _hang(
        self,
        tips: Sequence[Tip],
        chances: list[list[float]],
        tokens: list[list[int]],
        nodes: list[list[_Node]],
        limit: int,
        least: float,
    ) -> list[Tip]:
        """Add the tips' children to `nodes`. Returns those of them that are worth expanding."""
        faint, confidence = self.bounds.faint, self.bounds.confidence
        candidates: list[list[Tip]] = [[] for _ in nodes]
        for number, tip in enumerate(tips):
            own = nodes[tip.row]
            for chance, token in zip(chances[number], tokens[number], strict=True):
                probability = tip.probability * chance
                if not probability > faint:  # the children come best first; NaN ends them too
                    break
                if probability > least and chance >= confidence:
                    candidates[tip.row].append(Tip(tip.row, number, token, probability, len(own)))
                own.append((probability, tip.guess, token))
        return [tip for row, own in enumerate(candidates) for tip in self._likeliest(own, nodes[row], limit)]

    def _likeliest(self, tips: list[Tip], nodes: list[_Node], limit: int) -> list[Tip]:
        """A node's children can be among the best `limit` only if it is itself."""
        if len(nodes) > limit:
            floor = sorted(nodes)[-limit][0]
            tips = [tip for tip in tips if tip.probability > floor]
        return sorted(tips, key=lambda tip: -tip.probability)[: self.bounds.width]

    def _pays(self, tips: Sequence[Tip], rows: Sequence[RequestState]) -> bool:
        if not tips or not self.bounds.thrifty:
            return bool(tips)
        gain = _YIELD * sum(tip.probability - self.prices.break_even for tip in tips)  # tokens
        saving = gain * self.prices.pace / len(rows)
        if saving > self._level_seconds:
            return True
        self._level_seconds *= 0.99  # so that one slow level does not end the deeper ones for good
        return False


def _best(nodes: Sequence[_Node], limit: int) -> list[Guess]:
    order = sorted(range(len(nodes)), key=lambda index: -nodes[index][0])[:limit]  # stable, so parents come first
    numbers = {-1: -1, **{index: number for number, index in enumerate(order)}}
    return [Guess(numbers[parent], token, chance) for chance, parent, token in map(nodes.__getitem__, order)]


def best_first(
    root: T, children: Callable[[T], Iterable[tuple[float, int, T]]], limit: int, faint: float = FAINT
) -> list[Guess]:
    """The `limit` likeliest paths. `children` gives a node's (odds, token, child), best first."""
    guesses: list[Guess] = []
    frontier: list[tuple[float, int, int, T]] = []
    node, probability = root, 1.0
    while len(guesses) < limit:
        for chance, token, child in children(node):
            if not probability * chance >= faint:
                break
            heapq.heappush(frontier, (-probability * chance, len(guesses) - 1, token, child))
        if not frontier:
            break
        negated, parent, token, node = heapq.heappop(frontier)
        probability = -negated
        guesses.append(Guess(parent, token, probability))
    return guesses

"""A second, smaller model that follows the target's requests, on the engine's own cache, trees and passes."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.method import Guess
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.core.request import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.engine.engine import Engine
from mmdecode.runner.decode import Step
from mmdecode.runner.kv_cache import Cache
from mmdecode.runner.prefill import Prefill, Segment

_ROOM = 192  # cache slots after the prompt, to begin with
_GREEDY_SHARPNESS = 1.4  # a draft's best token is the target's argmax more often than its probability says
_YIELD = 0.5  # tokens gained by expanding a node that is sure to be reached, less the cost of checking them
_FAINT = 0.25  # odds below which a node is not worth its row on a CPU, where rows are not free


@dataclass(eq=False)
class DraftState:
    """One request as the follower has it. `row.tokens` are the generated tokens that its trunk holds."""

    row: RequestState
    outputs: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # per node: logits and last state

    def node(self, tokens: Sequence[int]) -> int:
        """The node that ends these generated tokens, created if need be."""
        node = TRUNK
        for token in tokens[self.row.trunk :]:
            node = self.row.tree.add(node, token)
        return node


class DraftRunner:
    """`inputs`, if given, turns new nodes and their tokens' embeddings [n, d] into the first layer's input."""

    def __init__(
        self,
        engine: Engine,
        prompt: Callable[[RequestState], Prompt | EmbeddedPrompt],
        inputs: Callable[[Sequence[tuple[DraftState, int]], Tensor], Tensor] | None = None,
    ) -> None:
        self.engine, self._prompt, self._inputs = engine, prompt, inputs
        self.cache = Cache()
        self.shadows: dict[RequestState, DraftState] = {}

    def join(self, rows: Sequence[RequestState]) -> list[DraftState]:
        """The rows' shadows. A prompt is prefilled only when first needed, so a one-word answer costs nothing."""
        if new := [row for row in dict.fromkeys(rows) if row not in self.shadows]:
            segments = [Segment(RequestState(row.request, self.engine), self._prompt(row)) for row in new]
            output = Prefill(self.engine.runtime, segments, (), self.engine.memory).run(())
            self.cache.admit([(segment.row, segment) for segment in segments], _ROOM)
            results = zip(output.logits, output.states[self.engine.runtime.depth], strict=True)
            for row, segment, result in zip(new, segments, results, strict=True):
                self.shadows[row] = DraftState(segment.row, {TRUNK: result})
        return [self.shadows[row] for row in rows]

    def logits(self, nodes: Sequence[tuple[DraftState, int]]) -> Tensor:
        """[nodes, vocabulary], after one pass over whatever has not been scored yet."""
        by_row = {shadow.row: shadow for shadow in self.shadows.values()}
        trees = [(by_row[lane.row], lane.row.tree) for lane in self.cache.lanes]
        if new := [(shadow, node) for shadow, tree in trees for node in range(tree.cached, len(tree))]:
            runtime = self.engine.runtime
            step = Step(self.cache, self.engine.adapter, runtime)
            output = runtime.step(self._inputs(new, step.hidden) if self._inputs else step.hidden, step, ())
            for (shadow, node), logits, state in zip(new, output.logits, output.states[runtime.depth], strict=True):
                shadow.outputs[node] = (logits, state)
                shadow.row.tree.cached = node + 1
        return torch.stack([shadow.outputs[node][0] for shadow, node in nodes]).float()

    def follow(self, rows: Sequence[RequestState], valid: Callable[[RequestState], int] | None = None) -> None:
        """Keep the nodes that turned out to be the rows' tokens, or their first `valid(row)`, and drop the rest."""
        for row in rows:
            if (shadow := self.shadows.get(row)) is None:
                continue
            path = [TRUNK]
            for token in row.tokens[shadow.row.trunk : valid(row) if valid else None]:
                if (child := shadow.row.tree.child(path[-1], token)) not in shadow.outputs or child is None:
                    break
                path.append(child)
            shadow.outputs = {TRUNK: shadow.outputs[path[-1]]}
            shadow.row.settle(path[1:])
            if row.finished:
                self.shadows.pop(row).row.stats.finish_reason = row.stats.finish_reason
        self.cache.update()


def grow(
    follower: DraftRunner,
    rows: Sequence[RequestState],
    limit: int,
    depth: int,
    width: int,
    thrifty: bool,
    ids: Tensor | None = None,
) -> list[list[Guess]]:
    """EAGLE-2's dynamic tree: expand the `width` likeliest nodes of each level, then keep the best `limit` of all.

    A node is expanded only while it is among those. If `thrifty`, a level must also be expected to save more time
    than the last one took. `ids` maps a trimmed vocabulary to the target's.
    """
    shadows = follower.join(rows)
    floor = _FAINT if thrifty and follower.engine.adapter.device.type == "cpu" else 0.0
    found: list[list[Guess]] = [[] for _ in rows]
    # Entries are (row number, follower's node, index in `found`).
    frontier = [(number, shadows[number].node(row.tokens), -1) for number, row in enumerate(rows)]
    for level in range(min(depth, limit) if rows else 0):
        began = time.perf_counter()
        logits = follower.logits([(shadows[number], node) for number, node, _ in frontier])
        odds, tokens = _chances([rows[number] for number, _, _ in frontier], level, logits, ids).topk(
            min(width, limit, logits.shape[1])
        )
        packed = torch.stack([odds, (tokens if ids is None else ids[tokens]).float()]).tolist()  # one host read
        fresh: list[list[tuple[float, int, int]]] = [[] for _ in rows]
        for (number, node, parent), chances, children in zip(frontier, *packed, strict=True):
            above = found[number][parent].odds if parent >= 0 else 1.0
            for chance, token in zip(chances, children, strict=True):
                fresh[number].append((above * chance, node, len(found[number])))
                found[number].append(Guess(parent, int(token), above * chance))
        frontier = []
        for number, guesses in enumerate(found):
            if level + 1 < min(depth, limit):
                best = heapq.nlargest(limit, (guess.odds for guess in guesses))
                bar = max(floor, best[-1] if len(guesses) > limit else 0)
                for chance, node, index in heapq.nlargest(width, fresh[number]):
                    if chance > bar:
                        frontier.append((number, shadows[number].row.tree.add(node, guesses[index].token), index))
        saving = sum(_YIELD * found[number][index].odds * _pace(rows[number]) for number, _, index in frontier)
        if not frontier or (thrifty and saving / len(rows) < time.perf_counter() - began):
            break
    return [_best(guesses, limit) for guesses in found]


def _pace(row: RequestState) -> float:
    """Seconds per token so far."""
    stats = row.stats
    return (stats.seconds - stats.first_token_seconds) / (stats.new_tokens - 1) if stats.new_tokens > 1 else 0.0


def _chances(rows: Sequence[RequestState], level: int, logits: Tensor, ids: Tensor | None) -> Tensor:
    """How likely the target is to choose each token. When it samples, the draft looks at the very same noise."""
    parts = []
    for row, scores in zip(rows, logits, strict=True):
        if row.request.sample:
            key = noise.derive(row.request.seed, len(row.tokens) + level)
            gumbel = noise.gumbel([key], len(scores) if ids is None else ids, scores.device)[0]
            scores = row.request.rules.warp(scores[None])[0] + gumbel
        parts.append(scores)
    return (torch.stack(parts) * _GREEDY_SHARPNESS).softmax(-1)


def _best(guesses: Sequence[Guess], limit: int) -> list[Guess]:
    order = sorted(range(len(guesses)), key=lambda index: -guesses[index].odds)[:limit]  # stable: parents first
    numbers = {-1: -1, **{index: number for number, index in enumerate(order)}}
    return [guesses[index]._replace(parent=numbers[guesses[index].parent]) for index in order]

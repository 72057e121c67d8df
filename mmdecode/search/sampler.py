"""Greedy decoding and sampling: walk down the tree for as long as it holds the token that is chosen.

A sample is `argmax(scores + g)`, with Gumbel noise `g` keyed on the seed and the output position. Every token
is therefore the one that decoding without a tree would choose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.method import Search
from mmdecode.core.request import Choice, RequestState
from mmdecode.core.scores import Pick, Scores, by_rules
from mmdecode.core.tree import TRUNK
from mmdecode.search.draft_budget import DraftBudget

if TYPE_CHECKING:
    from mmdecode.engine.engine import Engine


def position_noise(picks: Sequence[Pick], like: Tensor) -> Tensor:
    """[picks, vocabulary] Gumbel noise, made once per row and position."""
    places = [(row, row.position(node)) for row, node in picks]
    made: dict[RequestState, dict[int, Tensor]] = {row: row.state.setdefault("noise", {}) for row, _ in picks}
    missing = [(row, position) for row, position in dict.fromkeys(places) if position not in made[row]]
    if missing:
        keys = [noise.derive(row.request.seed, position) for row, position in missing]
        for (row, position), vector in zip(missing, noise.gumbel(keys, like.shape[1], like.device), strict=True):
            made[row][position] = vector
    for row, vectors in made.items():
        for position in [position for position in vectors if position < row.trunk]:
            del vectors[position]
    return torch.stack([made[row][position] for row, position in places])


class Verification:
    """What the target made of one pass. Choices are worked out on demand, with one host read per call."""

    def __init__(self, walk: TreeSampler, scores: Scores) -> None:
        self.scores = scores
        self.paths: dict[RequestState, list[int]] = {}  # the accepted nodes, from the root; empty after prefill
        self._walk = walk
        self._tokens: dict[Pick, int] = {}
        self._vectors: dict[Pick, tuple[Tensor, Tensor, Tensor]] = {}

    def choices(self, picks: Sequence[Pick], walking: bool = False) -> list[int]:
        """The token chosen at each node. Off the walked path, processors that read the history are left out."""
        missing = [pick for pick in picks if pick not in self._tokens]
        if missing:
            logits, guided = self.scores.guided(missing)
            parts = []
            for rules, run in by_rules([row for row, _ in missing]):
                if walking and not rules.pure:
                    entries = [(row.request.place, row.tokens) for row, _ in missing[run]]
                    parts.append(rules.process(entries, guided[run], logits[run]))
                else:
                    parts.append(rules.warp(guided[run]))
            scores = parts[0] if len(parts) == 1 else torch.cat(parts)
            self._tokens.update(zip(missing, self._walk.choose(missing, scores).tolist(), strict=True))
            for index, pick in enumerate(missing):
                if pick.row.request.annotate:
                    self._vectors[pick] = (logits[index], guided[index], scores[index])
        return [self._tokens[pick] for pick in picks]

    def emit(self, pick: Pick) -> None:
        row, token = pick.row, self._tokens[pick]
        if row.request.annotate:
            row.notes.append(row.request.annotate(Choice(len(row.tokens), token, *self._vectors[pick])))
        row.tokens.append(token)


class TreeSampler(Search):
    def __init__(self, engine: Engine) -> None:
        self.drafts = DraftBudget(engine)
        # An accelerator scores all nodes faster than it answers a second read; a CPU is better off being lazy.
        self.eager = self.drafts.eager or engine.adapter.device.type != "cpu"

    def propose(self, rows: Sequence[RequestState]) -> None:
        for row in rows:
            row.tree.add(TRUNK, row.tokens[-1])
        self.drafts.hang(rows)

    def choose(self, picks: Sequence[Pick], scores: Tensor) -> Tensor:
        """[picks] tokens from fully processed scores."""
        sampled = [index for index, pick in enumerate(picks) if pick.row.request.sample]
        if len(sampled) == len(picks):
            scores = scores + position_noise(picks, scores)
        elif sampled:
            scores = scores.clone()
            scores[sampled] += position_noise([picks[index] for index in sampled], scores)
        return scores.argmax(-1)

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        verdict = Verification(self, scores)
        frontier = [Pick(row, 0 if row.tree else TRUNK) for row in rows]
        if self.eager:
            verdict.choices([Pick(row, n) for row in rows if row.request.rules.pure for n in range(len(row.tree))])
        while frontier:
            verdict.choices(frontier, walking=True)
            for pick in frontier:
                verdict.emit(pick)
                verdict.paths[pick.row] = [*verdict.paths.get(pick.row, ()), pick.node] if pick.row.tree else []
            frontier = self._descend(frontier)
        self.drafts.observe(rows, verdict)
        for row in rows:
            row.settle(verdict.paths[row])

    def _descend(self, frontier: Sequence[Pick]) -> list[Pick]:
        """Finish the rows that are over, and find the nodes that hold the others' newest tokens."""
        below: list[Pick] = []
        for rules, run in by_rules([row for row, _ in frontier]):
            stops = rules.stops([(row.request.place, row.tokens) for row, _ in frontier[run]])
            children = []
            for (row, node), stopped in zip(frontier[run], stops, strict=True):
                row.stats.finish_reason = row.ending(row.tokens[-1], len(row.tokens), stopped)
                if not row.finished:
                    children.append((row, row.tree.child(node, row.tokens[-1])))
            found = [Pick(row, child) for row, child in children if child is not None]
            if rules.pure or len(found) == len(children):
                below += found
        return below

"""Greedy decoding and sampling: walk down the tree for as long as it holds the token that is chosen.

A sample is `argmax(scores + g)`, with Gumbel noise `g` keyed on the seed and the output position. Every token
is therefore the one that decoding without a tree would choose.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.context import MethodContext
from mmdecode.core.host import argmax
from mmdecode.core.masking import within_constraints
from mmdecode.core.method import Search
from mmdecode.core.processors import HFProcessors
from mmdecode.core.results import Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState, by_rules, catching
from mmdecode.core.tree import TRUNK
from mmdecode.search.draft_budget import DraftBudget
from mmdecode.search.validity import NAN, no_token, read_tokens


def position_noise(places: Sequence[tuple[RequestState, int]], width: int, device: torch.device) -> list[Tensor]:
    """Gumbel noise [width] for each row and output position. It is made once, for drafters and sampler alike."""
    made = {row: row.own("noise", dict[int, Tensor]) for row, _ in places}
    missing = [(row, position) for row, position in dict.fromkeys(places) if len(made[row].get(position, ())) < width]
    if missing:
        keys = [noise.derive(row.request.seed, position) for row, position in missing]
        for (row, position), vector in zip(missing, noise.gumbel(keys, width, device), strict=True):
            made[row][position] = vector
    for row, vectors in made.items():
        for position in [position for position in vectors if position < row.trunk]:
            del vectors[position]
    return [made[row][position][:width].to(device) for row, position in places]


def _noise_at(picks: Sequence[Pick], like: Tensor) -> Tensor:
    places = [(row, row.position(node)) for row, node in picks]
    return torch.stack(position_noise(places, like.shape[1], like.device))


class _Verification:
    """What the target made of one pass. Choices are worked out on demand, with one host read per call."""

    def __init__(self, sampler: TreeSampler, scores: Scores) -> None:
        self.scores = scores
        self.paths: dict[RequestState, list[int]] = {}
        self._sampler = sampler
        self._tokens: dict[Pick, int] = {}
        self._vectors: dict[Pick, tuple[Tensor, Tensor, Tensor]] = {}

    def choices(self, picks: Sequence[Pick]) -> list[int]:
        self.choose(picks, on_path=False)
        return [max(0, self._tokens[pick]) for pick in picks]  # off the path, invalid scores fail nothing

    def choose(self, picks: Sequence[Pick], on_path: bool) -> None:
        missing = [pick for pick in picks if pick not in self._tokens]
        if not missing:
            return
        logits, guided = self.scores.guided(missing)
        parts = [
            _process(rules, missing[run], logits[run], guided[run], on_path)
            for rules, run in by_rules([row for row, _ in missing])
        ]
        scores = parts[0] if len(parts) == 1 else torch.cat(parts)
        tokens = read_tokens(self._sampler.choose(missing, scores), scores)
        self._tokens.update(zip(missing, tokens, strict=True))
        for index, pick in enumerate(missing):
            if pick.row.takes_notes:
                self._vectors[pick] = (logits[index], guided[index], scores[index])

    def emit(self, pick: Pick) -> None:
        row, token = pick.row, self._tokens[pick]
        if token < 0:
            row.fail(no_token(nan=token == NAN))
        if row.error is not None:
            return
        if row.takes_notes:
            row.notes.append(row.note(Choice(len(row.tokens), token, *self._vectors[pick])))
        row.tokens.append(token)
        self.paths[row] = [*self.paths.get(row, ()), pick.node] if row.tree else []


def _process(rules: HFProcessors, picks: Sequence[Pick], logits: Tensor, guided: Tensor, on_path: bool) -> Tensor:
    """Processors that read the history are called only on the path, where the row's tokens are that history."""
    rows = [row for row, _ in picks]
    with catching(rows):
        if on_path and not rules.pure:
            reserve = within_constraints(logits, rows, [row.tokens for row in rows])
            scores = rules.process([(row.request.place, row.tokens) for row in rows], guided, reserve)
        else:
            scores = rules.warp(guided)
        for index, (row, node) in enumerate(picks):
            if banned := row.banned.get(row.position(node)):
                own, entry = slice(index, index + 1), (row.request.place, row.tokens)
                scores = scores.clone()
                reserve = within_constraints(logits[own], [row], [row.tokens_at(node)])
                scores[own] = rules.process([entry], guided[own], reserve, banned=banned)
        return scores
    return guided


class TreeSampler(Search):
    def __init__(self, engine: MethodContext) -> None:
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
            scores = scores + _noise_at(picks, scores)
        elif sampled:
            scores = scores.clone()
            scores[sampled] += _noise_at([picks[index] for index in sampled], scores)
        return argmax(scores)

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        verdict = _Verification(self, scores)
        if self.eager:
            nodes = [Pick(row, node) for row in rows if row.request.rules.pure for node in range(len(row.tree))]
            verdict.choose(nodes, on_path=False)
        frontier = [Pick(row, 0 if row.tree else TRUNK) for row in rows]
        while frontier:
            verdict.choose(frontier, on_path=True)
            for pick in frontier:
                verdict.emit(pick)
            frontier = self._descend([pick for pick in frontier if pick.row.error is None])
        healthy = [row for row in rows if row.error is None]
        self.drafts.observe(healthy, verdict)
        for row in healthy:
            row.drafted += max(0, len(row.tree) - 1)
            row.accepted += max(0, len(verdict.paths[row]) - 1)
            row.settle(verdict.paths[row])

    def _descend(self, frontier: Sequence[Pick]) -> list[Pick]:
        """Finish the rows that are over, and find the nodes that hold the others' newest tokens."""
        below: list[Pick] = []
        for rules, run in by_rules([row for row, _ in frontier]):
            rows = [row for row, _ in frontier[run]]
            with catching(rows):
                for row, stopped in zip(rows, rules.stops([(r.request.place, r.tokens) for r in rows]), strict=True):
                    row.stats.finish_reason = row.ending(row.tokens[-1], len(row.tokens), stopped)
            children = [(row, self._child(row, node)) for row, node in frontier[run] if not row.finished]
            found = [Pick(row, child) for row, child in children if child is not None]
            if not rules.lockstep or len(found) == len(children):
                below += found
        return below

    def _child(self, row: RequestState, node: int) -> int | None:
        """Where the walk goes on. A guard that is due ends it, so that it sees the same text with any drafter."""
        with row.catching():
            if row.interrupt is None or not row.interrupt(row):
                return row.tree.child(node, row.tokens[-1])
        return None

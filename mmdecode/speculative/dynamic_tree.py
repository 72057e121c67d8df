"""EAGLE-2's dynamic tree: expand the likeliest nodes of each level, then keep the best of all."""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.drafts import Guess
from mmdecode.core.state import RequestState
from mmdecode.speculative.draft_runner import DraftRunner, DraftState

_GREEDY_SHARPNESS = 1.4  # a draft's best token is the target's argmax more often than its probability says
_YIELD = 0.5  # tokens gained by expanding a node that is sure to be reached, less the cost of checking them
_FAINT = 0.25  # probability below which a node is not worth its row on a CPU, where rows are not free


@dataclass(eq=False)
class _Draft:
    state: DraftState
    guesses: list[Guess] = field(default_factory=list)
    newest: list[tuple[float, int, int]] = field(default_factory=list)  # probability, parent's node, index in `guesses`


class _Tip(NamedTuple):
    """A node that is to be expanded."""

    draft: _Draft
    node: int  # in the small model's tree
    guess: int  # in `draft.guesses`; -1 for the last emitted token
    probability: float


def grow(
    runner: DraftRunner,
    rows: Sequence[RequestState],
    limit: int,
    depth: int,
    width: int,
    thrifty: bool,
    ids: Tensor | None = None,
) -> list[list[Guess]]:
    """Each row's best `limit` guesses. A node is expanded only while it is among those, and `width` per level at most.

    If `thrifty`, a level must also be expected to save more time than the last one took. `ids` maps a trimmed
    vocabulary to the target's.
    """
    drafts = [_Draft(state) for state in runner.join(rows)]
    floor = _FAINT if thrifty and runner.adapter.device.type == "cpu" else 0.0
    tips = [_Tip(draft, draft.state.node(draft.state.row.tokens), -1, 1.0) for draft in drafts]
    levels = min(depth, limit) if rows else 0
    for level in range(levels):
        began = time.perf_counter()
        _expand(runner, tips, level, min(width, limit), ids)
        if level + 1 == levels:
            break
        tips = [tip for draft in drafts for tip in _next_tips(draft, limit, width, floor)]
        saving = sum(_YIELD * tip.probability * _pace(tip.draft.state.row) for tip in tips) / len(rows)
        if not tips or (thrifty and saving < time.perf_counter() - began):
            break
    return [_best(draft.guesses, limit) for draft in drafts]


def _expand(runner: DraftRunner, tips: Sequence[_Tip], level: int, width: int, ids: Tensor | None) -> None:
    logits = runner.logits([(tip.draft.state, tip.node) for tip in tips])
    chances = _chances([tip.draft.state.row for tip in tips], level, logits, ids)
    best, tokens = chances.topk(min(width, logits.shape[1]))
    packed = torch.stack([best, (tokens if ids is None else ids[tokens]).float()]).tolist()  # one host read
    for tip, own_chances, children in zip(tips, *packed, strict=True):
        for chance, token in zip(own_chances, children, strict=True):
            tip.draft.newest.append((tip.probability * chance, tip.node, len(tip.draft.guesses)))
            tip.draft.guesses.append(Guess(tip.guess, int(token), tip.probability * chance))


def _next_tips(draft: _Draft, limit: int, width: int, floor: float) -> list[_Tip]:
    if len(draft.guesses) > limit:
        floor = max(floor, heapq.nlargest(limit, (guess.probability for guess in draft.guesses))[-1])
    likeliest, draft.newest = heapq.nlargest(width, draft.newest), []
    return [
        _Tip(draft, draft.state.tree.add(parent, draft.guesses[index].token), index, probability)
        for probability, parent, index in likeliest
        if probability > floor
    ]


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
    order = sorted(range(len(guesses)), key=lambda index: -guesses[index].probability)[:limit]  # stable: parents first
    numbers = {-1: -1, **{index: number for number, index in enumerate(order)}}
    return [guesses[index]._replace(parent=numbers[guesses[index].parent]) for index in order]

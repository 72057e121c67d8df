"""From a drafter's scores to the odds that the target chooses each token."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmdecode.core.host import read_with_indices, send, top
from mmdecode.core.state import RequestState, by_rules
from mmdecode.runner.kernels import drafter
from mmdecode.search.sampler import position_noise

SHARPNESS = 1.4  # a draft's best token is the target's choice more often than its probability says


def _warped(
    rows: Sequence[RequestState], levels: Sequence[int], logits: Tensor, ids: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """The scores after each row's temperature and cut-offs, and the noise over all tokens of each that samples."""
    noise: list[Tensor | None] = [None] * len(rows)
    if not any(row.request.sample for row in rows):
        return logits, noise
    width = logits.shape[1] if ids is None else rows[0].engine.adapter.vocabulary
    sampled = [index for index, row in enumerate(rows) if row.request.sample]
    places = [(rows[index], len(rows[index].tokens) + levels[index]) for index in sampled]
    for index, vector in zip(sampled, position_noise(places, width, logits.device), strict=True):
        noise[index] = vector
    parts = [rules.warp(logits[run]) for rules, run in by_rules(rows)]
    return parts[0] if len(parts) == 1 else torch.cat(parts), noise


def chances_of(rows: Sequence[RequestState], levels: Sequence[int], logits: Tensor, ids: Tensor | None) -> Tensor:
    """From `logits` [n, drafted tokens]. Where the target samples, they are under the very noise that it will use.

    Each is for a token so many `levels` after its row's next one. `ids` maps a trimmed vocabulary to the target's.
    """
    scores, noise = _warped(rows, levels, logits.float(), ids)
    if sampled := {index: vector for index, vector in enumerate(noise) if vector is not None}:
        gumbel = torch.stack(list(sampled.values()))
        scores = scores.index_add(0, send(list(sampled), scores.device), gumbel if ids is None else gumbel[:, ids])
    return (scores * SHARPNESS).softmax(-1)


def likeliest(
    rows: Sequence[RequestState], level: int, logits: Tensor, ids: Tensor | None, count: int, natively: bool
) -> tuple[list[list[float]], list[list[int]]]:
    """The best `count` of `chances_of` in each row, and their tokens, with one read from the device."""
    levels, count = [level] * len(rows), min(count, logits.shape[1])
    if natively and logits.is_cpu:
        return drafter.likeliest(*_warped(rows, levels, logits.float(), ids), ids, SHARPNESS, count)
    best, columns = top(chances_of(rows, levels, logits, ids), count)
    return read_with_indices(best, columns if ids is None else ids[columns])

"""From a drafter's scores to the odds that the target chooses each token."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmdecode.core.state import RequestState, by_rules
from mmdecode.search.sampler import position_noise

SHARPNESS = 1.4  # a draft's best token is the target's choice more often than its probability says


def as_chosen(rows: Sequence[RequestState], levels: Sequence[int], logits: Tensor, ids: Tensor | None) -> Tensor:
    """`logits` [n, drafted tokens] as the sampler would compare them: warped, and with the very same noise.

    Each is for a token so many `levels` after its row's next one. `ids` maps a trimmed vocabulary to the target's.
    """
    if not any(row.request.sample for row in rows):
        return logits
    parts = []
    for rules, run in by_rules(rows):
        scores, first = logits[run], rows[run.start]
        if first.request.sample:
            places = [(row, len(row.tokens) + level) for row, level in zip(rows[run], levels[run], strict=True)]
            width = scores.shape[1] if ids is None else first.engine.adapter.vocabulary
            gumbel = position_noise(places, width, scores.device)
            scores = rules.warp(scores) + (gumbel if ids is None else gumbel.index_select(1, ids))
        parts.append(scores)
    return parts[0] if len(parts) == 1 else torch.cat(parts)

"""Scores that make an answer open with given tokens, for a guide that `overrules` the others."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mmdecode.core.host import send

Openings = Mapping[tuple[int, ...], float]  # the token sequences to choose from, each with a score


def dictated(scores: Tensor, tokens: Sequence[Sequence[int]], openings: Sequence[Openings]) -> Tensor:
    """`scores` [n, vocabulary], except where a position's `tokens` are on their way through one of its `openings`.

    There only that opening's next token is left, with the opening's score.
    """
    allowed = [_next_tokens(tuple(so_far), own) for so_far, own in zip(tokens, openings, strict=True)]
    if not any(allowed):
        return scores
    scores = scores.clone()
    for row, own in zip(scores, allowed, strict=True):
        if own:
            row.fill_(-torch.inf)
            row[send(list(own), row.device)] = send(list(own.values()), row.device).to(row)
    return scores


def _next_tokens(so_far: tuple[int, ...], openings: Openings) -> dict[int, float]:
    at = len(so_far)
    rising = sorted(openings, key=openings.__getitem__)  # so that a shared token ends up with the best score
    return {opening[at]: openings[opening] for opening in rising if len(opening) > at and opening[:at] == so_far}

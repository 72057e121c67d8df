"""Keeping scores to the tokens that the requests' constraints allow."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.core.state import RequestState


def ruled_out(row: RequestState, tokens: Sequence[int], width: int) -> NDArray[np.bool_]:
    """[width]: what may not follow `tokens` in this request."""
    mask = np.zeros(width, np.bool_)
    if row.request.params.constraint is None:
        return mask
    with row.catching():
        allowed = row.matcher.allowed(tokens)[:width]
        mask[:] = True  # a head may be wider than its tokenizer
        mask[: len(allowed)] = ~allowed
        mask[[token for token in row.request.end_tokens if 0 <= token < width]] = not row.matcher.is_whole(tokens)
    return mask


def is_constrained(rows: Iterable[RequestState]) -> bool:
    return any(row.request.params.constraint is not None for row in rows)


def within_constraints(logits: Tensor, rows: Sequence[RequestState], texts: Sequence[Sequence[int]]) -> Tensor:
    """`logits` [n, vocabulary] with -inf for what may not follow each row's text.

    When the logits processors ban all that a guide has left, they fall back on the best of these.
    """
    if not is_constrained(rows):
        return logits
    masks = [ruled_out(row, tokens, logits.shape[1]) for row, tokens in zip(rows, texts, strict=True)]
    return logits.masked_fill(send(np.stack(masks), logits.device), -torch.inf)

"""Scores from which no token can be chosen."""

import math

import torch
from torch import Tensor

from mmdecode.errors import MMDecodeError

NAN, ALL_BANNED = -1, -2  # stand in for a token, so that finding them takes no further read from the device


def read_tokens(tokens: Tensor, scores: Tensor) -> list[int]:
    """`tokens` [n] in one read, but `NAN` or `ALL_BANNED` where their `scores` [n, vocabulary] allow no choice."""
    ids, bests = torch.stack([tokens, scores.amax(-1).float()]).tolist()  # float32 is exact up to 16 million
    return [_flagged(int(id), best) for id, best in zip(ids, bests, strict=True)]


def _flagged(token: int, best_score: float) -> int:
    if math.isnan(best_score):
        return NAN
    return ALL_BANNED if best_score == -math.inf else token


def require_valid(tokens: Tensor, scores: Tensor) -> Tensor:
    """`tokens`, or an error; for a search that reads from the device anyway."""
    if (worst := min(read_tokens(tokens, scores))) < 0:
        raise no_token(nan=worst == NAN)
    return tokens


def no_token(nan: bool) -> MMDecodeError:
    if nan:
        return MMDecodeError(
            "The scores of the next token hold NaN. The weights may be damaged, the model may overflow in float16 "
            "(try bfloat16 or float32), or a method's settings may be too extreme."
        )
    return MMDecodeError(
        "Every token is banned at this point of the answer. Loosen the logits processors or guides, or the schema or "
        "regex if there is one."
    )

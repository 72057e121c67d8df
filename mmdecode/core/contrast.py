"""The arithmetic that guides share.

Each guide adds its own change to the scores that it is handed, and takes its cut-off from the model's own logits.
Guides therefore combine in any order, and the model's best token always survives.
"""

import math

import torch
from torch import Tensor


def plausible(scores: Tensor, logits: Tensor, beta: float | Tensor) -> Tensor:
    """`scores` on the tokens that are at least `beta` times as likely as the best under `logits`; -inf elsewhere."""
    margin = beta.log() if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
    return scores.masked_fill(logits < logits.amax(-1, keepdim=True) + margin, -torch.inf)


def contrast(scores: Tensor, logits: Tensor, branch: Tensor, alpha: float | Tensor, beta: float | Tensor) -> Tensor:
    """(1 + alpha) z - alpha z' on the plausible set. `alpha` and `beta` may be [n, 1]."""
    return plausible(scores + alpha * (logits - branch), logits, beta)


def nucleus(logits: Tensor, top_p: float, top_k: int) -> Tensor:
    """[n, vocabulary] mask of the fewest tokens that hold `top_p` of the whole probability, at most `top_k`."""
    probabilities, tokens = logits.softmax(-1).topk(min(top_k, logits.shape[-1]))
    inside = probabilities.cumsum(-1).roll(1, -1) < (top_p if top_p < 1 else math.inf)
    inside[:, 0] = True
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, tokens, inside)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """(KL(m | p) + KL(m | q)) / 2 with m = (p + q) / 2, from log-probabilities along the last axis.

    DoLa's and ReVisiT's code computes this as the Jensen-Shannon divergence, whose arguments are the other way round.
    """
    middle = torch.logaddexp(first, second) - math.log(2)
    return (middle.exp() * (middle - (first + second) / 2)).sum(-1)

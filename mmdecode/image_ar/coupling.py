"""Jacobi decoding by rejection sampling, which keeps the model's distribution but not the tokens of a seed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.drafts import Verification
from mmdecode.core.host import send
from mmdecode.core.scores import Pick
from mmdecode.image_ar.window import Refining, Window
from mmdecode.search.sampler import TreeSampler


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """[n] indices in proportion to `weights` [n, vocabulary], from `uniform` [n, 1]."""
    # A parallel sum can rise by rounding where the weight is 0, and such a token must never be drawn.
    totals = weights.cumsum(-1).masked_fill_(weights <= 0, 0)
    return (totals >= (uniform * totals.amax(-1, keepdim=True))).logical_and_(weights > 0).byte().argmax(-1)


def couple(drafts: Tensor, source: Tensor, target: Tensor, uniform: Tensor) -> Tensor:
    """Maximal coupling: turn `drafts` [n] from `source` into draws from `target`, changing as few as possible."""
    index = drafts[:, None]
    kept = uniform[:, :1] * source.gather(1, index) < target.gather(1, index)
    residual = (target - source).clamp_(min=0)
    residual = torch.where(residual.any(-1, keepdim=True), residual, target)  # rounding can leave it empty
    return torch.where(kept[:, 0], drafts, draw(residual, uniform[:, 1:]))


def _uniform(picks: Sequence[Pick], purpose: str, count: int, device: torch.device) -> Tensor:
    keys = [noise.derive(row.request.seed, purpose, row.position(node), row.stats.passes) for row, node in picks]
    return noise.uniform(keys, count, device)


class Coupling(TreeSampler):
    """Chooses each slot's token by coupling it with the slot's guess. The walk then ends at the first rejection."""

    def choose(self, picks: Sequence[Pick], scores: Tensor) -> Tensor:
        target = scores.softmax(-1)
        if greedy := [index for index, pick in enumerate(picks) if not pick.row.request.sample]:
            target[greedy] = torch.zeros_like(scores[greedy]).scatter_(1, scores[greedy].argmax(-1, True), 1.0)
        slots = [(Window.of(row), row.position(node)) for row, node in picks]
        # A first guess is certain, given the slots before it. A slot that has none is given token 0.
        fed = [row.tree.tokens[node + 1] if node + 1 < len(row.tree) else 0 for row, node in picks]
        drafts = send([window.tokens.get(at, new) for (window, at), new in zip(slots, fed, strict=True)], scores.device)
        certain = torch.zeros_like(target).scatter_(1, drafts[:, None], 1.0)
        source = torch.stack([window.sources.get(at, new) for (window, at), new in zip(slots, certain, strict=True)])
        # Accepted or not, a slot's token now follows the new distribution. Keeping the old one would bias it.
        for (window, position), distribution in zip(slots, target, strict=True):
            window.sources[position] = distribution
        return couple(drafts, source, target, _uniform(picks, "couple", 2, scores.device))


class Redrawing(Refining):
    """The original SJD: the slots after the first rejection are drawn afresh from their new distributions."""

    def improve(self, picks: Sequence[Pick], verdict: Verification) -> list[int]:
        if not verdict.choices(picks):
            return []
        sources = torch.stack([Window.of(row).sources[row.position(node)] for row, node in picks])
        return draw(sources, _uniform(picks, "redraw", 1, sources.device)).tolist()

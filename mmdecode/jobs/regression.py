"""A probe's logistic regression, and its scores on photos that it has not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from mmdecode.core.noise import derive
from mmdecode.utils.ranking import auroc

Mask = NDArray[np.bool_]

_ITERATIONS = 1000  # the authors stop at scikit-learn's 100, converged or not


def fit(logits: NDArray[np.float32], labels: Mask) -> tuple[NDArray[np.float32], float]:
    """Weights [vocabulary] and a bias, under an L2 penalty with C = 1."""
    # The bias is not penalised, so centring leaves the optimum where it is, and it is reached much sooner.
    mean = logits.mean(0)
    model = LogisticRegression(max_iter=_ITERATIONS).fit(logits - mean, labels)
    weights = model.coef_[0].astype(np.float32)
    return weights, float(model.intercept_[0] - weights.astype(np.float64) @ mean)


def split(photos: Sequence[set[bytes]], share: float, seed: int) -> tuple[Mask, Mask]:
    """The records to fit on, and those to score. One with photos on both sides is in neither."""
    shuffled = sorted(set[bytes]().union(*photos), key=lambda photo: derive(seed, photo))
    held = set(shuffled[: round(share * len(shuffled))])
    return np.array([own.isdisjoint(held) for own in photos]), np.array([bool(own) and own <= held for own in photos])


def held_out_scores(
    logits: NDArray[np.float32], labels: Mask, photos: Sequence[set[bytes]], share: float, seed: int
) -> dict[str, Any] | None:
    """`None` unless both sides of the split have both classes."""
    seen, unseen = split(photos, share, seed)
    if any(len(set(labels[side])) < 2 for side in (seen, unseen)):
        return None
    weights, bias = fit(logits[seen], labels[seen])
    margins, truth = logits[unseen] @ weights.astype(np.float64) + bias, labels[unseen]
    return {
        "records": len(truth),
        "photos": len(set[bytes]().union(*(own for own, is_unseen in zip(photos, unseen, strict=True) if is_unseen))),
        "accuracy": float(((margins >= 0) == truth).mean()),
        "auroc": auroc(margins, truth),
    }

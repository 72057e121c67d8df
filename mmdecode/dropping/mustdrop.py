import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Visual
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import check_cuts, portion, ratio_for, reachable, scaled
from mmdecode.dropping.places import Budgeted, narrow
from mmdecode.dropping.survey import Survey, check_encoder, embed, survey
from mmdecode.dropping.tokens import by_image, question, top
from mmdecode.dropping.windows import Windows

_USUAL_KEEP = 1 / 3
_THRESHOLD = 0.001  # the authors' gamma and alpha for 192 of 576 tokens


@dataclass(frozen=True)
class MustDrop(Budgeted):
    """Drop in three stages: merge look-alike patches, cut by the question's attention, then trim the cache.

    Liu et al., 2024, arXiv 2411.10803. It cuts before `layers`. `gamma` and `alpha` are the paper's thresholds,
    which suit 576 tokens only; without them or `keep`, it keeps a third. Meeting a fixed budget is our addition.
    Where the connector needs the whole grid, windows of 2 by 2 tokens merge after it, which saves the encoder nothing.
    """

    keep: float | None = None
    layers: tuple[int, ...] | None = None
    gamma: float | None = None
    alpha: float | None = None
    similarity: float = 0.8
    key_share: float = 0.08
    renumber: bool = True

    natives = ("gamma", "alpha")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cuts(self, self.layers)
        checks.share(self, "gamma", optional=True)
        checks.share(self, "alpha", optional=True)
        checks.number(self, "similarity", -1, 1)
        checks.number(self, "key_share", high=1)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_encoder(self, adapter)
        check_cuts(self, self.layers, adapter.depth)

    def steer(self, segment: Segment) -> Iterator[int]:
        depth = segment.depth
        has_thresholds = self.gamma is not None or self.alpha is not None
        keep = None if has_thresholds else self.keep or _USUAL_KEEP
        totals, salience = self._merge(segment, keep or 0)
        self.require_question(segment)
        images = by_image(segment.layout)
        most_salient = [own[top(salience[own], math.ceil(self.key_share * len(own)))] for own in images.values()]
        key_set = segment.layout.origin[torch.cat(most_salient)]

        cuts = self.layers or scaled((3, 7, 11, 15), depth)
        if keep is not None:
            # What merging has saved is not asked of the cuts.
            shares = {image: keep * totals[image] / len(own) for image, own in images.items()}
            cuts = reachable(cuts, depth, min(shares.values()))
            ratios = {image: ratio_for(cuts, depth, share, len(images[image])) for image, share in shares.items()}

        def count(step: int, image: int, scores: Tensor) -> int:
            if keep is None:
                return max(1, int((scores >= 1).sum()))
            return portion(ratios[image] ** step, len(images[image]))

        yield from narrow(segment, cuts, partial(self._score, key_set), count, self.renumber)

        segment.budgeted = segment.computed
        for layer in range(max(0, cuts[0] - 1), cuts[-1]):
            survived = torch.isin(segment.layouts[layer].origin, segment.layout.origin)
            segment.evict(layer, survived.nonzero()[:, 0])

    def _merge(self, segment: Segment, floor: float) -> tuple[dict[int, int], Tensor]:
        """The first stage. Returns how many tokens each image had, and the salience [T] of what is left."""
        row, adapter = segment.row, VisionAdapter.of(segment.row.engine.adapter)
        if adapter.per_patch and segment.prompt is not None:
            windows = Windows(3, self.similarity, floor)

            def merged(visual: Visual) -> Survey:
                return row.recall(lambda: (windows, visual.key), partial(windows.in_encoder, adapter, visual))

            surveys, salience, _ = embed(segment, merged)
            markers = [int((~seen.features.boxes.any(1)).sum()) for seen in surveys]
            totals = {image: visual.tokens - markers[image] for image, visual in enumerate(segment.prompt.images)}
        else:
            _, salience, _ = embed(segment, partial(survey, row, -1))
            totals = {image: len(own) for image, own in by_image(segment.layout).items()}
            salience = Windows(2, self.similarity, floor).after_connector(segment, salience, self.renumber)
        return totals, salience

    def _score(self, key_set: Tensor, segment: Segment) -> Tensor:
        """Below 1 for exactly the tokens that the paper's two thresholds drop, and highest in the key set."""
        layout = segment.layout
        attention = segment.attention(question(layout))
        summed, peak = torch.stack([attention.sum(0), attention.amax(0)]).cpu().double()
        for own in by_image(layout).values():
            summed[own] /= summed[own].sum().clamp(min=1e-300)
        scores = torch.maximum(summed / (self.gamma or _THRESHOLD), peak / (self.alpha or _THRESHOLD))
        return scores + torch.isin(layout.origin, key_set) * (scores[layout.visual].max() + 1)

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.model import Adapter
from mmdecode.core.state import Segment
from mmdecode.dropping.places import Budgeted
from mmdecode.dropping.survey import check_encoder, embed, survey
from mmdecode.dropping.tokens import allot, group_means, overwrite, survivors, top

Summary = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]  # `summarise` for one tile, given only its values

_DOMINANT, _CONTEXTUAL, _TOKENS = 54, 10, 576  # the paper's smallest setting


def summarise(
    values: Tensor, salience: Tensor, keys: Tensor, dominant: int, contextual: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The dominant tokens, the anchors among the others, and each anchor's value plus the mean of its members'."""
    chosen = top(salience, dominant).sort().values
    others = torch.ones(len(salience), dtype=torch.bool).index_fill_(0, chosen, False).nonzero()[:, 0]
    anchors = others[:: max(1, len(others) // max(1, contextual))][:contextual]
    if not len(anchors):
        return chosen, anchors, values[:0]
    members, units = others[~torch.isin(others, anchors)], F.normalize(keys, dim=1)
    means = group_means(values[members], (units[members] @ units[anchors].T).argmax(1), len(anchors))
    return chosen, anchors, values[anchors] + means.to(values)


@dataclass(frozen=True)
class VisionZip(Budgeted):
    """Keep the tokens that the vision encoder attends to most, and fold the rest into a few context tokens.

    Yang et al., CVPR 2025, arXiv 2412.04467. `dominant` and `contextual` are counts per tile; without them or `keep`,
    it keeps a ninth, split as the paper's 54 and 10. Where the connector needs the whole grid, it works after the
    connector and leaves tokens in their places.
    """

    keep: float | None = None
    dominant: int | None = None
    contextual: int | None = None

    natives = ("dominant", "contextual")
    before_decoder = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(self, "dominant", optional=True)
        checks.number(self, "contextual", whole=True, optional=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_encoder(self, adapter)

    def _counts(self, segment: Segment) -> Iterator[tuple[Tensor, int, int]]:
        """Each tile's tokens, and how many dominant and contextual ones it gets."""
        if self.dominant is None and self.contextual is None:
            for own, count in allot(segment.layout, self.keep or (_DOMINANT + _CONTEXTUAL) / _TOKENS, per_tile=True):
                contextual = round(count * _CONTEXTUAL / (_DOMINANT + _CONTEXTUAL))
                yield own, count - contextual, contextual
        else:
            for own, count in allot(segment.layout, 1, per_tile=True):
                dominant = min(count, self.dominant or _DOMINANT)
                yield own, dominant, min(count - dominant, _CONTEXTUAL if self.contextual is None else self.contextual)

    def steer(self, segment: Segment) -> Iterator[int]:
        adapter = VisionAdapter.of(segment.row.engine.adapter)
        surveys, salience, keys = embed(segment, partial(survey, segment.row, adapter.feature_layer))
        kept = []
        for own, dominant, contextual in self._counts(segment):
            summary = partial(summarise, salience=salience[own], keys=keys[own], contextual=contextual)
            seen = surveys[int(segment.layout.image[own[0]])] if surveys else None
            if seen is None or seen.states is None:
                kept.append(_after_connector(segment, own, partial(summary, dominant=dominant)))
            else:
                # The class token counts among the dominant, unless the model passes it on anyway.
                cls = int(adapter.has_cls and len(seen.features.embeds) == len(own) and dominant > 1)
                kept.append(
                    _before_connector(segment, own, partial(summary, dominant=dominant - cls), seen.states, cls)
                )
        segment.keep(survivors(segment.layout, kept), renumber=True)
        yield from ()


def _after_connector(segment: Segment, own: Tensor, summary: Summary) -> Tensor:
    """Put a tile's context tokens in their anchors' places. Returns the tokens that stay."""
    prefix = segment.prefix
    chosen, anchors, context = summary(prefix.embeds[own])
    additions = None if prefix.additions is None else summary(prefix.additions[own])[2]
    overwrite(segment, own[anchors], context, prefix.layout.boxes[own[anchors]], additions)
    return own[torch.cat([chosen, anchors])]


def _before_connector(segment: Segment, own: Tensor, summary: Summary, states: Tensor, cls: int) -> Tensor:
    """Fill a tile's first places in the paper's order: `cls` class tokens, the dominant, the context. Returns them."""
    prefix = segment.prefix
    chosen, anchors, context = summary(states[-len(own) :])
    adapter = VisionAdapter.of(segment.row.engine.adapter)
    fresh = adapter.project(torch.cat([states[:cls], context])).to(prefix.embeds)
    embeds = torch.cat([fresh[:cls], prefix.embeds[own[chosen]], fresh[cls:]])
    boxes = torch.cat([torch.zeros(cls, 4), prefix.layout.boxes[own[chosen]], prefix.layout.boxes[own[anchors]]])
    slots = own[: len(boxes)]
    overwrite(segment, slots, embeds, boxes)
    return slots

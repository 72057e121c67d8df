from dataclasses import dataclass

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.host import send
from mmdecode.core.state import Segment
from mmdecode.dropping.places import InCache
from mmdecode.dropping.tokens import top

_PROBES = 64  # queries at the end of the prompt, and as many again from the rest


@dataclass(frozen=True)
class ZipVL(InCache):
    """Give each layer's cache the fewest visual tokens that hold a share `tau` of its attention to the image.

    After He et al., arXiv 2410.08584, for which we found no code. Ours: it only evicts, with no sparse prefill; text
    always stays; the earlier probes are evenly spaced; and `keep` finds the `tau` that meets it. Without `keep`
    or `tau`, `tau` is 0.975.
    """

    keep: float | None = None
    tau: float | None = None

    natives = ("tau",)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.share(self, "tau", optional=True)

    def weigh(self, segment: Segment) -> Tensor:
        """[2, T]: the attention that a token receives from the probes, in all and per probe that can see it."""
        length = len(segment.layout)
        early = max(0, length - _PROBES)
        probes = torch.cat([torch.arange(_PROBES) * early // _PROBES, torch.arange(early, length)]).unique()
        received = segment.attention(probes).sum(0)
        viewers = len(probes) - torch.searchsorted(probes, torch.arange(length))
        return torch.stack([received, received / send(viewers, received.device)])

    def choose(self, weights: Tensor) -> list[Tensor]:
        received, normalised = weights.double().unbind(1)
        ranked = received.sort(1, descending=True).values
        # A layer needs its r-th token if tau exceeds the share that the better ones hold, so always its first.
        ahead = (ranked.cumsum(1) - ranked) / ranked.sum(1, keepdim=True).clamp(min=1e-300)
        if self.keep is None:
            counts = (ahead < (self.tau or 0.975)).sum(1)
        else:
            layers = len(ahead)
            needed = top(-ahead.T.flatten(), max(layers, round(self.keep * ahead.numel())))
            counts = (needed % layers).bincount(minlength=layers)
        return [top(layer, count) for layer, count in zip(normalised, counts.tolist(), strict=True)]

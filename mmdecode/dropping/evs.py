import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.state import Segment
from mmdecode.dropping.frames import ForVideo, branch_videos, frame_tokens, keep_only
from mmdecode.dropping.places import Budgeted
from mmdecode.dropping.tokens import top


def most_changed(frames: Tensor, keep: float) -> Tensor:
    """Indices into the flattened `frames` [T, P, d]: all of the first frame, then those least like the frame before."""
    count, size = frames.shape[:2]
    change = 1 - F.cosine_similarity(frames[1:].float(), frames[:-1].float(), dim=2).cpu()
    scores = torch.cat([torch.full((size,), torch.inf), change.flatten()])
    return top(scores, max(size, math.floor(count * size * keep + 1e-9)))


@dataclass(frozen=True)
class EVS(ForVideo, Budgeted):
    """Efficient Video Sampling: keep the visual tokens that differ most from their place in the frame before.

    Bagrov et al., 2025, arXiv 2510.14624. `keep` is one minus the paper's rate, and counts over the whole video. The
    first frame always stays whole, so at a quarter, a video of four frames or fewer keeps nothing else.
    """

    keep: float = 0.25
    renumber: bool = True

    before_decoder = True

    def steer(self, segment: Segment) -> Iterator[int]:
        videos = list(frame_tokens(segment, branch_videos(segment)))
        chosen = [own.flatten()[most_changed(segment.prefix.embeds[own], self.keep)] for own in videos]
        keep_only(segment, videos, chosen, self.renumber)
        yield from ()

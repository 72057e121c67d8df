import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.model import Adapter
from mmdecode.core.state import Segment
from mmdecode.dropping.frames import ForVideo, branch_videos, frame_tokens, keep_only
from mmdecode.dropping.places import Budgeted
from mmdecode.dropping.survey import check_encoder, embed, survey
from mmdecode.dropping.tokens import group_means, overwrite, top

_NEIGHBOURS = 4  # over which a token's density is taken, itself included


def scenes(frames: Tensor, least: int, similarity: float) -> list[range]:
    """Runs of `frames` [T, d], cut at the `least - 1` largest changes and wherever neighbours are less alike."""
    alike = F.cosine_similarity(frames[1:], frames[:-1], dim=1).cpu()
    is_cut = (alike < similarity).index_fill_(0, top(-alike, least - 1), True)
    return [range(*ends) for ends in pairwise([0, *(is_cut.nonzero()[:, 0] + 1).tolist(), len(frames)])]


def density_peaks(tokens: Tensor, count: int) -> Tensor:
    """The `count` of `tokens` [n, d] that are both dense and far from any denser one. Of equals, the earlier wins."""
    # The quicker way through a matrix product would put equal tokens at a distance from each other.
    distances = torch.cdist(tokens, tokens, compute_mode="donot_use_mm_for_euclid_dist").cpu() / tokens.shape[1] ** 0.5
    crowding = distances.topk(min(_NEIGHBOURS, len(tokens)), largest=False).values.square().mean(1)
    ranks = top(-crowding, len(tokens)).argsort()
    to_denser = distances.masked_fill(ranks[None] >= ranks[:, None], distances.max()).amin(1)
    # The density is exp(-crowding), which is 0 in float32 for the large embeddings of some models.
    return top(to_denser.log() - crowding, count)


def nearest_anchors(tokens: Tensor, anchors: Tensor) -> Tensor:
    """For each of `tokens` [n, d], which of those at `anchors` it is most like. An anchor belongs to itself."""
    units = F.normalize(tokens, dim=1)
    return (units @ units[anchors].T).argmax(1).cpu().index_put_((anchors,), torch.arange(len(anchors)))


def blend(values: Tensor, anchors: Tensor, groups: Tensor, beta: float) -> Tensor:
    """Each anchor, moved towards the mean of its group."""
    return beta * values[anchors].float() + (1 - beta) * group_means(values, groups, len(anchors))


@dataclass(frozen=True)
class FastVID(ForVideo, Budgeted):
    """Keep each frame's most attended tokens, and merge the rest of each scene into a few anchors.

    Shen et al., NeurIPS 2025, arXiv 2503.11187. A video is cut into at least `segments` scenes, and wherever two frames
    are less alike than `similarity`. `context` is the anchors' share of the budget, every `stride`-th frame has some,
    and an anchor keeps `beta` of itself. As in the authors' variant for Qwen, frames are compared by their mean
    embedding; ranking tokens by the attention that they receive in the encoder is our own choice.
    """

    keep: float = 0.1
    segments: int = 8
    similarity: float = 0.84
    context: float = 0.4
    stride: int = 4
    beta: float = 0.6

    before_decoder = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count(self, "segments")
        checks.count(self, "stride")
        checks.number(self, "similarity", -1, 1)
        checks.number(self, "context", high=1)
        checks.number(self, "beta", high=1)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        check_encoder(self, adapter)

    def steer(self, segment: Segment) -> Iterator[int]:
        if not (listed := branch_videos(segment)):
            return
        layer = VisionAdapter.of(segment.row.engine.adapter).feature_layer
        _, salience, _ = embed(segment, partial(survey, segment.row, layer))
        videos = list(frame_tokens(segment, listed))
        chosen = [self.reduce(segment, tokens, salience[tokens]) for tokens in videos]
        keep_only(segment, videos, chosen, renumber=False)
        yield from ()

    def reduce(self, segment: Segment, tokens: Tensor, salience: Tensor) -> Tensor:
        """Those of a video's `tokens` [T, P] that stay. Its anchors are overwritten in the segment."""
        budget = max(1, math.floor(self.keep * tokens.shape[1] + 1e-9))
        contextual = math.floor(self.context * budget + 1e-9)
        ranked = tokens.gather(1, salience.argsort(dim=1, descending=True, stable=True))
        salient, rest = ranked[:, : budget - contextual], ranked[:, budget - contextual :].sort(1).values
        if not contextual:
            return salient.flatten()

        prefix = segment.prefix
        cuts = scenes(prefix.embeds[tokens].float().mean(1), self.segments, self.similarity)
        merges = [merge for scene in cuts for merge in self._merges(prefix.embeds, rest[scene], contextual)]

        def merged(values: Tensor) -> Tensor:
            return torch.cat([blend(values[pool], anchors, groups, self.beta) for pool, anchors, groups in merges])

        slots = torch.cat([pool[anchors] for pool, anchors, _ in merges])
        additions = None if prefix.additions is None else merged(prefix.additions)
        overwrite(segment, slots, merged(prefix.embeds), prefix.layout.boxes[slots], additions)
        return torch.cat([salient.flatten(), slots])

    def _merges(self, embeds: Tensor, rest: Tensor, contextual: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each anchor frame of a scene: the scene's `rest` [L, n] flattened, its anchors, and each one's group."""
        length, size = rest.shape
        frames = range(length - 1, -1, -self.stride)
        count = min(size, contextual * length // len(frames))
        vectors = embeds[rest].float()
        for frame in frames:
            anchors = frame * size + density_peaks(vectors[frame], count)
            yield rest.flatten(), anchors, nearest_anchors(vectors.flatten(0, 1), anchors)

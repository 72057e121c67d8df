from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.state import Segment
from mmdecode.dropping.budget import spread
from mmdecode.dropping.places import BeforeDecoder

_MOST_AT_ONCE = 4096  # tokens; a larger image is taken in runs, to bound the table of distances


def diverse(vectors: Tensor, count: int) -> Tensor:
    """Greedy max-min selection by cosine distance, starting from the most isolated vector."""
    units = F.normalize(vectors.float(), dim=1)
    # The steps are tiny and sequential, so they run on the host.
    distances = (1 - units @ units.T).cpu().numpy()
    np.fill_diagonal(distances, np.inf)
    chosen, nearest = [int(distances.min(1).argmax())], np.full(len(units), np.inf, np.float32)
    while len(chosen) < count:
        np.minimum(nearest, distances[chosen[-1]], out=nearest)
        nearest[chosen[-1]] = -np.inf
        chosen.append(int(nearest.argmax()))
    return torch.tensor(chosen)[:count]


@dataclass(frozen=True)
class DivPrune(BeforeDecoder):
    """Keep the visual tokens that differ most from each other, before the decoder.

    Alvar et al., CVPR 2025, arXiv 2503.02175.
    """

    keep: float = 0.098
    renumber: bool = True

    def choose(self, segment: Segment, own: Tensor, count: int) -> Tensor:
        runs = own.tensor_split(-(-len(own) // _MOST_AT_ONCE))
        counts = spread(count, [len(run) for run in runs])
        return torch.cat([run[diverse(segment.prefix.embeds[run], n)] for run, n in zip(runs, counts, strict=True)])

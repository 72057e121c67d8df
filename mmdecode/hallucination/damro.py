from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmdecode.adapters.features import Features
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import EmbeddedPrompt, Visual
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError


@dataclass(frozen=True)
class DAMRO(Guide):
    """Contrast with a prompt that holds only the image's outliers: the tokens that the encoder attends to most.

    Gong et al., EMNLP 2024, arXiv 2410.04514. As in the authors' code, patches are ranked by the product of the class
    token's query with their keys, across all heads at once. SigLIP and Qwen encoders have no class token, so there
    tokens are ranked by the attention that their patches receive, which is our own variant.
    """

    alpha: float = 2.0
    beta: float = 0.1
    top_k: int = 10

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.count(self, "top_k")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if not VisionAdapter.of(adapter).inspectable:
            raise UnsupportedError("DAMRO needs the vision encoder's attention, which this family hides. VCD does not.")

    def branches(self, row: RequestState) -> list[EmbeddedPrompt]:
        adapter, images = VisionAdapter.of(row.engine.adapter), row.prompt.images
        ranked = [row.recall(partial(_key, visual), partial(_ranked, adapter, visual)) for visual in images]
        whole = adapter.merge(row.prompt, [features for features, _ in ranked])
        row.prefills[0].prefix = whole  # saves the main branch encoding its images again

        # Each image's outliers move to its first slots, the most attended first, and its other slots go.
        order = torch.arange(len(whole))
        kept = ~adapter.is_placeholder(whole.layout.ids)
        slots = order[~kept].split([visual.tokens for visual in images])
        for own, (_, ranks) in zip(slots, ranked, strict=False):
            outliers = own[ranks[: self.top_k]]
            first_slots = own[: len(outliers)]
            order[first_slots] = outliers
            kept[first_slots] = True
        return [whole.select(order[kept], renumber=True)]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        return contrast(scores, evidence.logits, evidence.branches[0], self.alpha, self.beta)


def _key(visual: Visual) -> tuple[str, bytes]:
    return ("damro", visual.key)


def _ranked(adapter: VisionAdapter, visual: Visual) -> tuple[Features, Tensor]:
    """The encoded image, and the indices of its visual tokens from the most attended to the least."""
    pieces, weights = [], []
    for piece in adapter.pieces(visual):
        seen = adapter.inspect(piece, [adapter.feature_layer])
        layer = seen.layers[adapter.feature_layer]
        if adapter.has_cls:
            patches = torch.einsum("chs,chps->cp", layer.queries[:, :, 0].float(), layer.keys.float())
        else:
            patches = layer.attention(has_cls=False)
        pieces.append(seen.features)
        weights.append(seen.per_token(patches))
    features = adapter.join(visual, pieces)
    ranks = torch.cat(weights).cpu().argsort(descending=True, stable=True)
    return features, ranks[features.boxes[ranks].any(1)]

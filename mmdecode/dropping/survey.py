"""What the vision encoder makes of each token, for droppers that ask it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.features import Features
from mmdecode.adapters.inspection import Inspection
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Visual
from mmdecode.core.state import RequestState, Segment
from mmdecode.dropping.tokens import by_image
from mmdecode.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class Survey:
    """An encoded image, with one encoder layer's view of its N tokens."""

    features: Features
    salience: Tensor  # [N] on the CPU: attention from the class token, or else from all patches
    keys: Tensor  # [N, size] on the CPU, averaged over heads and summed over the token's patches
    states: Tensor | None = None  # [P, width], where the adapter can `project` them

    @classmethod
    def of(cls, adapter: VisionAdapter, seen: Inspection) -> "Survey":
        (glimpse,) = seen.layers.values()
        salience, keys = seen.per_token(glimpse.attention(adapter.has_cls)), seen.per_token(glimpse.keys.mean(1))
        return cls(seen.features, salience.cpu(), keys.cpu(), glimpse.states[0] if adapter.per_patch else None)


def check_encoder(method: Method, adapter: Adapter) -> None:
    if not VisionAdapter.of(adapter).inspectable:
        raise UnsupportedError(
            f"{method.name} reads the vision encoder's attention, which is not available for this model. "
            "DivPrune, FastV and PyramidDrop work on it."
        )


def survey(row: RequestState, layer: int, visual: Visual) -> Survey:
    adapter = VisionAdapter.of(row.engine.adapter)

    def make() -> Survey:
        if (pieces := adapter.pieces(visual)) == [visual]:
            return Survey.of(adapter, adapter.inspect(visual, [layer], memory=row.engine.memory))
        parts = list(map(partial(survey, row, layer), pieces))
        features = adapter.join(visual, [part.features for part in parts])
        salience, keys = torch.cat([part.salience for part in parts]), torch.cat([part.keys for part in parts])
        markers = len(features.embeds) - len(salience)  # that joining has put at the end
        return Survey(features, F.pad(salience, (0, markers)), F.pad(keys, (0, 0, 0, markers)))

    return row.recall(lambda: ("survey", visual.key, layer), make)


def embed(segment: Segment, look: Callable[[Visual], Survey]) -> tuple[list[Survey], Tensor, Tensor]:
    """Make the segment's prefix from surveys. Returns them, and their salience [T] and keys [T, size] in its order.

    A branch that a guide built from embeddings has no encoder behind it: their norms and directions stand in.
    """
    if segment.prompt is None:
        embeds = segment.prefix.embeds.float().cpu()
        return [], embeds.norm(dim=1), embeds
    adapter = VisionAdapter.of(segment.row.engine.adapter)
    surveys = [look(visual) for visual in adapter.with_progress(segment.prompt)]
    segment.prefix = adapter.merge(segment.prompt, [seen.features for seen in surveys])
    salience, keys = torch.zeros(len(segment.prefix)), torch.zeros(len(segment.prefix), surveys[0].keys.shape[1])
    for image, own in by_image(segment.layout).items():
        shown = surveys[image].features.boxes.any(1)
        salience[own], keys[own] = surveys[image].salience[shown], surveys[image].keys[shown]
    return surveys, salience, keys

"""MustDrop's first stage: windows of look-alike neighbours become one token each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.features import grid
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual
from mmdecode.core.state import Segment
from mmdecode.dropping.survey import Survey
from mmdecode.dropping.tokens import average, by_image, by_tile, shape, survivors, top


@dataclass(frozen=True)
class Windows:
    side: int
    threshold: float  # of the mean cosine similarity over a window's distinct pairs
    floor: float  # the share of an image's tokens that must be left

    def find(self, vectors: Tensor, boxes: Tensor, tiles: Sequence[Tensor]) -> Tensor:
        """[windows, side * side]: the tokens of one image's windows to merge, most alike first."""
        side, size, windows = self.side, self.side**2, []
        for own in tiles:
            rows, columns = shape(boxes[own])
            whole = own.view(rows, columns)[: rows - rows % side, : columns - columns % side]
            windows.append(whole.reshape(rows // side, side, columns // side, side).transpose(1, 2).reshape(-1, size))
        members, total = torch.cat(windows), sum(map(len, tiles))
        # The squared length of a sum of unit vectors is the sum of all their cosines.
        cosines = F.normalize(vectors[members].float(), dim=2).sum(1).square().sum(1).cpu()
        alike = (cosines - size) / (size * (size - 1))
        most = (total - math.ceil(self.floor * total)) // (size - 1)
        return members[top(alike, min(most, int((alike >= self.threshold).sum())))]

    def in_encoder(self, adapter: VisionAdapter, visual: Visual) -> Survey:
        """Merge after the encoder's first layer, so that its other layers have less to do."""
        boxes = []

        def rewrite(states: Tensor) -> Tensor:
            cls = int(adapter.has_cls)
            head, patches = states[0, :cls], states[0, cls:]
            side = math.isqrt(len(patches))
            cells = grid(side, side)
            every = torch.arange(len(patches))
            members = self.find(patches, cells, [every])
            rest = every[~torch.isin(every, members)]
            corners = torch.cat([cells[members[:, 0], :2], cells[members[:, -1], 2:]], 1)
            boxes.extend([torch.zeros(len(head), 4), corners, cells[rest]])
            return torch.cat([head, patches[members].mean(1), patches[rest]])[None]

        seen = adapter.inspect(visual, [-1], rewrite)
        features = replace(seen.features, boxes=torch.cat(boxes)[-len(seen.features.embeds) :])
        return replace(Survey.of(adapter, seen), features=features, states=None)

    def after_connector(self, segment: Segment, salience: Tensor, renumber: bool) -> Tensor:
        """The same on the decoder's inputs. Returns the salience of the tokens that are left."""
        layout, kept, salience = segment.layout, [], salience.clone()
        for own in by_image(layout).values():
            members = self.find(segment.prefix.embeds, layout.boxes, by_tile(layout, own))
            kept.append(own[~torch.isin(own, members)])
            if len(members):
                groups = torch.arange(len(members)).repeat_interleave(members.shape[1])
                kept.append(average(segment, members.flatten(), groups))
                salience[kept[-1]] = salience[members].sum(1)
        index = survivors(layout, kept)
        segment.keep(index, renumber)
        return salience[index]

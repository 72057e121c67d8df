"""InternVL. An image is a grid of tiles followed by an overview, with nothing between them.

A frame is one tile, after its number in words.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.features import Features
from mmdecode.adapters.tiles import TiledAdapter, merged_patches, stitch
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.errors import require

_GLANCE = 16  # pixels a side at which tiles are compared with their overview


class InternVL(TiledAdapter):
    model_types = ("internvl",)
    margins = (1, 1)
    reads_video = True
    stacks_videos = True
    frame_labels = (re.compile(r"Frame1: $"), re.compile(r"\nFrame\d+: "))

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.scale = round(1 / model.config.downsample_ratio)  # patches along a token's side

    def fit(self, image: Image, max_side: int | None) -> tuple[Image, dict[str, Any]]:
        # The processor picks a grid by the image's shape, so a small image would still be blown up to many tiles.
        source = self.processor.image_processor
        most = math.ceil(max_side / source.size["height"]) ** 2 if max_side else source.max_patches
        return super().fit(image, max_side)[0], {"crop_to_patches": True, "max_patches": min(most, source.max_patches)}

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        runs = [len(list(run)) for row in rows for token, run in groupby(row) if token == self.image_token]
        pixels = inputs["pixel_values"]
        per_tile = max(1, sum(runs) // max(1, len(pixels)))
        counts = [run // per_tile for run in runs]
        require(all(counts) and sum(counts) == len(pixels), "The prompt's placeholders do not match pixel_values.")
        for tiles, tokens in zip(pixels.split(counts), runs, strict=True):
            yield Visual(tiles, tokens, {"columns": _columns(tiles)})

    def encode(self, visual: Visual) -> Features:
        embeds = self.model.model.get_image_features(self.pixels(visual, self.encoder), return_dict=True).pooler_output
        return Features.of_tiles(embeds, self.tiling(visual), range(len(embeds)))

    @property
    def frame_tokens(self) -> int:
        return int(self.model.config.image_seq_length)

    def shortened(self, prompt: Prompt, video: range, dropped: Sequence[int]) -> Prompt:
        """The frames that stay are numbered anew, since the model has only ever seen 1, 2, 3."""
        ids = super().shortened(prompt, video, video[-len(dropped) :]).ids
        return replace(super().shortened(prompt, video, dropped), ids=ids)

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return F.pad(merged_patches(len(visual.pixels), tokens, self.scale), (1, 0), value=-1)


def _columns(pixels: Tensor) -> int:
    """The processor does not say how it laid the tiles out: take the grid that looks most like the overview."""
    glances = F.adaptive_avg_pool2d(pixels.float(), _GLANCE).cpu()
    tiles, whole = glances[:-1], glances[-1]

    def difference(columns: int) -> float:
        return float((F.adaptive_avg_pool2d(stitch(tiles, columns), _GLANCE) - whole).square().sum())

    return min((count for count in range(1, len(tiles) + 1) if len(tiles) % count == 0), key=difference, default=1)

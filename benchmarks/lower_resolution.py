"""The other way to fewer patches, as a control for `PatchMerge`: SmolVLM's encoder on a smaller picture."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.features import Features
from mmdecode.adapters.idefics3 import Idefics3
from mmdecode.core.prompt import Visual


def _resized(states: Tensor, side: int) -> Tensor:
    """[tiles, patches, width] on a square grid of another side."""
    grid = states.transpose(1, 2).unflatten(2, (round(states.shape[1] ** 0.5), -1))
    return F.interpolate(grid, (side, side), mode="bilinear").flatten(2).transpose(1, 2).contiguous()


class LowerResolution(Idefics3):
    """Positions are interpolated down, and the final states up again, so the decoder sees as many tokens as ever."""

    side = 416  # pixels

    def encode(self, visual: Visual) -> Features:
        encoder, present = self.encoder, self._present(visual)
        pixels = self.pixels(replace(visual, pixels=visual.pixels[present]), encoder)
        small = F.interpolate(pixels, (self.side, self.side), mode="bicubic", antialias=True)
        patches = encoder.embeddings.patch_embedding(small)
        positions = _resized(encoder.embeddings.position_embedding.weight[None], patches.shape[2])
        states = encoder.encoder(positions + patches.flatten(2).transpose(1, 2)).last_hidden_state
        states = encoder.post_layernorm(_resized(states, pixels.shape[2] // encoder.patch_size))
        return Features.of_tiles(self.model.model.connector(states), self.tiling(visual), present)

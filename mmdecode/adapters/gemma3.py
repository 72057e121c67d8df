"""Gemma 3. The tokens of one image see each other in both directions; most layers have a sliding window."""

from dataclasses import replace

from torch import Tensor

from mmdecode.adapters.square import SquareAdapter
from mmdecode.adapters.tiles import merged_patches
from mmdecode.core.prompt import Layout, Prompt, Visual


class Gemma3(SquareAdapter):
    model_types = ("gemma3",)
    inputs = ("pixel_values", "token_type_ids")
    margins = (1, 1)

    def arrange(self, layout: Layout, prompt: Prompt) -> Layout:
        return replace(layout, blocks=layout.image + 1)

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return merged_patches(1, tokens, self.model.model.multi_modal_projector.kernel_size)

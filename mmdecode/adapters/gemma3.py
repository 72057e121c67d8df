"""Gemma 3. The tokens of one image see each other in both directions; most layers have a sliding window."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.square import SquareAdapter
from mmdecode.adapters.tiles import merged_patches
from mmdecode.core.host import send
from mmdecode.core.model import Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt, Visual
from mmdecode.runner.layer_spec import NeedsOwnForward


class Gemma3(SquareAdapter):
    model_types = ("gemma3",)
    inputs = ("pixel_values", "token_type_ids")
    margins = (1, 1)

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        window = self.decoder.config.sliding_window
        if window and window < self.model.config.mm_tokens_per_image and not compat.gemma_windows_cut_images():
            raise NeedsOwnForward("its images reach past its sliding window in this release of transformers")
        return super().runtime(name, compile)

    def arrange(self, layout: Layout, prompt: Prompt) -> Layout:
        return replace(layout, blocks=layout.image + 1)

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        inputs = super().forward_inputs(piece)
        if len(piece.layout.visual):
            inputs["token_type_ids"] = send(piece.layout.blocks.clamp(max=1)[None], self.device)
        return inputs

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return merged_patches(1, tokens, self.model.model.multi_modal_projector.kernel_size)

"""Granite 4 Vision: LLaVA-NeXT's tiles, at a lower resolution.

Its placeholders start as zeros. Each of several projectors adds its view of the image before one of the layers.
"""

from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.deepstack import DeepstackAdapter
from mmdecode.adapters.features import Features
from mmdecode.adapters.llava_next import LlavaNext
from mmdecode.core.host import send
from mmdecode.core.prompt import EmbeddedPrompt


class Granite4Vision(DeepstackAdapter, LlavaNext):
    model_types = ("granite4_vision",)

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.side = int(self.patch_side * Fraction(model.config.downsample_rate))

    @property
    def feature_states(self) -> list[int]:
        config = self.model.config
        return [*(state for state, _ in config.deepstack_layer_map), config.spatial_vision_layer]

    def decoder_inputs(self, output: Any) -> tuple[Tensor, Tensor | None]:
        views = {layer: own[0] for layer, own in output.deepstack_features if layer < self.depth}
        zeros = torch.zeros_like(output.deepstack_features[0][1][0])
        first, *later = (views.get(layer, zeros) for layer in range(max(views, default=0) + 1))
        return first, torch.stack(later, 1) if later else None

    def scaled(self, features: Features) -> Features:
        """They are added after the multiplication."""
        return features

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        inputs = super().forward_inputs(piece)
        slots = send((piece.layout.ids == self.image_token).nonzero()[:, 0], self.device)
        if len(slots):
            later = () if piece.additions is None else piece.additions[slots].unbind(1)
            views = [(layer, [view]) for layer, view in enumerate([piece.embeds[slots], *later])]
            inputs |= compat.encoded_inputs(self.model, SimpleNamespace(deepstack_features=views))
            placeholders = torch.full_like(slots, self.image_token)
            inputs["inputs_embeds"][0, slots] = self.decoder.get_input_embeddings()(placeholders)
        return inputs

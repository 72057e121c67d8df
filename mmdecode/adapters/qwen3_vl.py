"""Qwen3-VL: Qwen2-VL's layout, with features from inside the encoder added after the decoder's first layers."""

from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.deepstack import DeepstackAdapter
from mmdecode.adapters.qwen2_vl import Qwen2VL
from mmdecode.core.host import send
from mmdecode.core.prompt import EmbeddedPrompt


class Qwen3VL(DeepstackAdapter, Qwen2VL):
    model_types = ("qwen3_vl", "qwen3_vl_moe")

    @property
    def feature_layers(self) -> list[int]:
        return [*super().feature_layers, *getattr(self.encoder, "deepstack_visual_indexes", ())]

    def additions(self, output: Any) -> Tensor | None:
        layers = [own.to(output.pooler_output[0]) for own in compat.deepstack_features(output)]
        return torch.stack(layers, 1) if layers else None

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        """The model puts the encoder's output in the placeholders itself."""
        inputs = super().forward_inputs(piece)
        if piece.additions is not None and len(piece.layout.visual):
            visual = send(piece.layout.visual, self.device)
            inputs |= compat.deepstack_inputs(self.model, piece.embeds[visual], piece.additions[visual].unbind(1))
            inputs["inputs_embeds"][0, visual] = self.embed(torch.full_like(visual, self.image_token), visual)
        return inputs

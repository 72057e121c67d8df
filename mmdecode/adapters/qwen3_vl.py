"""Qwen3-VL: Qwen2-VL's layout, with features from inside the encoder added after the decoder's first layers."""

from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.qwen2_vl import Qwen2VL
from mmdecode.core.host import send
from mmdecode.core.prompt import EmbeddedPrompt


class Qwen3VL(Qwen2VL):
    model_types = ("qwen3_vl",)

    def additions(self, output: Any) -> Tensor | None:
        layers = [own.to(output.pooler_output[0]) for (own,) in output.deepstack_features]
        return torch.stack(layers, 1) if layers else None

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        """The model takes those features only with an encoder's output, which it puts in the placeholders itself."""
        inputs = super().forward_inputs(piece)
        if piece.additions is not None and len(piece.layout.visual):
            # Late, since every adapter is imported whichever model is used.
            from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

            visual = send(piece.layout.visual, self.device)
            features = [(layer,) for layer in piece.additions[visual].unbind(1)]
            fields: dict[str, Any] = {"pooler_output": [piece.embeds[visual]], "deepstack_features": features}
            inputs["mm_encoder_outputs"] = {"image": qwen.BaseModelOutputWithDeepstackFeatures(**fields)}
            inputs["inputs_embeds"][0, visual] = self.embed(torch.full_like(visual, self.image_token), visual)
        return inputs

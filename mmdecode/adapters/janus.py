"""Janus and Janus-Pro answering questions. `generators/janus.py` draws with the same weights."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.square import SquareAdapter
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.errors import require


class Janus(SquareAdapter):
    model_types = ("janus",)
    inputs = ("pixel_values", "generation_mode")
    margins = (1, 1)
    per_patch = True
    generation_defaults = MappingProxyType({"guidance_scale": None})  # the checkpoint's is meant for drawing

    @property
    def encoder(self) -> Any:
        return self.model.model.vision_model

    def split(self, ids: Tensor, mask: Tensor | None, inputs: Mapping[str, Any]) -> list[Prompt]:
        require(inputs.get("generation_mode") in (None, "text"), "To draw, use mm.wrap(model, processor).draw.")
        return super().split(ids, mask, inputs)

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return torch.arange(tokens)[None]

    def project(self, states: Tensor) -> Tensor:
        embeds: Tensor = self.model.model.aligner(self.encoder.post_layernorm(states[None]))[0]
        return embeds

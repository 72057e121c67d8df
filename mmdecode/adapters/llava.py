"""LLaVA-1.5, and its relatives with a SigLIP encoder."""

from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.pixtral import Pixtral
from mmdecode.adapters.square import SquareAdapter
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import Visual


class Llava(SquareAdapter):
    model_types = ("llava",)

    @classmethod
    def variant(cls, config: Any) -> type[VisionAdapter]:
        return Pixtral if config.vision_config.model_type == "pixtral" else cls

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.per_patch = len(self.feature_layers) == 1 and self.feature_layers[0] >= 0

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        drops_cls = self.model.config.vision_feature_select_strategy == "default"
        return torch.arange(-1 if drops_cls else 0, tokens)[None]

    def project(self, states: Tensor) -> Tensor:
        embeds: Tensor = self.model.model.multi_modal_projector(states[None])[0]
        return embeds

"""FastVLM. Its encoder, timm's FastViT, is convolutional but for its last stages; the last has one patch per token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode import compat
from mmdecode.adapters.inspection import Watcher
from mmdecode.adapters.square import SquareAdapter
from mmdecode.core.prompt import Visual
from mmdecode.runner.reroute import substitute


class FastVlm(SquareAdapter):
    model_types = ("fast_vlm",)

    @property
    def _blocks(self) -> Any:
        return self.encoder.timm_model.stages[-1].blocks

    @property
    def inspectable(self) -> bool:
        """Another of timm's encoders may have no attention at all."""
        if not hasattr(self.encoder.timm_model, "stages"):
            return False
        blocks = getattr(self.encoder.timm_model.stages[-1], "blocks", [None])
        return all(hasattr(getattr(block, "token_mixer", None), "qkv") for block in blocks)

    @property
    def encoder_obstacle(self) -> str:
        return "its encoder is convolutional"

    def patch_tokens(self, visual: Visual, tokens: int) -> Tensor:
        return torch.arange(tokens)[None]

    def watched_model(self, blocks: Sequence[Any], watcher: Watcher) -> Any:
        """timm's attention cannot be replaced by name, so its queries and keys are read off their projection."""
        twins = {}
        for attention in (block.token_mixer for block in blocks):
            twins[attention.qkv] = compat.twin(attention.qkv)
            twins[attention.qkv].register_forward_hook(partial(_note, watcher, attention))
        return substitute(self.model, twins)

    def patch_states(self, output: Any) -> Tensor:
        states: Tensor = output.flatten(2).transpose(1, 2)  # from [crops, width, rows, columns]
        return states


def _note(watcher: Watcher, attention: Any, projection: nn.Module, arguments: Any, packed: Tensor) -> None:
    query, key, _ = packed.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    watcher.note(query, key, attention.scale)

"""Granite's decoders scale their input and their logits, outside the layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mmdecode import compat
from mmdecode.adapters.features import Features
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.prompt import EmbeddedPrompt, Prompt
from mmdecode.runner.stack import Stack


class ScaledHead(nn.Module):
    def __init__(self, head: nn.Module, divisor: float) -> None:
        super().__init__()
        self.head = head
        self.divisor = divisor

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(hidden) / self.divisor
        return logits


def scaled_head(model: Any) -> nn.Module:
    """What makes the model's logits of its last hidden state."""
    head: nn.Module = model.get_output_embeddings()
    divisor = compat.logit_divisor(model)
    return head if divisor == 1 else ScaledHead(head, divisor)


def embedding_multiplier(decoder: nn.Module) -> float:
    return getattr(decoder, "embedding_multiplier", 1)


def multiplied(embeds: Tensor, decoder: nn.Module) -> Tensor:
    """As the decoder's first layer takes them."""
    multiplier = embedding_multiplier(decoder)
    return embeds if multiplier == 1 else embeds * multiplier


class MultiplierAdapter(VisionAdapter):
    """Its embeddings are what the first layer takes, multiplier included, as transformers' first hidden state is."""

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return multiplied(super().embed(tokens, positions), self.decoder)

    def scaled(self, features: Features) -> Features:
        """An encoded image as the first layer takes it."""
        return replace(features, embeds=multiplied(features.embeds, self.decoder))

    def merge(self, prompt: Prompt, features: Sequence[Features]) -> EmbeddedPrompt:
        return super().merge(prompt, [self.scaled(own) for own in features])

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        inputs = super().forward_inputs(piece)
        inputs["inputs_embeds"] /= embedding_multiplier(self.decoder)  # the decoder multiplies them itself
        return inputs

    def _stack(self) -> Stack:
        return Stack.of(self.decoder, scaled_head(self.generator))

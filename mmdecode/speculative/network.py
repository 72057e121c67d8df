"""MSD's drafter: one decoder layer that predicts the target's next hidden state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen2Config
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer

from mmdecode.core import noise
from mmdecode.errors import require

VisualMode = Literal["raw", "pooled", "absent"]

POOLED_TOKENS = 32


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    input_norm: bool = True
    qkv_bias: bool = False
    visual: VisualMode = "raw"
    decoupled: bool = True  # False feeds visual tokens through `fc` like text, as EAGLE does

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("input_norm", "qkv_bias", "decoupled"):
                valid = isinstance(value, bool)
            elif name == "visual":
                valid = value in get_args(VisualMode)
            else:
                valid = (
                    isinstance(value, int | float if name in ("epsilon", "rope_theta") else int) and 0 < value < 1e12
                )
            require(valid, f"its {name} cannot be {value!r}")


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        config, layer = (Qwen2Config, Qwen2DecoderLayer) if shape.qkv_bias else (LlamaConfig, LlamaDecoderLayer)
        self.config = config(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            num_hidden_layers=1,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            rms_norm_eps=shape.epsilon,
            rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
            attn_implementation="sdpa",
        )
        self.fc = nn.Linear(2 * shape.hidden_size, shape.hidden_size)
        block: Any = layer(self.config, 0)
        if not shape.input_norm:
            block.input_layernorm = nn.Identity()
        self.layers = nn.ModuleList([block])

    def rotary(self) -> nn.Module:
        return LlamaRotaryEmbedding(self.config)

    def fuse(self, embeds: Tensor, states: Tensor) -> Tensor:
        """Inputs from the embedding of the next token and the state that predicted it."""
        return self.fc(torch.cat([embeds, states], -1))

    def slots(self, embeds: Tensor, states: Tensor, visual: Tensor, mode: VisualMode, key: int = 0) -> Tensor:
        """The inputs for T tokens: slot i joins `embeds[i + 1]` and `states[i]`. `visual` [T] is on the CPU.

        A visual token bypasses `fc` and the state: that is MSD's decoupling.
        """
        embeds, states, visual = embeds[1:], states[:-1], visual[1:]
        text, seen = (~visual).nonzero()[:, 0], visual.nonzero()[:, 0]
        images = embeds[seen] if self.shape.decoupled else self.fuse(embeds[seen], states[seen])
        if mode == "absent":
            images = images[:0]
        elif mode == "pooled" and len(images) > POOLED_TOKENS:
            images = _pool(images, key)
        fused = self.fuse(embeds[text], states[text])
        return torch.cat([fused, images.to(fused)])[torch.cat([text, seen[: len(images)]]).argsort()]

    def forward(self, inputs: Tensor) -> Tensor:
        """Predicted states [batch, T, d] for right-padded inputs."""
        tables = self.rotary()(inputs, torch.arange(inputs.shape[1], device=inputs.device)[None])
        return self.layers[0](inputs, position_embeddings=tables)


def _pool(images: Tensor, key: int) -> Tensor:
    """The means of the tokens nearest to each of a few random ones."""
    chosen = noise.uniform([key], len(images), images.device)[0].topk(POOLED_TOKENS).indices.sort().values
    groups = torch.cdist(images.float(), images[chosen].float()).argmin(1)
    groups[chosen] = torch.arange(POOLED_TOKENS, device=images.device)  # equal tokens must not empty a group
    members = nn.functional.one_hot(groups, POOLED_TOKENS).T.to(images)
    return members @ images / members.sum(1, keepdim=True)

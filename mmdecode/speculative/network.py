"""What every trained drafter has: decoder layers over slots, each of which joins a state and the next token."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen2Config, Qwen3Config
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from mmdecode.core import noise
from mmdecode.core.model import Rotary
from mmdecode.errors import require
from mmdecode.speculative.heads import Heads, HeadsKind
from mmdecode.speculative.target_states import TargetText

VisualMode = Literal["raw", "pooled", "absent"]
Embed = Callable[[Tensor], Tensor]  # ids [n] on the CPU to their rows [n, d] of the embedding table

POOLED_TOKENS = 32
MAX_LEVELS = 8  # of heads


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    heads: int  # of attention
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    input_norm: bool = True
    qkv_bias: bool = False
    visual: VisualMode = "raw"
    decoupled: bool = True  # False feeds visual tokens through `fc` like text, as EAGLE does
    draft_heads: HeadsKind = "none"
    levels: int = 4  # that those draft

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("input_norm", "qkv_bias", "decoupled"):
                valid = isinstance(value, bool)
            elif name in ("visual", "draft_heads"):
                valid = value in get_args(VisualMode if name == "visual" else HeadsKind)
            elif name == "levels":
                valid = isinstance(value, int) and 2 <= value <= MAX_LEVELS
            else:
                kind = int | float if name in ("epsilon", "rope_theta") else int
                valid = isinstance(value, kind) and 0 < value < 1e12
            require(valid, f"its {name} cannot be {value!r}")


class Slots(NamedTuple):
    """A text of T tokens as a drafter takes it in. Without images, slot i joins state i and token i + 1."""

    inputs: Tensor  # [slots, width]
    positions: Tensor  # [slots, axes] on the CPU
    context: Tensor | None = None  # [d] for `join`, in all the slots that follow


class DraftNetwork(nn.Module, ABC):
    """`rope` has transformers' `rope_parameters`, besides the theta."""

    kind: str  # for messages
    predicts_states = True  # whether its output stands for the target's last state, and so suits the target's head
    layers: nn.ModuleList

    def __init__(self, shape: Shape, rope: dict[str, Any] | None = None, qk_norm: bool = False, **more: Any) -> None:
        super().__init__()
        self.shape = shape
        self.draft_heads: Heads | None = None
        config, self._layer_class = _family(shape.qkv_bias, qk_norm)
        self.config = config(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            num_hidden_layers=1,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_size,
            rms_norm_eps=shape.epsilon,
            rope_parameters={"rope_type": "default", **(rope or {}), "rope_theta": shape.rope_theta},
            **more,
        )

    def new_layer(self) -> Any:
        layer = self._layer_class(self.config, 0)
        if not self.shape.input_norm:
            layer.input_layernorm = nn.Identity()
        return layer

    def taps(self, depth: int) -> tuple[int, ...]:
        """The target's states that it reads, numbered as transformers' `hidden_states`."""
        return (depth,)

    def read(self, states: Tensor) -> Tensor:
        """From those states, side by side, to the kind that its layers put out."""
        return states

    @abstractmethod
    def join(self, embeds: Tensor, states: Tensor, context: Tensor | None) -> Tensor:
        """Slots from the embeddings of tokens and the states that predicted them."""

    @abstractmethod
    def prefix(self, text: TargetText, embed: Embed, visual: VisualMode | None, key: int) -> Slots:
        """All slots but that of the token which follows `text`. `key` is for any randomness."""

    def enter(self, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        """The residual and the attention's input in the first layer, if it is no ordinary one."""
        return None

    def leave(self, hidden: Tensor) -> Tensor:
        """The state that a node hands to its children."""
        return hidden

    def before_head(self, states: Tensor) -> Tensor:
        return states

    def window(self, layer: int) -> int | None:
        return None

    def rotary(self) -> Callable[[Tensor, Tensor], Rotary]:
        """Makes the table for a tensor's dtype and positions [T, axes]."""
        module = LlamaRotaryEmbedding(self.config)

        def table(like: Tensor, positions: Tensor) -> Rotary:
            cos, sin = module(like, positions.T.to(like.device))  # each [axes, T, size]
            return self.merge_axes(cos), self.merge_axes(sin)

        return table

    def merge_axes(self, table: Tensor) -> Tensor:
        return table[0]


def _family(qkv_bias: bool, qk_norm: bool) -> tuple[Any, Any]:
    if qk_norm:
        return Qwen3Config, Qwen3DecoderLayer
    return (Qwen2Config, Qwen2DecoderLayer) if qkv_bias else (LlamaConfig, LlamaDecoderLayer)


class Network(DraftNetwork):
    """MSD's drafter: one layer that predicts the target's next state. Heads may draft the levels below the first.

    Medusa's heads read the target's state itself, so that drafter has no layer.
    """

    kind = "MSD"

    def __init__(self, shape: Shape, bias: bool = True) -> None:
        super().__init__(shape)
        has_layer = shape.draft_heads != "medusa"
        if has_layer:
            self.fc = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias)
        self.layers = nn.ModuleList([self.new_layer()] if has_layer else [])
        if shape.draft_heads != "none":
            self.draft_heads = Heads(shape.draft_heads, shape.hidden_size, shape.levels)

    def join(self, embeds: Tensor, states: Tensor, context: Tensor | None = None) -> Tensor:
        return self.fc(torch.cat([embeds, states], -1)) if self.layers else states

    def prefix(self, text: TargetText, embed: Embed, visual: VisualMode | None, key: int) -> Slots:
        is_visual = text.layout.image >= 0
        inputs = self.slots(text.embeds, self.read(text.states), is_visual, visual or self.shape.visual, key)
        return Slots(inputs, torch.arange(len(inputs))[:, None])

    def slots(self, embeds: Tensor, states: Tensor, visual: Tensor, mode: VisualMode, key: int = 0) -> Tensor:
        """The inputs for T tokens: slot i joins `embeds[i + 1]` and `states[i]`. `visual` [T] is on the CPU.

        A visual token bypasses `fc` and the state: that is MSD's decoupling.
        """
        embeds, states, visual = embeds[1:], states[:-1], visual[1:]
        text, seen = (~visual).nonzero()[:, 0], visual.nonzero()[:, 0]
        images = embeds[seen] if self.shape.decoupled else self.join(embeds[seen], states[seen])
        if mode == "absent":
            images = images[:0]
        elif mode == "pooled" and len(images) > POOLED_TOKENS:
            images = _pool(images, key)
        joined = self.join(embeds[text], states[text])
        return torch.cat([joined, images.to(joined)])[torch.cat([text, seen[: len(images)]]).argsort()]


def _pool(images: Tensor, key: int) -> Tensor:
    """The means of the tokens nearest to each of a few random ones."""
    chosen = noise.uniform([key], len(images), images.device)[0].topk(POOLED_TOKENS).indices.sort().values
    groups = torch.cdist(images.float(), images[chosen].float()).argmin(1)
    groups[chosen] = torch.arange(POOLED_TOKENS, device=images.device)  # equal tokens must not empty a group
    members = nn.functional.one_hot(groups, POOLED_TOKENS).T.to(images)
    return members @ images / members.sum(1, keepdim=True)

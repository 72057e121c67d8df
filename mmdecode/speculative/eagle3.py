"""EAGLE-3's drafter (Li et al., arXiv 2503.01840): it reads three of the target's layers, and has its own head."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from mmdecode.speculative.network import DraftNetwork, Embed, Shape, Slots, VisualMode
from mmdecode.speculative.target_states import TargetText


@dataclass(frozen=True)
class Variant:
    """Where the trainers differ."""

    target_size: int
    drafted_tokens: int
    taps: tuple[int, ...] | None = None  # by default they follow from the target's depth
    windows: tuple[int | None, ...] = (None,)  # per layer
    axes: tuple[int, ...] | None = None  # per rotary frequency, the axis of the positions that it follows
    rope: dict[str, Any] = field(default_factory=dict)
    context: int = 2048  # that the scaling in `rope` refers to
    qk_norm: bool = False
    attention_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class Eagle3(DraftNetwork):
    kind = "EAGLE-3"
    predicts_states = False

    def __init__(self, shape: Shape, variant: Variant) -> None:
        more = {"attention_bias": variant.attention_bias, "max_position_embeddings": variant.context}
        super().__init__(shape, variant.rope, variant.qk_norm, **more)
        self.variant = variant
        size, taps = shape.hidden_size, len(variant.taps or range(3))
        self.input_norm = self._norm(taps * variant.target_size) if variant.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(self._norm(variant.target_size) for _ in range(taps if variant.fc_norm else 0))
        self.fc = nn.Linear(taps * variant.target_size, size, bias=False)
        self.layers = nn.ModuleList(self.new_layer() for _ in variant.windows)
        self.norm = self._norm(size)
        self.lm_head = nn.Linear(size, variant.drafted_tokens, bias=False)

        first: Any = self.layers[0]
        first.hidden_norm = self._norm(size)
        for name in ("q_proj", "k_proj", "v_proj"):  # they see the embedding and the state side by side
            narrow = getattr(first.self_attn, name)
            setattr(first.self_attn, name, nn.Linear(2 * size, narrow.out_features, narrow.bias is not None))

    def _norm(self, size: int) -> nn.Module:
        return LlamaRMSNorm(size, self.shape.epsilon)

    def taps(self, depth: int) -> tuple[int, ...]:
        return self.variant.taps or (2, depth // 2, depth - 3)

    def read(self, states: Tensor) -> Tensor:
        states = self.input_norm(states)
        if self.fc_norm:
            parts = zip(self.fc_norm, states.chunk(len(self.fc_norm), -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(states)

    def join(self, embeds: Tensor, states: Tensor, context: Tensor | None = None) -> Tensor:
        return torch.cat([embeds.to(states), states], -1)

    def prefix(self, text: TargetText, embed: Embed, visual: VisualMode | None, key: int) -> Slots:
        """A visual token has its placeholder's embedding, so the picture arrives through the states alone."""
        layout = text.layout
        has_its_axes = self.variant.axes is not None or layout.positions.shape[1] == 1
        positions = layout.positions if has_its_axes else layout.origin[:, None]
        return Slots(self.join(embed(layout.ids[1:]), self.read(text.states[:-1])), positions[:-1])

    def enter(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        first: Any = self.layers[0]
        embeds, states = inputs.chunk(2, -1)
        normed = first.hidden_norm(states)
        residual = normed if self.variant.norm_before_residual else states
        return residual, torch.cat([first.input_layernorm(embeds), normed], -1)

    def leave(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden) if self.variant.norm_output else hidden

    def before_head(self, states: Tensor) -> Tensor:
        return states if self.variant.norm_output else self.norm(states)

    def window(self, layer: int) -> int | None:
        return self.variant.windows[layer]

    def merge_axes(self, table: Tensor) -> Tensor:
        if self.variant.axes is None or len(table) == 1:
            return table[0]
        axes = torch.tensor(self.variant.axes * 2, device=table.device)
        return table.gather(0, axes.expand(1, table.shape[1], -1))[0]

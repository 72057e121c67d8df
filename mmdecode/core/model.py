"""What the engine needs from a model: an adapter for its inputs, and a runtime for its layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor, nn

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt

if TYPE_CHECKING:
    from mmdecode.runner.decode import Step

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [T, head size]


class ForwardContext(Protocol):
    """What a layer needs from the pass in progress. The T tokens of all its sequences are packed along one axis."""

    def rotary(self, layer: int) -> Rotary | None: ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Cache the keys and values [T, kv heads, size]; answer the queries [T, heads, size] as [T, heads * size]."""
        ...


@dataclass
class Output:
    logits: Tensor  # [T, vocabulary]
    states: dict[int, Tensor]  # [T, d], numbered as transformers' `hidden_states`: the last includes the final norm
    attention: dict[int, Tensor] = field(default_factory=dict)  # [T, heads, cache slots] for watched layers


class Runtime(ABC):
    """Runs a decoder's layers. It keeps no state between passes, so threads may share one."""

    name = "custom"
    static = False  # whether steps must be padded to a few fixed shapes
    depth: int

    @abstractmethod
    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        """One layer over `hidden` [T, d], which it may overwrite."""

    @abstractmethod
    def norm(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor: ...

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        """The table for `positions` [T, axes]. Layers with the same window share one."""
        return None

    def window(self, layer: int) -> int | None:
        """How many tokens a query sees, itself included; `None` for all."""
        return None

    def project(self, index: int, hidden: Tensor, context: ForwardContext) -> None:
        """Run a layer at least as far as `context.attend`, leaving `hidden` as it is."""
        self.layer(index, hidden.clone(), context)

    def step(self, hidden: Tensor, step: Step, taps: Collection[int]) -> Output:
        states = {}
        for index in range(self.depth):
            if index in taps:
                states[index] = hidden.clone()
            hidden = self.layer(index, hidden, step)
        states[self.depth] = self.norm(hidden)
        return Output(self.head(states[self.depth]), states, step.attention)


class Adapter(ABC):
    """Everything that is particular to one model family."""

    makes: ClassVar[str] = "text"  # or "image"

    model: nn.Module
    device: torch.device  # where token ids go
    depth: int
    vocabulary: int  # ids below this can be generated and embedded
    context: int | None = None  # most tokens in a sequence
    placeholders: frozenset[int] = frozenset()  # ids that stand for image content

    @abstractmethod
    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        """A runtime for the weights as they are now."""

    @abstractmethod
    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Generated `tokens` [T] at `positions` [T], as a new tensor [T, d]."""

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        layout = Layout.text(torch.tensor(prompt.ids))
        return EmbeddedPrompt(layout, self.embed(layout.ids.to(self.device), layout.positions[:, 0].to(self.device)))

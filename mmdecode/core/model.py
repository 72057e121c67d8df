"""What the engine needs from a model: an adapter for its inputs, and a runtime for its layers."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from mmdecode.core.approximation import EXACT, Approximation
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.past import Past
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.core.waves import Waves
from mmdecode.errors import UnsupportedError

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [T, head size]
Readings = dict[int, dict[Hashable, Tensor]]  # per row of an output, what methods made of its attention


class Feature(Enum):
    """What a runner may offer beyond logits and hidden states."""

    DRAFTS = "scores several tokens of a request in one pass"
    TREES = "scores drafts that branch"
    DROPPING = "removes tokens between the layers"
    EDITS = "edits attention scores or hidden states"
    ATTENTION = "reads attention weights"
    EMBEDDINGS = "lets a method read and change the prompt's embeddings"
    CHUNKS = "computes a prompt in parts"
    SKIPPING = "runs a pass through only some of the layers"
    PARTS = "reaches a layer's MLP and projections"


class ForwardContext(Protocol):
    """What a layer needs from the pass in progress. The T tokens of all its sequences are packed along one axis."""

    def rotary(self, layer: int) -> Rotary | None:
        """The layer's table, as `Runtime.rotary` made it for these tokens."""
        ...

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Cache the keys and values [T, kv heads, size]; answer the queries [T, heads, size] as [T, heads * size]."""
        ...

    def fusable(self, layer: int) -> Any:
        """What a kernel needs to attend by itself; `None` where `attend` must be called."""
        ...


class StepContext(ForwardContext, Protocol):
    """A decoding pass."""

    attention: dict[int, Tensor]  # of the watched layers

    def mlp_edit(self, layer: int) -> Callable[[Tensor], Tensor] | None:
        """What the interventions do to the output of a layer's MLP, if anything."""
        ...

    def edit_hidden(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's output, after the interventions."""
        ...


@dataclass
class Output:
    logits: Tensor  # [T, vocabulary]
    states: dict[int, Tensor]  # [T, d], numbered as transformers' `hidden_states`: the last includes the final norm
    attention: dict[int, Tensor] = field(default_factory=dict)  # [T, heads, cache slots] for watched layers
    readings: Readings = field(default_factory=dict)

    def select(self, rows: slice) -> Output:
        states = {layer: own[rows] for layer, own in self.states.items()}
        chosen = range(len(self.logits))[rows]
        readings = {chosen.index(row): own for row, own in self.readings.items() if row in chosen}
        return Output(self.logits[rows], states, readings=readings)

    @staticmethod
    def join(outputs: Sequence[Output]) -> Output:
        """One after the other, with the hidden states that all of them have."""
        layers = set.intersection(*(set(output.states) for output in outputs))
        states = {layer: torch.cat([output.states[layer] for output in outputs]) for layer in layers}
        starts = accumulate((len(output.logits) for output in outputs), initial=0)
        placed = zip(starts, outputs, strict=False)
        readings = {start + row: own for start, output in placed for row, own in output.readings.items()}
        return Output(torch.cat([output.logits for output in outputs]), states, readings=readings)


class Runtime(ABC):
    """Runs a decoder's layers. It keeps no state between passes, so threads may share one."""

    name = "custom"
    static = False  # whether steps must be padded to a few fixed shapes
    gathers = True  # whether decoding is faster with sequences side by side, so that one attention call serves them
    depth: int
    token_bytes = 0  # of one token's keys and values in all layers; 0 leaves it to be measured
    tabulates = False  # whether `rotary` may be asked once for all positions up to some length, and looked up
    stable_length: int | None = None  # past this length, the rotary tables depend on the length itself
    # Whether prefill rounds activations to 8 bits. That turns the least difference in a sum into a large one, so all
    # else in prefill must then be the same to the bit, and decoded tokens must never stand in for a prompt's.
    rounds_prompts = False
    precision: str | None = None  # what its weights are rounded to, if they are
    has_lens = True  # whether `norm` and `head` can read out any layer's states
    has_parts = False  # whether it offers `edited_layer`, `attention_output`, `input_norm` and `feed_forward`

    @abstractmethod
    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        """One layer over `hidden` [T, d], which it may overwrite."""

    @abstractmethod
    def norm(self, hidden: Tensor) -> Tensor:
        """The final norm."""

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """Logits [T, vocabulary] from normed states."""

    def rotary(self, layer: int, like: Tensor, positions: Tensor) -> Rotary | None:
        """The table for `positions` [T, axes]. Layers with the same window share one."""
        return None

    def window(self, layer: int) -> int | None:
        """How many tokens a query sees, itself included; `None` for all."""
        return None

    def project(self, index: int, hidden: Tensor, context: ForwardContext) -> None:
        """Run a layer at least as far as `context.attend`, leaving `hidden` as it is."""
        self.layer(index, hidden.clone(), context)

    def edited_layer(
        self, index: int, hidden: Tensor, context: ForwardContext, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`layer`, with `edit` applied to the MLP's output [T, d] before that joins the residual stream."""
        raise self._no_parts()

    def attention_output(self, index: int, mixed: Tensor) -> Tensor:
        """[T, d]: a layer's output projection of mixed values [T, heads * size]."""
        raise self._no_parts()

    def input_norm(self, index: int, hidden: Tensor) -> Tensor:
        """The norm before a layer's attention."""
        raise self._no_parts()

    def feed_forward(self, index: int, hidden: Tensor) -> Tensor:
        """A layer without its attention: `hidden` [T, d] plus what the MLP makes of it."""
        raise self._no_parts()

    def _no_parts(self) -> UnsupportedError:
        return UnsupportedError(f"The {self.name} runtime cannot call the parts of a layer.")

    def step(self, hidden: Tensor, step: StepContext, taps: Collection[int]) -> Output:
        """All layers, the norm and the head, in a decoding pass."""
        states = {}
        for index in range(self.depth):
            if index in taps:
                states[index] = hidden.clone()
            edit = step.mlp_edit(index)
            hidden = self.layer(index, hidden, step) if edit is None else self.edited_layer(index, hidden, step, edit)
            hidden = step.edit_hidden(index, hidden)
        states[self.depth] = self.norm(hidden)
        return Output(self.head(states[self.depth]), states, step.attention)


class Adapter(ABC):
    """Everything that is particular to one model family."""

    makes: ClassVar[str] = "text"  # or "image"
    draws_in_waves: ClassVar[bool] = False  # whether it cannot be decoded token by token

    model: nn.Module
    device: torch.device  # where token ids go
    depth: int
    vocabulary: int  # ids below this can be generated and embedded
    context: int | None = None  # most tokens in a sequence
    placeholders: frozenset[int] = frozenset()  # ids that stand for image content
    approximation: Approximation = EXACT

    @abstractmethod
    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        """A runtime for the weights as they are now."""

    @abstractmethod
    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Generated `tokens` [T] at `positions` [T], as a new tensor [T, d]."""

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        """A prompt as the decoder takes it."""
        layout = Layout.text(torch.tensor(prompt.ids))
        return EmbeddedPrompt(layout, self.embed(layout.ids.to(self.device), layout.positions[:, 0].to(self.device)))

    def waves(self, prompt: Prompt) -> Waves:
        """An output that is about to be drawn several cells at a time."""
        raise UnsupportedError("This model writes its tokens one after the other.")

    def approximated(self, approximation: Approximation) -> Self:
        """An adapter for the same model, run that way."""
        if approximation == self.approximation:
            return self
        other = copy.copy(self)
        other.approximation = approximation
        return other

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Generated tokens as text. A picture's have none."""
        return ""

    def default_end_tokens(self) -> frozenset[int]:
        return frozenset()

    def stop_criterion(self, strings: Sequence[str]) -> Callable[..., Any]:
        """transformers' criterion for these stop strings."""
        raise UnsupportedError("This model writes no text, so it takes no stop strings.")


class OwnForward(Adapter):
    """An adapter that can call the model's own forward pass, as the generic runner does."""

    embeds_prompts: ClassVar[bool] = True  # or else the model does, from `EmbeddedPrompt.inputs`

    @property
    @abstractmethod
    def decoder(self) -> Any:
        """The stack of layers, with its config and final norm."""

    @property
    @abstractmethod
    def generator(self) -> Any:
        """The module that has the language head."""

    @property
    def head(self) -> Any:
        """The language head; `None` if the model hides it."""
        return self.generator.get_output_embeddings()

    @abstractmethod
    def empty_past(self) -> Past: ...

    @abstractmethod
    def forward(self, piece: EmbeddedPrompt, past: Past, hidden_states: bool) -> Any:
        """The model's output for a prompt, or for its next part. `past` has one row, and takes the tokens in."""

    @abstractmethod
    def extend(self, tokens: Tensor, positions: Tensor, past: Past, hidden_states: bool) -> Any:
        """The same for generated `tokens` [rows, new] at `positions` [rows, new], with logits for all of them."""

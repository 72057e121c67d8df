"""A prompt on its way through the decoder: all that a runner sees of a request's prefill."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from mmdecode.core.prompt import EmbeddedPrompt, Layout
from mmdecode.errors import require


class AttentionReader(Protocol):
    def read_attention(self, prompt: PromptState, queries: Tensor, upcoming: bool) -> Tensor: ...


class PromptState:
    """Indices refer to the tokens that are present now, which `layout` describes."""

    def __init__(self, embed: Callable[[], EmbeddedPrompt], depth: int, reader: AttentionReader) -> None:
        self.depth = depth
        self.computed: list[Layout] = []  # of each layer's input
        self.layouts: list[Layout] = []  # of each layer's cache entries
        self.budgeted = self.layouts  # whichever of the two the dropper's budget counts
        self.entries: list[Tensor] = []  # per layer that has run, [keys and values, kv heads, T, head size]
        self.states: dict[int, Tensor] = {}  # [T, d] for the layers in `Method.prompt_taps`
        self.embedded: EmbeddedPrompt | None = None  # `prefix`, if it has been made
        self.resume_at: int | None = None  # the layer that its dropper waits for
        self.last_queries: tuple[Tensor, float] | None = None  # with their scale, from the layer that just ran
        self._embed = embed
        self._reader = reader
        self._steering: Iterator[int] = iter(())

    @property
    def prefix(self) -> EmbeddedPrompt:
        """Its `embeds` are the input of the next layer.

        The images are encoded when it is first needed. A method that encodes them in its own way assigns it before
        that, and saves the usual encoding.
        """
        return self.embed()

    @prefix.setter
    def prefix(self, value: EmbeddedPrompt) -> None:
        self.embedded = value

    @property
    def layout(self) -> Layout:
        """What each token is."""
        return self.prefix.layout

    @property
    def visual_tokens_kept(self) -> float:
        return sum(len(layout.visual) for layout in self.budgeted) / len(self.budgeted)

    def embed(self) -> EmbeddedPrompt:
        if self.embedded is None:
            self.embedded = self._embed()
        return self.embedded

    def steer(self, steering: Iterator[int] | None) -> None:
        """Run a dropper as far as it goes before the decoder."""
        self._steering = iter(steering or ())  # a `drop` that never yields is a plain function
        self._advance(0)

    def resume(self, layer: int) -> None:
        """Run the dropper until it waits for a later layer."""
        while self.resume_at == layer:
            self._advance(layer)

    def _advance(self, layer: int) -> None:
        self.resume_at = next(self._steering, None)
        require(
            self.resume_at is None or layer <= self.resume_at <= self.depth,
            f"A dropper yielded layer {self.resume_at}, which will never come. It may yield {layer} to {self.depth}.",
        )

    def keep(self, index: Tensor, renumber: bool = False) -> None:
        """Remove all but the tokens at `index` from the layers still to come."""
        self.prefix = self.prefix.select(index, renumber)

    def evict(self, layer: int, index: Tensor) -> None:
        """Remove all but the entries at `index` of `layouts[layer]` from the cache of a layer that has run."""
        self.entries[layer] = self.entries[layer][:, :, index]
        self.layouts[layer] = self.layouts[layer].select(index)

    def attention(self, queries: Tensor) -> Tensor:
        """[queries, T] head-averaged attention in the layer that just ran, or in the first if none has.

        Ask before `keep` or `evict`.
        """
        return self._reader.read_attention(self, queries, upcoming=not self.entries)

    def upcoming_attention(self, queries: Tensor) -> Tensor:
        """The same for the layer about to run."""
        return self._reader.read_attention(self, queries, upcoming=True)

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from mmdecode.core.state import Segment
from mmdecode.dropping.budget import portion
from mmdecode.dropping.places import InCache
from mmdecode.dropping.tokens import question, top


@dataclass(frozen=True)
class Evict(InCache):
    """After the prefill, keep in each layer's cache the visual tokens that the question attended to most there.

    Our own rule, for stock models. Skip-Vision (arXiv 2503.21817) also evicts after the prefill, but needs a model
    that was trained for it, and its results do not carry over.
    """

    keep: float = 0.25

    def steer(self, segment: Segment) -> Iterator[int]:
        self.require_question(segment)
        yield from super().steer(segment)

    def weigh(self, segment: Segment) -> Tensor:
        return segment.attention(question(segment.layout)).sum(0)

    def choose(self, weights: Tensor) -> list[Tensor]:
        return [top(layer, portion(self.keep, len(layer))) for layer in weights]

"""The three places where tokens can go: before the decoder, between its layers, and from the cache."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.method import Dropper
from mmdecode.core.state import Segment
from mmdecode.dropping.budget import portion, ratio_for, reachable
from mmdecode.dropping.tokens import allot, by_image, question, survivors, top
from mmdecode.errors import require


class Budgeted(Dropper):
    """A dropper with a `keep`. Its paper's own way to set the budget, if it has one, is the alternative."""

    natives: ClassVar[tuple[str, ...]] = ()  # the settings that take the place of `keep`
    keep: float | None

    def __post_init__(self) -> None:
        checks.share(self, "keep", optional=True)
        require(self.keep is not None or self.natives, f"{self.name} needs a keep, above 0 and at most 1.")
        for name in self.natives:
            require(
                self.keep is None or getattr(self, name) is None,
                f"{self.name}'s keep and {name} each set the budget. Give one of them.",
            )

    def drop(self, segment: Segment) -> Iterator[int]:
        # Reading `layout` would encode the images, which a method may want to do in its own way.
        if self.keep != 1 and len(segment.layout.visual if segment.prompt is None else segment.prompt.images):
            yield from self.steer(segment)

    @abstractmethod
    def steer(self, segment: Segment) -> Iterator[int]:
        """`drop`, for a prompt that has visual tokens to lose."""

    def require_question(self, segment: Segment) -> None:
        require(
            len(question(segment.layout)),
            f"{self.name} ranks visual tokens by the text after the image, and this prompt has none. "
            "Add some, or use DivPrune or VisionZip, which need no text.",
        )


class BeforeDecoder(Budgeted):
    """Blind to the text, so all questions about an image still share its prefill."""

    before_decoder = True
    per_tile: ClassVar[bool] = False  # whether each tile gets an equal part of its image's budget
    keep: float
    renumber: bool

    @abstractmethod
    def choose(self, segment: Segment, own: Tensor, count: int) -> Tensor:
        """`count` of the tokens `own`."""

    def steer(self, segment: Segment) -> Iterator[int]:
        chosen = [self.choose(segment, own, count) for own, count in allot(segment.layout, self.keep, self.per_tile)]
        segment.keep(survivors(segment.layout, chosen), self.renumber)
        yield from ()


def narrow(
    segment: Segment,
    cuts: Sequence[int],
    score: Callable[[Segment], Tensor],
    count: Callable[[int, int, Tensor], int],
    renumber: bool,
) -> Iterator[int]:
    """Before each of the layers `cuts`, keep an image's best `count(cuts so far, image, its scores)` tokens."""
    for step, layer in enumerate(cuts, 1):
        yield layer
        scores = score(segment).cpu()
        images = by_image(segment.layout).items()
        chosen = [own[top(scores[own], count(step, image, scores[own]))] for image, own in images]
        segment.keep(survivors(segment.layout, chosen), renumber)


class BetweenLayers(Budgeted):
    """The same share of the tokens survives each cut."""

    renumber: bool

    @abstractmethod
    def schedule(self, depth: int) -> tuple[Sequence[int], float]:
        """The layers to cut before, and the share that survives a cut when there is no `keep`."""

    @abstractmethod
    def score(self, segment: Segment) -> Tensor:
        """[T], higher for tokens that should stay."""

    def steer(self, segment: Segment) -> Iterator[int]:
        self.require_question(segment)
        cuts, ratio = self.schedule(segment.depth)
        if self.keep is not None:
            cuts = reachable(cuts, segment.depth, self.keep)
        totals = {image: len(own) for image, own in by_image(segment.layout).items()}

        def count(step: int, image: int, scores: Tensor) -> int:
            share = ratio if self.keep is None else ratio_for(cuts, segment.depth, self.keep, totals[image])
            return portion(share**step, totals[image])

        yield from narrow(segment, cuts, self.score, count, self.renumber)


class InCache(Budgeted):
    """The prefill is whole, so the first token is the plain one. Each layer's cache then keeps its own best."""

    @abstractmethod
    def weigh(self, segment: Segment) -> Tensor:
        """[..., T], from the layer that just ran."""

    @abstractmethod
    def choose(self, weights: Tensor) -> Sequence[Tensor]:
        """For each layer, which of an image's n tokens stay, from `weights` [layers, ..., n]."""

    def steer(self, segment: Segment) -> Iterator[int]:
        layout, layers = segment.layout, []
        for layer in range(segment.depth):
            yield layer + 1
            layers.append(self.weigh(segment).to(segment.entries[0].device))
        weights = torch.stack(layers).cpu()
        images = [[own[index] for index in self.choose(weights[..., own])] for own in by_image(layout).values()]
        for layer, chosen in enumerate(zip(*images, strict=True)):
            segment.evict(layer, survivors(layout, chosen))

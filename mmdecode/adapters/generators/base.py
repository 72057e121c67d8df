"""What the painter and the methods need from an image generator."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmdecode.adapters.generators.frames import Frame as Frame
from mmdecode.adapters.generators.frames import PicturePrompt as PicturePrompt
from mmdecode.adapters.generators.frames import Pyramid
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.waves import UNKNOWN, WaveOrder, Waves
from mmdecode.defaults import MAX_PROMPT_CHARACTERS
from mmdecode.errors import MMDecodeError, UnsupportedError, require, require_unicode, unknown
from mmdecode.runner.stack import home

if TYPE_CHECKING:
    from mmdecode.adapters.generators.denoiser import Denoiser

Condition = str | int | None  # a text, a class number, or nothing
Size = tuple[int, int]  # width and height in pixels

CONTINUOUS = "continuous-token image"
DISTILLED = "distilled image"
NOT_ROUNDED = (
    "fast and the precisions are for answering, and for drawing with VAR, NAR and LlamaGen. To draw sooner with this "
    "model, use methods='jacobi' if its tokens are discrete."
)


def greyed(pixels: Tensor, missing: Tensor) -> Tensor:
    """`pixels` [channels, height, width], grey in the cells that are `missing` [rows, columns]."""
    return pixels.masked_fill(F.interpolate(missing[None, None].float(), pixels.shape[1:])[0].to(pixels) > 0, 0.5)


@cache
def _imagenet() -> dict[str, int]:
    from torchvision.models import ResNet18_Weights

    names = ResNet18_Weights.DEFAULT.meta["categories"]
    return {name.lower(): number for number, name in enumerate(names)}


class Generator(ABC):
    """What all generators have in common."""

    makes: ClassVar[str]
    refused_options: ClassVar[tuple[str, ...]] = ("split", "restart", "sides")  # of a checkpoint

    takes: Literal["text", "class", "nothing"] = "nothing"
    classes = 0
    guidance = 1.0  # the scale that its authors recommend
    grid: tuple[int, int]  # rows and columns of tokens
    cell = 1  # pixels along a token's side
    processor: Any = None

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.device: torch.device = home(model)
        self.source: str = getattr(model, "name_or_path", "") or type(self).__name__  # stored with each picture

    @property
    def size(self) -> Size:
        return self.grid[1] * self.cell, self.grid[0] * self.cell

    def check_size(self, size: Size) -> None:
        require(
            size == self.size,
            f"This model draws {self.size[0]}x{self.size[1]} pixels only, not {size[0]}x{size[1]}. Leave the size out.",
        )

    def grid_of(self, pixels: Tensor) -> Tensor:
        """The tokens [rows, columns, ...] of a picture [3, height, width] from 0 to 1, to continue it or fill it in."""
        raise UnsupportedError(f"{type(self).__name__} cannot start from a picture. Leave the image out.")

    def rounded(self, precision: str) -> Self:
        """The same model with its weights rounded to `precision`, or for "auto" to whatever is quickest here."""
        raise UnsupportedError(NOT_ROUNDED)

    def condition(self, prompt: Any) -> Condition:
        """`prompt` in the form that this model takes, or an error that says what it takes."""
        if self.takes == "nothing":
            require(prompt is None, f"This model is unconditional: it takes no prompt, and got {prompt!r}.")
            return None
        if self.takes == "text":
            require(isinstance(prompt, str) and prompt.strip(), f"This model draws from a text, and got {prompt!r}.")
            require(
                len(prompt) <= MAX_PROMPT_CHARACTERS,
                f"The prompt has {len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it.",
            )
            require_unicode(prompt, "The prompt")
            return str(prompt)
        return self._class(prompt)

    def _class(self, prompt: Any) -> int:
        wanted = f"a class number from 0 to {self.classes - 1}"
        try:
            number = int(prompt) if isinstance(prompt, str) else operator.index(prompt)
        except (TypeError, ValueError):
            if self.classes != 1000 or not isinstance(prompt, str):
                raise MMDecodeError(f"Unknown class {prompt!r}. This model takes {wanted}.") from None
            name = prompt.strip().lower()
            if name in _imagenet():
                return _imagenet()[name]
            hint = str(unknown("class", prompt, _imagenet())).partition(" Choose from")[0]
            raise MMDecodeError(f"{hint} This model takes the name of an ImageNet class, or {wanted}.") from None
        require(0 <= number < self.classes, f"Unknown class {number}. This model takes {wanted}.")
        return number


class TokenGenerator(Generator, Adapter):
    """A causal decoder over discrete image tokens. To bring your own, subclass this and pass it to `mm.wrap`."""

    makes: ClassVar[str] = "image"

    top_k = 0  # the cut-offs that its authors recommend; 0 for none
    top_p = 1.0

    def frame(self, size: Size) -> Frame:
        self.check_size(size)
        return Frame(*self.grid, range(self.vocabulary))

    @abstractmethod
    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        """The ids that come before the picture, at least one. `prefix` embeds them, by default with `embed`."""

    def blank(self, prompt: PicturePrompt) -> Sequence[int]:
        """The ids of the unconditional branch that guides `prompt`."""
        raise UnsupportedError(f"{type(self).__name__} defines no unconditional prompt. Give a negative prompt.")

    @abstractmethod
    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        """`tokens` [frame.length] as pixels [1 or 3, height, width] from 0 to 1."""

    def sketch(self, tokens: Tensor, frame: Frame) -> Tensor:
        """`paint`, where some tokens are still `UNKNOWN`."""
        grid = frame.grid_of(tokens)
        missing = grid == UNKNOWN
        return greyed(self.paint(frame.with_markers(grid.masked_fill(missing, frame.codes[0])), frame), missing)

    def guidance_shares(self, positions: Sequence[int]) -> Sequence[float] | None:
        """How much of the guidance each of these tokens gets, if not all of it."""
        return None

    def wave_order(self, frame: Frame) -> WaveOrder:
        """The order in which it was trained to draw."""
        return WaveOrder.raster(frame.length)

    def waves(self, prompt: Prompt) -> Waves:
        if not isinstance(prompt, PicturePrompt):
            raise MMDecodeError("A picture's request needs the prompt that the generator's `prompt` makes.")
        return Waves(prompt.order or self.wave_order(prompt.frame), prompt.given)

    def prompt(self, condition: Condition, frame: Frame) -> PicturePrompt:
        ids = tuple(self.tokenize(condition, frame))
        if self.context is not None and len(ids) + frame.length - 1 > self.context:
            raise MMDecodeError(
                f"The prompt has {len(ids):,} tokens and the picture {frame.length:,}, but the model's context holds "
                f"{self.context:,}. Shorten the prompt, or ask for a smaller size if the model has one."
            )
        return PicturePrompt(ids, frame=frame)


class ScaleGenerator(TokenGenerator):
    """Draws a whole scale of a pyramid in each pass."""

    draws_in_waves: ClassVar[bool] = True

    pyramid: Pyramid
    usual_refiner: str
    tuned_as: tuple[str, int] | None = None  # "drafter" or "refiner", and the scales that the pair's drafter draws

    @abstractmethod
    def sibling(self, name: str) -> ScaleGenerator:
        """Another checkpoint of this family, on the same device, and in the same precision."""

    @abstractmethod
    def shares_codes(self, other: ScaleGenerator) -> bool:
        """Whether a token means the same to both."""


class DistilledGenerator(Generator):
    """Maps a Gaussian vector for each token to the whole picture, in one pass."""

    makes: ClassVar[str] = DISTILLED

    takes = "class"
    length: int  # tokens
    split: int  # the tokens before this are codes, and the rest are free vectors
    restart: int  # the first token that a second step draws again
    codebook: Tensor  # [codes, channels]

    @abstractmethod
    def predict(self, labels: Tensor, inputs: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Each token's logits and vector, from `inputs` [pictures, length, channels] that are noise from `start` on."""

    @abstractmethod
    def paint(self, vectors: Tensor) -> Tensor:
        """`vectors` [length, channels] as pixels [3, height, width] from 0 to 1."""


@dataclass
class Context:
    """The keys and values [2, rows, heads, places, size] of each layer in one pass of a masked generator."""

    encoder: list[Tensor] = field(default_factory=list)  # for the places that were known
    decoder: list[Tensor] = field(default_factory=list)  # for all places

    def without(self, start: int, stop: int) -> Context:
        """What is left when the masked places from `start` to `stop` are to be computed again."""
        kept = [torch.cat([entry[..., :start, :], entry[..., stop:, :]], -2) for entry in self.decoder]
        return Context(self.encoder, kept)


class MaskedGenerator(Generator):
    """A bidirectional model of continuous tokens, which are filled in any order and drawn by a diffusion head."""

    makes: ClassVar[str] = CONTINUOUS

    takes = "class"
    channels: int

    @abstractmethod
    def conditions(
        self, labels: Tensor, tokens: Tensor, places: Tensor, past: Context | None = None, record: Context | None = None
    ) -> Tensor:
        """The head's conditioning [rows, m, d] at `places` [rows, m], of which the first n hold `tokens` [rows, n, c].

        The label `classes` is unconditional. `past` stands in for the places left out; `record` is filled in.
        """

    @abstractmethod
    def denoiser(self, compile: bool = False) -> Denoiser:
        """The diffusion head, for the weights as they are now."""

    @abstractmethod
    def paint(self, tokens: Tensor) -> Tensor:
        """`tokens` [places, channels] in raster order as pixels [1 or 3, height, width] from 0 to 1."""

    @abstractmethod
    def sibling(self, name: str) -> MaskedGenerator:
        """Another checkpoint of this family, on the same device and with the same autoencoder."""

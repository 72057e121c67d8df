from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import plausible
from mmdecode.core.controls import Control, Sharpening
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import MMDecodeError, require
from mmdecode.hallucination.wording import Wording, check_template
from mmdecode.utils.blip import Matcher

Saliency = Callable[[Image.Image, str], Any]

_SIDE, _BLUR = 384, 7.68  # of the square on which a map is smoothed, and the deviation in its pixels
_USUAL_COSINE = 0.4  # for a saliency that gives none

_load = lru_cache(maxsize=1)(Matcher.load)


@dataclass(frozen=True)
class AGLA(Guide):
    """Add the logits for a copy of the image in which the parts that matter least to the question are black.

    An et al., CVPR 2025, arXiv 2406.12718. `saliency` names a BLIP-ITM model, or is any `saliency(image, question)`
    that gives a map [rows, columns] of the whole image, or a map and an image-text cosine. The share of pixels to
    `hide` is by default half that cosine, or 0.2 without one. The image keeps its size, where the authors squash it
    square. The branch has a cache of its own: their code reuses the main one, and so only sharpens the later tokens.
    """

    alpha: float = 2.0
    beta: float = 0.5
    saliency: Saliency | str = "Salesforce/blip-itm-large-coco"
    hide: float | None = None

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        require(
            isinstance(self.saliency, str) or callable(self.saliency),
            "AGLA's saliency must be the name of a BLIP-ITM model, or a function of an image and a question.",
        )
        if self.hide is not None:
            checks.number(self, "hide", high=1)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if self.alpha:
            check_template(adapter)
            self._saliency(adapter)  # so that a missing model fails the call, and not each of its requests

    def controls(self) -> list[Control]:
        # If the mask changed nothing, it would only sharpen the scores.
        return [*super().controls(), Sharpening(1 + self.alpha)] if self.alpha else []

    def branches(self, row: RequestState) -> list[Prompt]:
        if not self.alpha or not row.prompt.images:
            return []
        adapter = VisionAdapter.of(row.engine.adapter)
        focus = partial(self._focused, self._saliency(adapter), Wording(row).question)
        return [replace(row.prompt, images=tuple(adapter.transformed(visual, focus) for visual in row.prompt.images))]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        local = evidence.branches[0] if evidence.branches else evidence.logits
        return plausible(scores.add(local, alpha=self.alpha), evidence.logits, self.beta)

    def _saliency(self, adapter: Adapter) -> Saliency:
        return _load(self.saliency, adapter.device) if isinstance(self.saliency, str) else self.saliency

    def _focused(self, saliency: Saliency, question: str, image: Image.Image) -> Image.Image:
        grid, cosine = _checked(saliency(image, question))
        return masked(image, grid, cosine / 2 if self.hide is None else self.hide)


def masked(image: Image.Image, grid: Tensor, hide: float) -> Image.Image:
    """`image` with the share `hide` of its pixels black: those where the smoothed `grid` is lowest."""
    values = _smoothed(grid, image.height, image.width).numpy()
    hidden = values.size - 1 - min(int(values.size * (1 - hide)), values.size - 1)
    shown = values >= np.partition(values, hidden, axis=None)[hidden]
    return Image.composite(image, Image.new(image.mode, image.size), Image.fromarray(shown))


def _smoothed(grid: Tensor, height: int, width: int) -> Tensor:
    # From 0, so that a flat map stays exactly flat and hides nothing.
    square = F.interpolate((grid - grid.min())[None, None], (_SIDE, _SIDE), mode="bicubic")
    places = torch.arange(_SIDE, device="cpu")
    distances = (places[:, None] - places).abs() / _BLUR
    blur = F.normalize(distances.clamp(max=4).square().div(-2).exp() * (distances <= 4), p=1)  # along one axis
    return F.interpolate(blur @ square @ blur.T, (height, width), mode="bilinear")[0, 0]


def _checked(result: Any) -> tuple[Tensor, float]:
    wanted = "AGLA's saliency must give a finite map [rows, columns], or such a map and a cosine from -1 to 1."
    has_cosine = isinstance(result, tuple) and len(result) == 2 and _is_number(result[1])
    given, cosine = result if has_cosine else (result, _USUAL_COSINE)
    try:
        grid = torch.as_tensor(given, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise MMDecodeError(wanted) from None
    require(grid.ndim == 2 and grid.numel() and grid.isfinite().all() and abs(float(cosine)) <= 1.001, wanted)
    return grid, float(cosine)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0

"""The options that every generator takes."""

from __future__ import annotations

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from mmdecode.adapters.generators.base import Condition, Generator, Size
from mmdecode.api.drafting import check_draft
from mmdecode.api.drawing.pictures import Picture, Sketch
from mmdecode.api.drawing.start import Start
from mmdecode.api.specs import Methods, resolve, spec
from mmdecode.core.results import Stats
from mmdecode.errors import require
from mmdecode.image_ar.guidance import CFG
from mmdecode.utils.images import ImageLike

Progress = Callable[[int], object]  # called with the number of tokens that a pass settled
Preview = Callable[[Sketch], object]


def whole(value: Any, name: str, least: int, most: float = math.inf) -> int:
    bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    require(isinstance(value, int) and least <= value <= most, f"{name} must be a whole number, {bounds}.")
    return int(value)


def read_size(size: Any) -> Size:
    sides = re.fullmatch(r"(\d{1,9})(?:\s*[x*,]\s*(\d{1,9}))?", size.strip().lower()) if isinstance(size, str) else None
    pair = (int(sides[1]), int(sides[2] or sides[1])) if sides else (size, size) if isinstance(size, int) else size
    require(
        isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(side, int) and side > 0 for side in pair),
        f"A size is a side in pixels, or a width and a height such as '512x384'; not {size!r}.",
    )
    return pair[0], pair[1]


class Drawing(ABC):
    length: int  # tokens in a picture

    def __init__(
        self,
        generator: Generator,
        *,
        methods: Methods = None,
        guidance: float | None = None,
        negative_prompt: Condition = None,
        temperature: float = 1.0,
        size: int | str | Size | None = None,
        batch_size: int = 4,
        compile: bool = False,
        draft: bool | str = False,
        image: ImageLike | None = None,
        mask: ImageLike | None = None,
        keep: float | None = None,
    ) -> None:
        check_draft(draft)
        self.draft = draft
        given = resolve(methods)
        guides = [method for method in given if isinstance(method, CFG)]
        require(
            len(guides) + (guidance is not None or negative_prompt is not None) <= 1,
            "Guidance is set twice. Give either guidance and negative_prompt, or one CFG method.",
        )
        valid = isinstance(temperature, int | float) and 0 <= temperature < math.inf
        require(valid, "temperature must be a number, 0 or more.")
        self.guidance = (guides[0] if guides else CFG(guidance, negative_prompt)).settled(generator)
        self.methods = [method for method in given if not isinstance(method, CFG)]
        self.temperature, self.batch_size = float(temperature), whole(batch_size, "batch_size", 1)
        self.size, self.compile = generator.size if size is None else read_size(size), compile
        generator.check_size(self.size)
        self.settings: dict[str, Any] = {
            "model": generator.source,
            "methods": [spec(method) for method in self.methods],
            "approximate": any(getattr(method, "approximate", False) for method in self.methods),
            "guidance": self.guidance.scale,
            "negative_prompt": self.guidance.negative,
            "temperature": self.temperature,
            "size": list(self.size),
        }
        self.start = Start.read(generator, self.size, image, mask, keep)
        if self.start is not None:
            self.settings["start"] = self.start.key

    @abstractmethod
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress, preview: Preview | None = None
    ) -> Iterator[tuple[int, Picture]]:
        """Each picture with its index, as it is finished."""

    def _image(self, paint: Callable[[], Tensor]) -> Image.Image:
        pixels = (paint().float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
        return image if self.start is None else self.start.restored(image)

    def _sketch(self, index: int, done: float, paint: Callable[[], Tensor]) -> Sketch:
        return Sketch(index, done, partial(self._image, paint))

    def _picture(
        self, paint: Callable[[], Tensor], tokens: list[Any], stats: Stats, seed: int, condition: Condition
    ) -> Picture:
        began = time.perf_counter()
        image = self._image(paint)
        stats.seconds += time.perf_counter() - began
        return Picture(image, tokens, stats, seed, condition, dict(self.settings))

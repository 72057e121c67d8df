"""The checks of an image generator."""

from collections.abc import Sequence
from typing import Any

import torch

from mmdecode.api import Painter, Picture
from mmdecode.checking.measure import Contender
from mmdecode.checking.report import expect

_SUBJECTS: dict[str, str | int] = {"text": "a red fox in snow", "class": 0}


class Drawing:
    """Draws one picture with each set of methods, and remembers it."""

    def __init__(self, painter: Painter, **options: Any) -> None:
        self.painter, self.options = painter, options
        self.pictures: dict[tuple[str, ...], Picture] = {}

    def contender(self, methods: Sequence[str]) -> Contender:
        def run() -> tuple[float, float]:
            subject = _SUBJECTS.get(self.painter.generator.takes)
            picture = self.pictures[*methods,] = self.painter.draw(subject, methods=methods, seed=0, **self.options)
            stats = picture.stats
            return stats.first_token_seconds, (stats.seconds - stats.first_token_seconds) / max(1, stats.new_tokens - 1)

        return run

    def agreement(self) -> str:
        expect(len(self.pictures) > 1, "there are no pictures to compare")
        plain, drafted = self.pictures[()], self.pictures["jacobi",]
        first, second = (torch.as_tensor(picture.tokens).flatten() for picture in (plain, drafted))
        equal = int((first == second).cumprod(0).sum())
        exact = next(self.painter.generator.model.parameters()).dtype == torch.float32
        expect(equal == len(first) or (equal and not exact), f"token {equal} of {len(first)} differs")
        tie = "" if equal == len(first) else ", as rounding allows in half precision"
        return f"{equal} of {len(first)} tokens equal{tie}, in {drafted.stats.passes} passes for {plain.stats.passes}"

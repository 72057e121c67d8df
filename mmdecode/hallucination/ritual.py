from dataclasses import dataclass
from random import Random

from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import plausible
from mmdecode.core.controls import Control, Sharpening
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.hallucination import settings
from mmdecode.hallucination.distortions import TRANSFORMS, distorted


@dataclass(frozen=True)
class RITUAL(Guide):
    """Add the logits for a randomly transformed copy of the image to those for the image.

    Woo et al., arXiv 2405.17821. As in the authors' code, logits are summed and not rescaled, so sampling is about
    as sharp as at temperature 1 / (1 + alpha). A crop is resized to the image's own size, not to 336 pixels.
    `transform` fixes the choice: hflip, vflip, rotate, jitter, blur or crop.
    """

    alpha: float = 3.0
    beta: float = 0.1
    transform: str | None = None

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.choice(self, "transform", TRANSFORMS, optional=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        settings.check_processor(adapter)

    def controls(self) -> list[Control]:
        # If the transform changed nothing, it would only sharpen the scores.
        return [*super().controls(), Sharpening(1 + self.alpha)] if self.alpha else []

    def branches(self, row: RequestState) -> list[Prompt]:
        adapter = VisionAdapter.of(row.engine.adapter)
        name = self.transform or Random(row.image_key("ritual")).choice(list(TRANSFORMS))
        row.stats.counts[f"ritual_{name}"] = 1

        def transform(visual: Visual, key: int) -> Visual:
            return adapter.transformed(visual, lambda image: TRANSFORMS[name](image, Random(key)))

        return [distorted(row, "ritual", name, transform)]

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        return plausible(scores.add(evidence.branches[0], alpha=self.alpha), evidence.logits, self.beta)

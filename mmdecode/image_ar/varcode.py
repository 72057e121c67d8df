import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor

from mmdecode.adapters.generators.base import ScaleGenerator, TokenGenerator
from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.host import send
from mmdecode.core.method import Method, Search
from mmdecode.core.scores import Pick
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.image_ar.relay import Handover, Relay
from mmdecode.search.waves import WaveSampler

_FINE_SCALES = 3  # at the end, which keep the usual temperature


class LateTemperature(WaveSampler, Method):
    """Divides the scores of the first `cells` after the cut-offs, so that it does not change which tokens stay."""

    runs_on = ("image",)

    def __init__(self, temperature: float, cells: int) -> None:
        self.temperature, self.cells = temperature, cells

    def search(self, engine: MethodContext) -> Search:
        return self

    def perturbed(self, picks: Sequence[Pick], scores: Tensor) -> Tensor:
        divisors = [self.temperature if row.position(node) < self.cells else 1.0 for row, node in picks]
        return super().perturbed(picks, scores / send(divisors, scores.device)[:, None])


@dataclass(frozen=True, eq=False)
class VARCoDe(Relay):
    """Approximate. Collaborative decoding: a large VAR draws the first `scales`, and a small one the rest.

    Chen et al., CVPR 2025, arXiv 2411.17787. The model that draws is the large one. `refiner` is the small one, as a
    checkpoint's name or a loaded painter; by default VAR-d16, or a fine-tuned drafter's partner. Nothing is verified.
    `scales` defaults to all but the last two, or to the number that a fine-tuned pair was made for. `temperature` acts
    after the cut-offs, on all but the last three scales; the authors use 1.1, with `top_k=600`.
    """

    approximate: ClassVar[bool] = True

    refiner: str | Any | None = None
    scales: int | None = None
    temperature: float = 1.0
    _refiners: WeakKeyDictionary[ScaleGenerator, ScaleGenerator] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    def __post_init__(self) -> None:
        checks.count(self, "scales", high=255, optional=True)
        checks.positive(self, "temperature")

    def handover(self, generator: TokenGenerator) -> Handover:
        if not isinstance(generator, ScaleGenerator):
            raise UnsupportedError(f"VARCoDe is for VAR, and this model is a {type(generator).__name__}.")
        refiner, scales = self._refiner(generator), generator.pyramid.scales
        pairs = {
            "sides": (generator.pyramid.sides, refiner.pyramid.sides),
            **{name: (getattr(generator, name), getattr(refiner, name)) for name in ("classes", "vocabulary")},
        }
        for name, (ours, theirs) in pairs.items():
            require(ours == theirs, f"VARCoDe's models differ in {name}: the large has {ours}, the refiner {theirs}.")
        require(generator.shares_codes(refiner), "VARCoDe's models must have the same autoencoder.")
        count = self._count(generator, refiner)
        require(count < len(scales), f"This model has {len(scales)} scales, so VARCoDe's scales must be fewer.")
        warm_cells = scales[max(0, len(scales) - _FINE_SCALES)].start
        methods = [LateTemperature(self.temperature, warm_cells)] if self.temperature != 1 else []
        return Handover(refiner, scales[count].start, methods)

    def _refiner(self, large: ScaleGenerator) -> ScaleGenerator:
        if self.refiner is None or isinstance(self.refiner, str | os.PathLike):
            if large not in self._refiners:
                self._refiners[large] = large.sibling(os.fspath(self.refiner or large.usual_refiner))
            return self._refiners[large]
        refiner = getattr(self.refiner, "generator", self.refiner)
        if not isinstance(refiner, ScaleGenerator):
            raise MMDecodeError("VARCoDe's refiner must be a VAR: its name, or what mm.load made of it.")
        return refiner

    def _count(self, large: ScaleGenerator, refiner: ScaleGenerator) -> int:
        """A fine-tuned model has forgotten the scales that are not its own."""
        count = self.scales
        for model, role in ((large, "drafter"), (refiner, "refiner")):
            if model.tuned_as is not None:
                tuned_role, tuned_count = model.tuned_as
                require(tuned_role == role, f"A fine-tuned {tuned_role} cannot be VARCoDe's {role}. Swap the models.")
                require(count in (None, tuned_count), f"The {role} was tuned for scales={tuned_count}, not {count}.")
                count = tuned_count
        return max(1, len(large.pyramid.sides) - 2) if count is None else int(count)

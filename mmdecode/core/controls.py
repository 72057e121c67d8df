"""What else could explain a method's gain (Yin et al., arXiv 2504.10020). `compare` runs these beside the method."""

from dataclasses import dataclass, replace
from typing import Any

from mmdecode.core.identity import is_own
from mmdecode.core.notation import settings


@dataclass(frozen=True)
class Ablation:
    """The method without its main effect. The ablations of a set's methods run together, as one control."""

    name: str
    method: Any
    cut_off: float | None = None  # its `beta`, if nothing else is left of it; equal cut-offs then run once
    label: str = "cut-off only"  # what is left of the method, for the control's name


@dataclass(frozen=True)
class CutOff:
    """Sampling among the tokens that are at least `beta` times as likely as the best. For a set without ablations."""

    beta: float


@dataclass(frozen=True)
class Sharpening:
    """Sampling at the set's temperature divided by `factor`."""

    factor: float


Control = Ablation | CutOff | Sharpening


def usual_controls(guide: Any) -> list[Control]:
    """By the convention that a guide's `alpha` is its weight, and its `beta` a plausibility cut-off."""
    beta = getattr(guide, "beta", None)
    if not hasattr(guide, "alpha"):
        return [CutOff(beta)] if beta else []
    if all(item.name != "alpha" for item in settings(type(guide))) or not _acts(guide.alpha):
        return []
    # Another author's guide may do more than cut off when its weight is 0.
    cut_off = beta if is_own(type(guide)) else None
    return [Ablation(f"{guide.name.lower()}:alpha=0", replace(guide, alpha=0.0), cut_off)]


def _acts(weight: Any) -> bool:
    return bool(weight.any() if hasattr(weight, "any") else weight)

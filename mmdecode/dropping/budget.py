"""The one budget: `keep` is the share of each image's tokens that a layer keeps, averaged over the layers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral

from mmdecode.core.method import Method
from mmdecode.core.request import Request
from mmdecode.errors import require

# The layers before the first cut may spend this much of the budget. With more, the rest would see next to nothing.
_BEFORE_FIRST_CUT = 2 / 3


def check_once(kind: type[Method], request: Request) -> None:
    """For a method that has a `keep` and is no `Dropper`, of which the engine allows only one anyway."""
    count = sum(isinstance(other, kind) for other in request.methods)
    require(count < 2, f"{kind.__name__} is given twice. Use one.")


def check_cuts(method: Method, cuts: Sequence[int] | None, depth: int | None = None) -> None:
    if cuts is None:
        return
    whole = isinstance(cuts, Sequence) and cuts and all(isinstance(cut, Integral) for cut in cuts)
    require(
        whole and all(a < b for a, b in pairwise([-1, *cuts])),
        f"{method.name}'s layers must be whole numbers from 0, in rising order, not {cuts!r}.",
    )
    if depth is not None:
        require(cuts[-1] < depth, f"{method.name} names layer {cuts[-1]}, and this model's last is {depth - 1}.")


def portion(share: float, total: int) -> int:
    """An image never vanishes altogether."""
    return min(total, max(1, round(share * total)))


def spread(count: int, sizes: Sequence[int]) -> list[int]:
    """`count` split in proportion to `sizes`. The last part, which is an overview if there is one, is never empty."""
    return [b - a for a, b in pairwise(edge * count // sum(sizes) for edge in accumulate(sizes, initial=0))]


def scaled(cuts: Sequence[int], depth: int) -> list[int]:
    """Cuts that a paper gives for 32 layers, at the same relative depths."""
    return sorted({min(depth - 1, max(1, (cut * depth + 16) // 32)) for cut in cuts})


def reachable(cuts: Sequence[int], depth: int, keep: float) -> list[int]:
    """`cuts`, with the first moved as far forward as the budget demands."""
    return [min(cuts[0], int(_BEFORE_FIRST_CUT * keep * depth + 1e-9)), *cuts[1:]]


def ratio_for(cuts: Sequence[int], depth: int, keep: float, total: int) -> float:
    """The share of `total` tokens that must survive each of the cuts for the mean over the layers to be `keep`."""
    spans = [b - a for a, b in pairwise([0, *cuts, depth])]
    low, high = 0.0, 1.0
    for _ in range(50):
        ratio = (low + high) / 2
        spent = sum(span * max(ratio**step, 1 / total) for step, span in enumerate(spans))
        low, high = (ratio, high) if spent < keep * depth else (low, ratio)
    return high

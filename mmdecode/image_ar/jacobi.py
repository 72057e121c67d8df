from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import MOST_NODES, Proposer
from mmdecode.core.method import Drafter, Search
from mmdecode.core.model import Adapter
from mmdecode.errors import UnsupportedError
from mmdecode.image_ar.coupling import Coupling, Redrawing
from mmdecode.image_ar.window import Init, Refining

Variant = Literal["identical", "coupled", "sjd"]

_WINDOWS = {"identical": None, "coupled": 32, "sjd": 16}


@dataclass(frozen=True)
class Jacobi(Drafter):
    """Speculative Jacobi decoding: guess a window of coming tokens, and let every pass check and improve them.
    Needs no second model and no training. By default a seed gives the same output as without it.

    Teng et al., ICLR 2025, arXiv 2410.01699. `window` counts the tokens in a pass, and is by default chosen from
    their measured cost. `variant="sjd"` is the paper's rule and `variant="coupled"` is maximal coupling. Those two
    keep the model's distribution, but not a seed's tokens, which depend on the window; so theirs is fixed, at 16 and
    32. `init` is the first guess for a slot: the token `above` it, the one to its `left`, or a `random` one. The
    default is `above`, `left` on text, and `random` for `sjd`.
    """

    runs_on: ClassVar[tuple[str, ...]] = ("text", "image")

    window: int | None = None
    variant: Variant = "identical"
    init: Init | None = None

    def __post_init__(self) -> None:
        checks.count(self, "window", high=MOST_NODES, optional=True)
        checks.choice(self, "variant", get_args(Variant))
        checks.choice(self, "init", get_args(Init), optional=True)

    @property
    def size(self) -> int | None:
        return _WINDOWS[self.variant] if self.window is None else self.window

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if self.init == "above" and adapter.makes == "text":
            raise UnsupportedError("Text has no token above another. Use Jacobi's init=left or init=random.")

    def drafting(self, engine: MethodContext) -> Proposer:
        if self.variant == "sjd":
            return Redrawing(self.init or "random", engine.adapter.vocabulary)
        return Refining(self.init or "above", engine.adapter.vocabulary)

    def search(self, engine: MethodContext) -> Search | None:
        if self.variant == "identical":
            return None
        if sum(isinstance(method, Drafter) for method in engine.methods) > 1:
            raise UnsupportedError(f"Jacobi's {self.variant} variant takes no second drafter. Its default one does.")
        return Coupling(engine)

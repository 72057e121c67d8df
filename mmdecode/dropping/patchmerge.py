from dataclasses import dataclass, replace

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.state import RequestState
from mmdecode.dropping.budget import check_once
from mmdecode.errors import UnsupportedError


@dataclass(frozen=True)
class PatchMerge(Method):
    """Merge similar patches inside the vision encoder, and restore the full grid at its end.

    After ToMe (Bolya et al., ICLR 2023, arXiv 2210.09461). `keep` is the share of the patches that a layer of the
    encoder works on, averaged over the layers. The decoder sees as many tokens as ever, so every guide and dropper
    works after it.
    """

    keep: float = 0.6

    prepares_first = True  # so that no side request encodes the image without it

    def __post_init__(self) -> None:
        checks.share(self, "keep")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if reason := VisionAdapter.of(adapter).merging_obstacle:
            raise UnsupportedError(f"PatchMerge cannot be used on this model: {reason}. A smaller max_side works.")

    def check_request(self, request: Request) -> None:
        check_once(PatchMerge, request)

    def prepare(self, row: RequestState) -> Prompt:
        row.stats.approximation = str(replace(row.engine.adapter.approximation, patch_keep=self.keep))
        images = tuple(replace(visual, patch_keep=float(self.keep)) for visual in row.prompt.images)
        return replace(row.prompt, images=images)

from dataclasses import dataclass

from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.contrast import contrast
from mmdecode.core.method import Guide
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.scores import Evidence
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError


@dataclass(frozen=True)
class TCD(Guide):
    """Temporal Contrastive Decoding: favour what the model says of a video over what it says of a few of its frames.

    Zhang et al., 2024, arXiv 2409.16597. The branch has every `stride`-th frame, in order, which keeps the scene and
    blurs the event; it costs the encoder nothing. The authors publish no code and tune per model, so the defaults
    are ours.
    """

    rereads = True
    for_video = True

    alpha: float = 0.5
    beta: float = 0.5
    stride: int = 4

    def __post_init__(self) -> None:
        checks.number(self, "alpha")
        checks.number(self, "beta", high=1)
        checks.number(self, "stride", low=2, whole=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        VisionAdapter.of(adapter).check_frames(self.name)

    def branches(self, row: RequestState) -> list[Prompt]:
        adapter = VisionAdapter.of(row.engine.adapter)
        if all(len(video) == 1 for video in adapter.videos(row.request.prompt)):
            raise UnsupportedError(
                f"TCD needs a video of more than {'one frame' if adapter.frames_at_once == 1 else 'two frames'}. "
                "For a single picture, use VCD."
            )
        dropped = {
            image for video in adapter.videos(row.prompt) for image in video if image not in video[:: self.stride]
        }
        # FrameDrop may have left one frame. Nothing happens in such a video, and there is nothing to contrast.
        return [adapter.without_frames(row.prompt, dropped)] if dropped and self.alpha else []

    def guide(self, scores: Tensor, evidence: Evidence) -> Tensor:
        branch = evidence.branches[0] if evidence.branches else evidence.logits
        return contrast(scores, evidence.logits, branch, self.alpha, self.beta)

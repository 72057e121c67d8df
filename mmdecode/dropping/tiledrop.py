from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core import checks
from mmdecode.core.method import Method
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt, Visual
from mmdecode.core.request import Request
from mmdecode.core.state import RequestState
from mmdecode.dropping.budget import check_once, portion
from mmdecode.dropping.tokens import top
from mmdecode.errors import UnsupportedError

_CELLS = 16  # along a tile's side


def lost_detail(canvas: Tensor, rows: int, columns: int) -> Tensor:
    """[tiles, cells]: the mean square of what shrinking the picture to one tile takes from each part of it."""
    grey = canvas.float().mean(0)[None, None]
    overview = F.avg_pool2d(grey, (rows, columns))
    lost = grey.sub_(F.interpolate(overview, grey.shape[2:], mode="bilinear")).square_()
    cells = F.adaptive_avg_pool2d(lost, (rows * _CELLS, columns * _CELLS))
    return cells.view(rows, _CELLS, columns, _CELLS).transpose(1, 2).reshape(rows * columns, -1)


@dataclass(frozen=True)
class TileDrop(Method):
    """Encode an image's overview and only the tiles that add the sharpest detail to it.

    Our own method, for models that cut images into tiles, where the encoder takes most of the time. `keep` counts
    the overview, and is rounded to whole tiles. It combines with any one dropper.
    """

    keep: float = 0.35

    takes_video = False  # a frame has no tiles

    def __post_init__(self) -> None:
        checks.share(self, "keep")

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if not VisionAdapter.of(adapter).marks_tiles:
            raise UnsupportedError(
                "TileDrop is for models whose prompt says where each tile lies: SmolVLM and Idefics3. "
                "On this one, use max_side or a dropper such as DivPrune."
            )

    def check_request(self, request: Request) -> None:
        check_once(TileDrop, request)

    def prepare(self, row: RequestState) -> Prompt:
        adapter, prompt = VisionAdapter.of(row.engine.adapter), row.prompt
        for image, visual in enumerate(prompt.images):
            rows, columns = adapter.tiling(visual)
            count = portion(self.keep, rows * columns + 1) - 1
            if count < rows * columns:
                prompt = adapter.with_tiles(prompt, image, top(self.score(row, visual), count).tolist())
        return prompt

    def score(self, row: RequestState, visual: Visual) -> Tensor:
        """[tiles] on the CPU, higher for those that should stay."""
        adapter = VisionAdapter.of(row.engine.adapter)

        def sharpest() -> Tensor:
            return lost_detail(adapter.canvas(visual), *adapter.tiling(visual)).amax(1).cpu()

        return row.recall(lambda: ("detail", visual.key), sharpest)

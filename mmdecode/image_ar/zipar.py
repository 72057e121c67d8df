from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from mmdecode.adapters.generators.frames import Frame, PicturePrompt
from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.method import Method, Search
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.core.waves import UNKNOWN, WaveOrder
from mmdecode.errors import UnsupportedError
from mmdecode.search.waves import WaveSampler

_NEVER = 2**30


class _Node(NamedTuple):
    wave: int
    position: int
    source: int  # the position whose token it holds
    hidden_from: int = _NEVER


def _waves_of_cells(frame: Frame, window: int, first: int) -> list[int]:
    """The wave that draws each position. The rows up to `first` wait for the whole row above."""
    waves: list[int] = []
    start = 0
    for row in range(frame.rows):
        # Without a marker, the row after `first` has no finished row from which to copy a stand-in, and so waits too.
        waits = row < first + (not frame.row_end) or row == frame.rows - 1
        lead = frame.columns if waits else window
        waves += range(start, start + frame.columns)
        waves += [start + lead - 1] * len(frame.row_end)  # a marker is known, so it is drawn as soon as it is needed
        start += lead
    return waves + [waves[-1]] * len(frame.end)


def _stand_ins(frame: Frame, waves: list[int]) -> list[_Node]:
    """For each row that starts before the one above has ended: the newest token of the row above that one."""
    nodes = []
    for first in range(2 * frame.columns, frame.length, frame.columns) if not frame.row_end else ():
        if waves[first - 1] >= waves[first]:
            above = range(first - 2 * frame.columns, first - frame.columns)
            newest = max(cell for cell in above if waves[cell] < waves[first])
            nodes.append(_Node(waves[first], first - 1, newest, hidden_from=waves[first - 1] + 1))
    return nodes


@lru_cache(maxsize=16)
def zipped(
    rows: int, columns: int, row_end: tuple[int, ...], end: tuple[int, ...], window: int, first: int
) -> WaveOrder:
    frame = Frame(rows, columns, (), row_end, end)
    waves = _waves_of_cells(frame, window, first)
    nodes = [_Node(wave + 1, cell, cell) for cell, wave in enumerate(waves) if wave < max(waves)]
    nodes = sorted([*nodes, *_stand_ins(frame, waves)])
    number = {(node.wave, node.position): index for index, node in enumerate(nodes)}
    any_of_wave = {node.wave: index for index, node in enumerate(nodes)} | {0: TRUNK}  # enough for a marker
    readers = [number.get((wave, cell - 1), any_of_wave[wave]) for cell, wave in enumerate(waves)]
    fed_in, depths, sources, hidden_from = np.array(nodes).T
    return WaveOrder(
        drawn_in=np.array(waves),
        readers=np.array(readers)[:, None],
        fed_in=fed_in,
        depths=depths,
        sources=sources,
        hidden_from=hidden_from,
    )


@dataclass(frozen=True)
class ZipAR(Method):
    """Approximate. Start each row of a raster generator while the one above is only `window` tokens ahead.

    He et al., ICML 2025, arXiv 2412.04062. A picture takes about rows x `window` passes. Tokens are drawn without
    part of their context and are never corrected, so a narrow window damages the picture; `compare-pictures` shows it.
    Tokens that are not drawn yet are hidden. The default is two thirds of a row, and a whole row is plain decoding.
    """

    runs_on: ClassVar[tuple[str, ...]] = ("image",)
    approximate: ClassVar[bool] = True

    window: int | None = None

    def __post_init__(self) -> None:
        checks.number(self, "window", 2, 2**16 - 1, whole=True, optional=True)

    def check(self, adapter: Adapter) -> None:
        super().check(adapter)
        if adapter.draws_in_waves:
            name = type(adapter).__name__
            raise UnsupportedError(f"ZipAR is for raster generators, and {name} draws many tokens a pass already.")

    def prepare(self, row: RequestState) -> Prompt:
        prompt = row.prompt
        assert isinstance(prompt, PicturePrompt)
        frame = prompt.frame
        window = max(2, -(-2 * frame.columns // 3)) if self.window is None else self.window
        if window >= frame.columns:
            return prompt
        first = 0 if prompt.given is None else int((prompt.given == UNKNOWN).argmax()) // frame.stride
        return replace(prompt, order=zipped(frame.rows, frame.columns, frame.row_end, frame.end, window, first))

    def search(self, engine: MethodContext) -> Search:
        return WaveSampler()

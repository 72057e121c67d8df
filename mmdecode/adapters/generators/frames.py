"""Where a picture's tokens go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.prompt import Prompt
from mmdecode.core.waves import Numbers, WaveOrder


@dataclass(frozen=True)
class Frame:
    """A grid in raster order, and the markers that the model expects around it."""

    rows: int
    columns: int
    codes: Sequence[int]  # the ids that may fill the grid
    row_end: tuple[int, ...] = ()
    end: tuple[int, ...] = ()

    @property
    def stride(self) -> int:
        return self.columns + len(self.row_end)

    @property
    def length(self) -> int:
        return self.rows * self.stride + len(self.end)

    def marker(self, position: int) -> int | None:
        """The token that must stand at `position`, if it is no part of the grid."""
        row, column = divmod(position, self.stride)
        if row >= self.rows:
            return self.end[position - self.rows * self.stride]
        return self.row_end[column - self.columns] if column >= self.columns else None

    def grid_of(self, tokens: Tensor) -> Tensor:
        """[rows, columns] of `tokens` [length]."""
        return tokens[: self.rows * self.stride].view(self.rows, -1)[:, : self.columns]

    def with_markers(self, grid: Tensor) -> Tensor:
        """[length] of `grid` [rows, columns]."""
        rows = torch.cat([grid, grid.new_tensor(self.row_end).expand(self.rows, -1)], 1)
        return torch.cat([rows.flatten(), grid.new_tensor(self.end)])


@dataclass(frozen=True, kw_only=True)
class Pyramid(Frame):
    """Square grids of growing `sides`, one after the other. The last is the frame's own."""

    sides: tuple[int, ...]

    @classmethod
    def of(cls, sides: Sequence[int], codes: int) -> Pyramid:
        return cls(sides[-1], sides[-1], range(codes), sides=tuple(sides))

    @property
    def length(self) -> int:
        return self.scales[-1].stop

    @property
    def scales(self) -> list[slice]:
        """The tokens of each."""
        return [slice(*ends) for ends in pairwise(accumulate((side**2 for side in self.sides), initial=0))]

    @property
    def levels(self) -> Numbers:
        """[length] each token's scale."""
        return np.repeat(np.arange(len(self.sides)), np.square(self.sides))

    def marker(self, position: int) -> None:
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class PicturePrompt(Prompt):
    frame: Frame
    order: WaveOrder | None = None  # in the place of the model's own
    given: Numbers | None = None  # [frame.length] tokens that are not to be drawn, and `UNKNOWN` elsewhere

"""What each sequence's prompt hands to every layer, as the class does in a network with adaptive norms."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.host import send


class Conditions:
    """Of one pass, whose sequences have `counts` tokens each."""

    def __init__(self, conditions: Sequence[Tensor | None], counts: Sequence[int]) -> None:
        self._table = torch.stack([own for own in conditions if own is not None], 1)  # [vectors, sequences, d]
        self._owners: Tensor | None = None  # [T], where the counts differ
        if len(set(counts)) > 1:
            self._owners = send(np.repeat(np.arange(len(counts)), counts), self._table.device)

    def __getitem__(self, vectors: slice) -> Tensor:
        """[vectors, groups, 1, d], for the pass's tokens viewed as [groups, T / groups, d]."""
        chosen = self._table[vectors]
        return (chosen if self._owners is None else chosen[:, self._owners])[:, :, None]

"""What transformers' `generate` holds between two passes of a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmdecode.core.host import send


@dataclass(eq=False)
class Past:
    """A batch of texts, padded on the left, that a model's own forward pass has seen.

    An adapter that needs more than the cache for its next pass keeps that here too. It replaces values, and never
    writes into them, since copies of a `Past` share them.
    """

    cache: Any = None  # a transformers cache
    lengths: list[int] = field(default_factory=lambda: [0])  # tokens of each row, without padding
    columns: dict[str, Tensor] = field(default_factory=dict)  # [..., rows, width]: a value per token
    options: dict[str, Any] = field(default_factory=dict)  # the same for any row
    private: dict[str, Any] = field(default_factory=dict)  # of a single row; lost when it joins others
    rigid: bool = False  # whether `private` changes with each token, so that the row cannot be cut or joined

    @property
    def width(self) -> int:
        return max(self.lengths)

    @property
    def is_padded(self) -> bool:
        return min(self.lengths) < self.width

    def attention_mask(self, new: int, device: torch.device) -> Tensor:
        """[rows, width + new]: 1 for a token, 0 for padding."""
        padding = self.width - torch.tensor(self.lengths)
        return send((torch.arange(self.width + new) >= padding[:, None]).long(), device)

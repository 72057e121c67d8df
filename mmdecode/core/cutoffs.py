"""transformers' top-k and top-p with the same results to the bit. On a CPU, NumPy finds the threshold much sooner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def suits_numpy(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32


@dataclass(frozen=True)
class TopK:
    stock: Any

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not suits_numpy(scores):
            return torch.as_tensor(self.stock(ids, scores))
        dropped = max(0, scores.shape[-1] - self.stock.top_k)
        least = torch.from_numpy(np.partition(scores.detach().numpy(), dropped)[..., dropped, None])
        return scores.masked_fill(scores < least, self.stock.filter_value)


@dataclass(frozen=True)
class TopP:
    stock: Any

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if suits_numpy(scores):
            ascending = torch.from_numpy(np.sort(scores.detach().numpy()))
            is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - self.stock.top_p
            is_dropped[..., -self.stock.min_tokens_to_keep :] = False
            dropped = is_dropped.count_nonzero(-1)[..., None]
            is_below = scores < ascending.gather(-1, dropped)
            # Where the cut falls between equal scores, only the stock sort knows which of them stay.
            if torch.equal(is_below.count_nonzero(-1)[..., None], dropped):
                return scores.masked_fill(is_below, self.stock.filter_value)
        return torch.as_tensor(self.stock(ids, scores))

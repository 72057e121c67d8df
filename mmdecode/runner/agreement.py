"""Whether two ways to compute the same logits agree, as far as rounding lets them."""

import torch
from torch import Tensor


def tolerance_for(dtype: torch.dtype) -> float:
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def differ(ours: Tensor, stock: Tensor, tolerance: float) -> bool:
    """Whether any vector is further off than that share of its length. NaN is never near."""
    stock = stock.float()
    ours = ours.to(stock.device).float()
    # A model may ban tokens by logits so low that they would dwarf all others.
    banned = (stock < -1e4) & (ours < -1e4)
    distance = (ours - stock).masked_fill(banned, 0).norm(dim=-1)
    return not bool((distance <= tolerance * stock.masked_fill(banned, 0).norm(dim=-1)).all())

"""Randomness as a pure function of a key, made on the device by a counter-based hash (SplitMix64).

Nothing here has state, so a value does not depend on what else was drawn, in what order, or in which batch.
"""

import hashlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmdecode.core.host import send
from mmdecode.errors import MMDecodeError, require

Seed = int | Sequence[int] | Tensor | None

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # int64 arithmetic wraps, so constants are written signed
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def derive(*parts: int | str | bytes) -> int:
    """A 53-bit key from any labels: small enough to pass through JSON in every language."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 11


def row_seeds(seed: Seed, rows: int) -> list[int]:
    """One seed per row. Row 0 gets a single seed as it is; `None` takes one draw from torch's generator."""
    if seed is None:
        seed = int(torch.randint(2**53, (), device="cpu"))
    given: Any = seed.tolist() if hasattr(seed, "tolist") else seed
    try:
        if isinstance(given, Sequence) and not isinstance(given, str):
            seeds = [operator.index(value) for value in given]
        else:
            first = operator.index(given)
            seeds = [derive(first, "row", row) if row else first for row in range(rows)]
    except TypeError:
        raise MMDecodeError(f"seed must be a whole number or one per row, not {seed!r}.") from None
    require(len(seeds) == rows, f"Got {len(seeds)} seeds for {rows} rows; give one seed, or one per row.")
    return seeds


def uniform(keys: Sequence[int], count: int | Tensor, device: torch.device) -> Tensor:
    """[len(keys), count] float32 in (0, 1), finely resolved near 0. A tensor picks out those columns alone."""
    state = send(keys, device)[:, None]
    state = state + (count + 1 if isinstance(count, Tensor) else torch.arange(1, count + 1, device=device)) * _GOLDEN
    for shift, factor in _ROUNDS:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        state *= factor
    bits = (state >> 16).bitwise_and_(2**48 - 1)
    return bits.float().add_(0.5).mul_(2.0**-48).clamp_(max=1 - 2.0**-24)


def gumbel(keys: Sequence[int], count: int | Tensor, device: torch.device) -> Tensor:
    """[len(keys), count] standard Gumbel noise. Small uniforms map to the upper tail, which picks rare tokens."""
    return uniform(keys, count, device).neg_().log1p_().neg_().log_().neg_()


def gumbel_at(key: int, column: int) -> float:
    """One value of `gumbel`, worked out on the host. It agrees up to rounding."""
    state = (key + (column + 1) * _GOLDEN) % 2**64
    for shift, factor in _ROUNDS:
        state = (state ^ state >> shift) * factor % 2**64
    share = min(((state >> 16) + 0.5) * 2.0**-48, 1 - 2.0**-24)
    return -math.log(-math.log1p(-share))


def normal(keys: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """[len(keys), *shape] standard normal noise (Box-Muller)."""
    count = math.prod(shape)
    first, second = uniform(keys, count + count % 2, device).chunk(2, dim=1)
    radius, angle = first.log().mul_(-2).sqrt_(), second * (2 * math.pi)
    return torch.cat([radius * angle.cos(), radius * angle.sin()], 1)[:, :count].reshape(len(keys), *shape)

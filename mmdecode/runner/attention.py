"""Attention, for prefill and decoding alike: fused where it can be, and written out where scores are read or edited.

The third backend is the native kernel, which attends as part of a whole layer.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core.model import Readings
from mmdecode.runner.interface import Edit, Place

QUERY_BLOCK = 128  # queries whose attention weights exist at one time


class _WithoutCudnn:
    """Keeps attention from cuDNN, which builds a plan for every new shape, and our shapes change with every step.

    torch's switch is one for the whole process, so the first thread to enter sets it and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes = 0
        self._has_switched = False

    def __enter__(self) -> None:
        cuda = torch.backends.cuda
        with self._lock:
            # A caller who has ruled out the other kernels wants this one.
            if cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled():
                self._has_switched = True
                cuda.enable_cudnn_sdp(False)
            self._passes += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._passes -= 1
            if self._has_switched and not self._passes:
                torch.backends.cuda.enable_cudnn_sdp(True)
                self._has_switched = False


without_cudnn = _WithoutCudnn()


def fused(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, causal: bool = False
) -> Tensor:
    """`query` [batch, heads, n, size] over `keys` and `values` [batch, kv heads, K, size]."""
    group = query.shape[1] // keys.shape[1]
    if mask is not None and group > 1 and not query.is_cpu:
        # CUDA's fast kernels take a mask or grouped heads, and fall back on a quadratic one for both.
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    grouped = query.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def weights(query: Tensor, keys: Tensor, scale: float, place: Place, edits: Sequence[Edit] = ()) -> Tensor:
    """[heads, n, K] for one sequence's `query` [n, heads, size] and `keys` [kv heads, K, size].

    In float32, because the products overflow float16 in some models.
    """
    assert place.visible is not None
    grouped = query.float().unflatten(1, (len(keys), -1)) * scale  # [n, kv heads, group, size]
    scores = torch.einsum("qhgs,hks->hgqk", grouped, keys.float()).flatten(0, 1)
    for edit in edits:
        if edit.scores is not None:
            scores = edit.scores(scores, place)
    return scores.masked_fill(~place.visible, -torch.inf).softmax(-1)


def mix(weights: Tensor, values: Tensor) -> Tensor:
    """[n, heads, size] from `weights` [heads, n, K] and `values` [kv heads, K, size]."""
    grouped = weights.to(values.dtype).unflatten(0, (len(values), -1))
    return torch.einsum("hgqk,hks->qhgs", grouped, values).flatten(1, 2)


def score_edits(edits: Sequence[Edit], layer: int) -> list[Edit]:
    return [edit for edit in edits if edit.scores is not None and layer in edit.layers]


def readers(edits: Sequence[Edit], layer: int) -> list[Edit]:
    return [edit for edit in edits if edit.reader is not None and layer in edit.layers]


def read(edits: Sequence[Edit], weights: Tensor, values: Tensor, place: Place, into: Readings, first_row: int) -> None:
    """Show the readers some tokens' attention, and note what they return under those tokens' rows of the output."""
    for edit in readers(edits, place.layer):
        assert edit.reader is not None
        result = edit.reader(weights, values, place)
        for row, own in enumerate(() if result is None else result, first_row):
            into.setdefault(row, {})[edit.owner, place.layer] = own

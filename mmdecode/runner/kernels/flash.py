"""Native attention for many queries at once. Binds `attention.h` and `int8_attention.h`."""

from ctypes import Structure, byref, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from mmdecode.runner.kernels.native import address, kernels, scratch

WIDEST_INT8 = 256  # head


class _Heads(Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("to_batch", "to_head", "to_token")))


class _Attention(Structure):
    _fields_ = (
        *((name, _Heads) for name in ("query", "key", "value")),
        *((name, c_void_p) for name in ("bias", "visible", "out", "scratch")),
        *((name, c_int64) for name in ("batch", "heads", "kv_heads", "queries", "keys", "size", "causal", "threads")),
        ("scale", c_double),
    )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`query` [batch, heads, n, size] over `key` and `value` [batch, kv heads, K, size], in float32.

    `bias` [batch, K] is added to the scores, and `visible` [n, K] says which keys a query sees. A query's result is
    the same to the bit whatever other queries, hidden keys after its own, and threads there are.
    """
    return _attend("mm_attention", (query, key, value), scale, bias, visible, causal)


def int8_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """The same in 8 bits, for as many key heads as query heads, no wider than `WIDEST_INT8`."""
    assert query.shape[1] == key.shape[1]
    assert query.shape[3] <= WIDEST_INT8
    return _attend("mm_int8_attention", (query, key, value), scale, bias, None, False)


def _attend(
    name: str, given: tuple[Tensor, ...], scale: float, bias: Tensor | None, visible: Tensor | None, causal: bool
) -> Tensor:
    parts = [part.float() if part.stride(3) == 1 else part.float().contiguous() for part in given]
    batch, heads, queries, size = parts[0].shape
    _, kv_heads, keys, _ = parts[1].shape
    # The kernel cannot check what it is handed.
    fits = all(part.is_cpu for part in parts) and parts[1].shape == parts[2].shape == (batch, kv_heads, keys, size)
    if not fits or not keys or heads % kv_heads or (causal and queries != keys):
        raise ValueError(f"These are not one attention's inputs on the CPU: {[part.shape for part in parts]}.")
    bias = None if bias is None else bias.float().expand(batch, keys).contiguous()
    visible = None if visible is None else visible.bool().expand(queries, keys).contiguous()

    output, threads = parts[0].new_empty(batch, queries, heads, size), torch.get_num_threads()
    strided: list[Any] = [_Heads(part.data_ptr(), *part.stride()[:3]) for part in parts]
    sizes = (batch, heads, kv_heads, queries, keys, size, causal, threads)
    call = _Attention(*strided, address(bias), address(visible), address(output), None, *sizes, scale)
    room = scratch(threads * getattr(kernels(), f"{name}_scratch")(byref(call)))
    call.scratch = room.data_ptr()
    getattr(kernels(), name)(byref(call))
    return output.transpose(1, 2)

"""Binds `kernels.c`. Where it cannot be built, `library()` is `None`."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.errors import UnsupportedError
from mmdecode.runner.decode import AttentionMetadata
from mmdecode.runner.kernels import build

_FORMATS = (torch.float32, torch.float16, torch.bfloat16)
_STORE, _GATE = 0, 2


class _Matrix(Structure):
    _fields_ = (("panels", c_void_p), ("bias", c_void_p), *((n, c_int64) for n in ("inputs", "outputs", "format")))


class _Layer(Structure):
    _fields_ = (
        *((name, _Matrix) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_size")),
        *((name, c_double) for name in ("epsilon", "scale")),
    )


class _Step(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("tokens", "width", "threads")),
        *((name, c_void_p) for name in ("places", "cos", "sin", "mask", "scratch")),
    )


def warn_of_slower_kernel(reason: str) -> None:
    message = "mmdecode uses a slower CPU kernel than its native one: %s. MMDECODE_KERNEL=fbgemm skips the attempt."
    logging.getLogger(__name__).warning(message, reason)


@cache
def library() -> ctypes.CDLL | None:
    try:
        kernels = build.load()
    except build.UnavailableError as reason:
        warn_of_slower_kernel(str(reason))
        return None
    kernels.mm_lanes.restype = kernels.mm_scratch.restype = kernels.mm_attention_scratch.restype = c_int64
    kernels.mm_linear.argtypes = [POINTER(_Matrix), c_void_p, c_void_p, c_int64, c_int64, c_int64]
    kernels.mm_scratch.argtypes = [POINTER(_Layer), POINTER(_Step)]
    kernels.mm_layers.argtypes = [POINTER(_Layer), c_int64, POINTER(_Step), c_void_p, c_int64]
    kernels.mm_attention_scratch.argtypes = [c_int64, c_int64]
    kernels.mm_attention.argtypes = [*[c_void_p] * 4, *[c_int64] * 4, c_double, c_void_p, c_int64]
    kernels.mm_rms_norm.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_double]
    kernels.mm_gelu.argtypes = [c_void_p, c_void_p, c_int64, c_int64]
    return kernels


def _kernels() -> ctypes.CDLL:
    kernels = library()
    if kernels is None:
        raise RuntimeError("the native kernels could not be built")
    return kernels


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _as_input(hidden: Tensor, features: int) -> Tensor:
    if hidden.shape[-1] != features or not hidden.is_cpu:
        raise ValueError(f"Expected {features} features on the CPU, got {hidden.shape} on {hidden.device}.")
    return hidden.float().contiguous()


def _narrowest(weight: Tensor) -> torch.dtype:
    blocks = weight.split(256)  # small temporaries keep the peak memory down
    return next((d for d in _FORMATS[:0:-1] if all(torch.equal(b.to(d).float(), b) for b in blocks)), torch.float32)


def _allocate(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in a mapping of its own, which the system can back with huge pages and takes back when freed."""
    pages = mmap.mmap(-1, like.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(like.shape).copy_(like)


class Matrix:
    """A linear map packed in the narrowest format that holds its weights exactly.

    `gated` weights are a gate's rows followed by as many value rows, and give `silu(gate) * value`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool = False) -> None:
        self._kernels = _kernels()
        lanes, (outputs, inputs) = self._kernels.mm_lanes(), weight.shape
        self.inputs, self.width, self._mode = inputs, outputs // 2 if gated else outputs, _GATE if gated else _STORE
        dtype = _narrowest(weight)

        def panels(rows: Tensor) -> Tensor:  # [outputs, c] to [panels, halves, lanes, c]
            if gated:
                return rows.view(2, -1, lanes, rows.shape[1]).transpose(0, 1)
            missing = -outputs % (2 * lanes)
            return (F.pad(rows, (0, 0, 0, missing)) if missing else rows).reshape(-1, 2, lanes, rows.shape[1])

        order = (0, 3, 2, 1) if dtype == torch.bfloat16 else (0, 3, 1, 2)
        self._panels = _allocate(panels(weight).permute(order), dtype)
        self._bias = None if bias is None else panels(bias[:, None]).clone(memory_format=torch.contiguous_format)
        self.struct = _Matrix(self._panels.data_ptr(), _address(self._bias), inputs, outputs, _FORMATS.index(dtype))

    @staticmethod
    def fits(size: int) -> bool:
        """Whether an axis of this size is made of whole vectors, as gates and the fused layer need."""
        return bool(size % _kernels().mm_lanes() == 0)

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden = _as_input(hidden, self.inputs)
        output = hidden.new_empty(*hidden.shape[:-1], self.width)
        rows, threads = hidden.numel() // self.inputs, torch.get_num_threads()
        self._kernels.mm_linear(self.struct, hidden.data_ptr(), output.data_ptr(), rows, self._mode, threads)
        return output


class FusedLayer:
    """A decoder layer as the kernel takes it."""

    def __init__(
        self,
        matrices: Sequence[Matrix],  # qkv, out, gate_up, down
        norms: Sequence[Tensor | None],  # attention, mlp, query, key
        shape: tuple[int, int, int],  # heads, kv heads, head size
        epsilon: float,
        scale: float,
    ) -> None:
        self._held = (matrices, [None if norm is None else norm.detach().contiguous() for norm in norms])
        self.struct = _Layer(*(m.struct for m in matrices), *map(_address, self._held[1]), *shape, epsilon, scale)


class FusedLayers:
    """Runs whole layers in one call, which spares a step some twenty operators per layer."""

    def __init__(self, layers: Sequence[FusedLayer]) -> None:
        self._kernels = _kernels()
        self._held = layers
        self._structs = (_Layer * len(layers))(*(layer.struct for layer in layers))
        self._widest = max(self._structs, key=lambda own: own.qkv.outputs + 2 * own.out.inputs + own.down.inputs)

    def __call__(self, layers: range, hidden: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Some neighbouring layers that share `metadata`."""
        hidden = hidden.contiguous()
        if metadata.native is None:
            metadata.native = self._describe(hidden, metadata)
        step, _ = metadata.native
        first = layers.start - metadata.group.layers.start
        self._kernels.mm_layers(self._structs[layers.start], len(layers), step, hidden.data_ptr(), first)
        return hidden

    def _describe(self, hidden: Tensor, metadata: AttentionMetadata) -> tuple[_Step, list[Any]]:
        """A pass in the kernel's terms, and the arrays that this points into."""
        assert metadata.rotary is not None
        group = metadata.group
        tables = [part.contiguous() for part in (*metadata.rotary, metadata.mask)]
        # The kernel cannot check what it is handed, and would write past the end of a narrower type.
        if any(part.dtype != torch.float32 or not part.is_cpu for part in (hidden, *tables)):
            raise UnsupportedError("The decoder's input is not float32 like its layers. Use runtime='portable'.")
        lanes = np.array(
            [_lane(slot.pool.store, slot.lane, group.layers.start - slot.pool.layers.start) for slot in group.slots]
        )
        places = np.ascontiguousarray(np.column_stack([lanes[metadata.packing.item], group.entries]), np.int64)
        sizes = (len(hidden), metadata.mask.shape[1], torch.get_num_threads())
        step = _Step(*sizes, places.ctypes.data, *map(_address, tables))
        scratch = hidden.new_empty(self._kernels.mm_scratch(self._widest, step))
        step.scratch = scratch.data_ptr()
        return step, [places, *tables, scratch]


def _lane(store: Tensor, lane: int, layer: int) -> tuple[int, int, int, int]:
    """The address of a lane's keys in a layer, and the floats to the next layer, to its values and to the next head."""
    to_layer, to_values, to_lane, to_head, _, _ = store.stride()
    return store.data_ptr() + store.itemsize * (layer * to_layer + lane * to_lane), to_layer, to_values, to_head


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Unmasked self-attention over float32 tensors of one shape, [batch, heads, tokens, size]."""
    kernels, threads = _kernels(), torch.get_num_threads()
    parts = [part.transpose(1, 2).contiguous() for part in (query, key, value)]
    output = torch.empty_like(parts[0])
    scratch = output.new_empty(threads * kernels.mm_attention_scratch(*query.shape[2:]))
    kernels.mm_attention(*map(_address, (*parts, output)), *output.shape, scale, scratch.data_ptr(), threads)
    return output.transpose(1, 2)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """For a `weight` whose size `Matrix.fits`."""
    size = len(weight)
    hidden, weight = _as_input(hidden, size), _as_input(weight, size)
    output = torch.empty_like(hidden)
    _kernels().mm_rms_norm(*map(_address, (hidden, weight, output)), hidden.numel() // size, size, epsilon)
    return output


def gelu_tanh(hidden: Tensor) -> Tensor:
    """For float32 tensors whose size `Matrix.fits`."""
    hidden = hidden.contiguous()
    output = torch.empty_like(hidden)
    _kernels().mm_gelu(hidden.data_ptr(), output.data_ptr(), hidden.numel(), torch.get_num_threads())
    return output

"""Loads `kernels.c`, and binds its matrices. Where it cannot be built, `library()` is `None`."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
from collections.abc import Sequence
from ctypes import Structure, byref, c_double, c_int64, c_void_p
from enum import IntEnum
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.runner.kernels import build


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8_BLOCKS = 3
    INT8_CHANNELS = 4


class Mode(IntEnum):
    """What ends a product."""

    STORE = 0
    GATE = 2
    GELU = 3
    QUICK_GELU = 4


EXACT_DIGITS = 3  # bytes per activation with which a product of 8-bit weights comes as close as float32 does

# Each function's arguments: p for a pointer, i for an integer, d for a double. Those that return give an integer.
_SIGNATURES = {
    "mm_lanes": "",
    "mm_fits": "piii",
    "mm_sampled_checksum": "pii",
    "mm_packed_bytes": "pi",
    "mm_pack": "ppii",
    "mm_linear_scratch": "pii",
    "mm_linear": "pppiiipi",
    "mm_rms_norm": "pppiid",
    "mm_scratch": "pp",
    "mm_layers": "pippi",
    "mm_level_scratch": "p",
    "mm_level": "p",
    "mm_likeliest": "p",
    "mm_before_attention": "ppppi",
    "mm_after_attention": "ppppi",
    "mm_attention_scratch": "p",
    "mm_attention": "p",
    "mm_int8_attention_scratch": "p",
    "mm_int8_attention": "p",
    "mm_chain_scratch": "p",
    "mm_chain": "pppipi",
    "mm_gelu": "ppii",
}
_TYPES = {"p": c_void_p, "i": c_int64, "d": c_double}


class MatrixStruct(Structure):
    _fields_ = (("panels", c_void_p), ("bias", c_void_p), *((n, c_int64) for n in ("inputs", "outputs", "format")))


def warn_of_slower_kernel(reason: str) -> None:
    message = "mmdecode uses a slower CPU kernel than its native one: %s. MMDECODE_KERNEL=fbgemm skips the attempt."
    logging.getLogger(__name__).warning(message, reason)


@cache
def library() -> ctypes.CDLL | None:
    try:
        loaded = build.load()
    except build.UnavailableError as reason:
        warn_of_slower_kernel(str(reason))
        return None
    for name, letters in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in letters], c_int64
    return loaded


def kernels() -> ctypes.CDLL:
    loaded = library()
    if loaded is None:
        raise RuntimeError("the native kernels could not be built")
    return loaded


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def as_input(hidden: Tensor, features: int) -> Tensor:
    if hidden.shape[-1] != features or not hidden.is_cpu:
        raise ValueError(f"Expected {features} features on the CPU, got {hidden.shape} on {hidden.device}.")
    return hidden.float().contiguous()


def scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _zeros(size: int) -> Tensor:
    """Bytes in a mapping of their own, which the system can back with huge pages and takes back when freed."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _narrowest(weights: Sequence[Tensor]) -> Format:
    fits, threads = kernels().mm_fits, torch.get_num_threads()
    for format in (Format.BFLOAT16, Format.FLOAT16):
        if all(fits(weight.data_ptr(), weight.numel(), format, threads) for weight in weights):
            return format
    return Format.FLOAT32


def _in_panels(bias: Tensor, gated: bool) -> Tensor:
    lanes = kernels().mm_lanes()
    if not gated:
        return F.pad(bias.float(), (0, -len(bias) % (2 * lanes)))
    halves = F.pad(bias.float().view(2, -1), (0, -(len(bias) // 2) % lanes))
    return halves.view(2, -1, lanes).transpose(0, 1).contiguous()


class Matrix:
    """A linear map, packed by default in the narrowest format that holds its weights exactly.

    Several weights give their outputs side by side. `gated` weights are a gate's rows followed by as many value rows,
    and give `silu(gate) * value`.
    """

    def __init__(
        self, weight: Tensor | Sequence[Tensor], bias: Tensor | None, gated: bool = False, format: Format | None = None
    ) -> None:
        self._kernels = kernels()
        given = [weight] if isinstance(weight, Tensor) else weight
        self.inputs = given[0].shape[1]
        weights = [as_input(own, self.inputs) for own in given]
        outputs = sum(map(len, weights))
        self.width = outputs // 2 if gated else outputs
        self.mode = Mode.GATE if gated else Mode.STORE
        self._bias = None if bias is None else _in_panels(bias, gated)

        format = _narrowest(weights) if format is None else format
        self.struct = MatrixStruct(None, address(self._bias), self.inputs, outputs, format)
        self._panels = _zeros(self._kernels.mm_packed_bytes(byref(self.struct), self.mode))
        self.struct.panels = self._panels.data_ptr()
        rows = np.concatenate([own.data_ptr() + own[0].nbytes * np.arange(len(own), dtype=np.int64) for own in weights])
        self._kernels.mm_pack(byref(self.struct), rows.ctypes.data, self.mode, torch.get_num_threads())

    @staticmethod
    def fits(size: int) -> bool:
        """Whether an axis of this size is made of whole vectors, as the fused layer needs."""
        return bool(size % kernels().mm_lanes() == 0)

    def __call__(self, hidden: Tensor, digits: int = EXACT_DIGITS) -> Tensor:
        """`INT8_BLOCKS` weights meet activations of `digits` bytes: 1, or as many as float32 has."""
        assert self.struct.format != Format.INT8_CHANNELS, "those are multiplied by a Chain"
        hidden = as_input(hidden, self.inputs)
        output = hidden.new_empty(*hidden.shape[:-1], self.width)
        rows, matrix = hidden.numel() // self.inputs, byref(self.struct)
        room = scratch(size) if (size := self._kernels.mm_linear_scratch(matrix, rows, digits)) else None
        threads = torch.get_num_threads()
        self._kernels.mm_linear(
            matrix, address(hidden), address(output), rows, self.mode, digits, address(room), threads
        )
        return output


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """For a `weight` whose size `Matrix.fits`."""
    size = len(weight)
    hidden, weight = as_input(hidden, size), as_input(weight, size)
    output = torch.empty_like(hidden)
    kernels().mm_rms_norm(*map(address, (hidden, weight, output)), hidden.numel() // size, size, epsilon)
    return output


def sampled_checksum(tensors: Sequence[Tensor]) -> int:
    """Of a few values in every row and every column of contiguous CPU tensors."""
    assert all(own.is_cpu and own.is_contiguous() for own in tensors)
    tables = np.array([(own.data_ptr(), len(own), own.nbytes // len(own)) for own in tensors], np.int64)
    return int(kernels().mm_sampled_checksum(tables.ctypes.data, len(tables), torch.get_num_threads()))


def gelu_tanh(hidden: Tensor) -> Tensor:
    """For float32 tensors whose size `Matrix.fits`."""
    hidden = hidden.contiguous()
    output = torch.empty_like(hidden)
    kernels().mm_gelu(hidden.data_ptr(), output.data_ptr(), hidden.numel(), torch.get_num_threads())
    return output

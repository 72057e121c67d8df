"""Whole decoder layers in the native kernel. Binds `decoder.h`."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, byref, c_double, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdecode.core.model import Rotary
from mmdecode.errors import UnsupportedError
from mmdecode.runner.decode import AttentionMetadata
from mmdecode.runner.kernels.native import Matrix, MatrixStruct, address, as_input, kernels


class _Layer(Structure):
    _fields_ = (
        *((name, MatrixStruct) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_size")),
        *((name, c_double) for name in ("epsilon", "scale")),
    )


class _Step(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("tokens", "width", "threads")),
        *((name, c_void_p) for name in ("places", "cos", "sin", "mask", "scratch")),
    )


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
        self.struct = _Layer(*(m.struct for m in matrices), *map(address, self._held[1]), *shape, epsilon, scale)
        self._kernels = kernels()

    def before_attention(self, hidden: Tensor, rotary: Rotary, digits: int) -> Tensor:
        """[T, heads + 2 * kv heads, size]: the queries and keys, rotated, and the values."""
        layer, size = self.struct, self.struct.head_size
        hidden = as_input(hidden, layer.qkv.inputs)
        cos, sin = (as_input(table.expand(len(hidden), size), size) for table in rotary)
        heads = hidden.new_empty(len(hidden), layer.qkv.outputs // size, size)
        self._run(self._kernels.mm_before_attention, hidden, heads, digits, cos, sin)
        return heads

    def after_attention(self, hidden: Tensor, mixed: Tensor, digits: int) -> Tensor:
        """The layer's output. It may overwrite `hidden`."""
        hidden = as_input(hidden, self.struct.qkv.inputs)
        self._run(self._kernels.mm_after_attention, hidden, as_input(mixed, self.struct.out.inputs), digits)
        return hidden

    def _run(self, half: Any, hidden: Tensor, heads: Tensor, digits: int, *rotary: Tensor) -> None:
        assert len(heads) == len(hidden)
        layer, step = byref(self.struct), _Step(len(hidden), 0, torch.get_num_threads(), None, *map(address, rotary))
        scratch = hidden.new_empty(self._kernels.mm_scratch(layer, byref(step)))
        step.scratch = scratch.data_ptr()
        half(layer, byref(step), address(hidden), address(heads), digits)


class FusedLayers:
    """Runs whole layers in one call, which spares a step some twenty operators per layer."""

    def __init__(self, layers: Sequence[FusedLayer]) -> None:
        self._kernels = kernels()
        self._held = layers
        self._structs = (_Layer * len(layers))(*(layer.struct for layer in layers))
        one_token = byref(_Step(1))
        self._widest = max(self._structs, key=lambda own: self._kernels.mm_scratch(byref(own), one_token))

    def __call__(self, layers: range, hidden: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Some neighbouring layers that share `metadata`."""
        hidden = hidden.contiguous()
        if metadata.native is None:
            metadata.native = self._describe(hidden, metadata)
        step, _ = metadata.native
        first = layers.start - metadata.group.layers.start
        self._kernels.mm_layers(byref(self._structs[layers.start]), len(layers), byref(step), hidden.data_ptr(), first)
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
            [lane_of(slot.pool.store, slot.lane, group.layers.start - slot.pool.layers.start) for slot in group.slots]
        )
        last_seen = metadata.visible.shape[1] - 1 - metadata.visible[:, ::-1].argmax(1)
        places = np.column_stack([lanes[metadata.packing.item], group.entries, last_seen])
        places = np.ascontiguousarray(places, np.int64)
        sizes = (len(hidden), metadata.mask.shape[1], torch.get_num_threads())
        step = _Step(*sizes, places.ctypes.data, *map(address, tables))
        scratch = hidden.new_empty(self._kernels.mm_scratch(byref(self._widest), byref(step)))
        step.scratch = scratch.data_ptr()
        return step, [places, *tables, scratch]


def lane_of(store: Tensor, lane: int, layer: int) -> tuple[int, int, int, int]:
    """The address of a lane's keys in a layer, and the floats to the next layer, to its values and to the next head."""
    to_layer, to_values, to_lane, to_head, _, _ = store.stride()
    return store.data_ptr() + store.itemsize * (layer * to_layer + lane * to_lane), to_layer, to_values, to_head

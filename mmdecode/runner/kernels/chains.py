"""An encoder's norm, 8-bit product, activation and second product, in one native call. Binds `encoder.h`."""

from collections.abc import Sequence
from ctypes import Structure, byref, c_double, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmdecode.runner.kernels.linears import joined_bias
from mmdecode.runner.kernels.native import Format, Matrix, MatrixStruct, Mode, address, as_input, kernels, scratch

_NO_NORM, _LAYER_NORM, _RMS_NORM = range(3)


class _Chain(Structure):
    _fields_ = (
        *((name, MatrixStruct) for name in ("first", "second")),
        *((name, c_void_p) for name in ("norm_weight", "norm_bias")),
        *((name, c_int64) for name in ("norm", "mode")),
        ("epsilon", c_double),
    )


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centres: bool  # as LayerNorm does, and RMSNorm does not


def _matrix(modules: Sequence[nn.Linear], gated: bool = False) -> Matrix:
    return Matrix([own.weight.detach() for own in modules], joined_bias(modules), gated, Format.INT8_CHANNELS)


class Chain:
    """`second(mode(first(norm(x))))`, with a scale for each output's weights and for each token.

    Several `first` modules give their outputs side by side; under `Mode.GATE` they are the gate and the value.
    """

    def __init__(
        self,
        first: Sequence[nn.Linear],
        norm: Norm | None = None,
        mode: Mode = Mode.STORE,
        second: nn.Linear | None = None,
    ) -> None:
        self._kernels = kernels()
        self._matrices = [_matrix(first, mode == Mode.GATE), *([_matrix([second])] if second else [])]
        self.inputs, self.width = self._matrices[0].inputs, self._matrices[-1].width
        self._struct = _Chain(*(matrix.struct for matrix in self._matrices), mode=mode, norm=_NO_NORM)
        if second and second.in_features != self._matrices[0].width:
            raise ValueError("The second product does not take what the first gives.")
        if norm:
            bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
            self._norm = [as_input(part.detach(), self.inputs).clone() for part in (norm.weight, bias)]
            self._struct.norm_weight, self._struct.norm_bias = map(address, self._norm)
            self._struct.norm = _LAYER_NORM if norm.centres else _RMS_NORM
            self._struct.epsilon = norm.epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        given, chain, threads = as_input(hidden, self.inputs), byref(self._struct), torch.get_num_threads()
        output = given.new_empty(*given.shape[:-1], self.width)
        room = scratch(threads * self._kernels.mm_chain_scratch(chain))
        tokens = given.numel() // self.inputs
        self._kernels.mm_chain(chain, address(given), address(output), tokens, address(room), threads)
        return output.to(hidden.dtype)

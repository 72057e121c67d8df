"""VAR's layers on the engine's cache. A sequence's class comes as the vectors that its prompt worked out once."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from torch import Tensor, nn

from mmdecode.adapters.generators.packing import is_packable
from mmdecode.adapters.generators.var_network import VECTORS, Block, Layer, VARNetwork, modulated
from mmdecode.core.model import ForwardContext, Runtime
from mmdecode.runner.decode import DecodeContext
from mmdecode.runner.encoder.arithmetic import Arithmetic
from mmdecode.runner.kernels import packing
from mmdecode.runner.kernels.linears import PLAIN, Linear
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.prefill import PrefillContext


def _rounded(block: Block, arithmetic: Arithmetic) -> list[Linear]:
    """What enters the MLP's second matrix has outliers, so that one is rounded more finely where it can be."""
    *others, last = block.matrices

    def pack() -> list[Linear]:
        return [*map(arithmetic.linear, others), arithmetic.finer(last) or arithmetic.linear(last)]

    matrices: list[Linear] = packing.rounded(block, arithmetic.kernel, pack)
    return matrices


class ScaleRuntime(Runtime):
    has_lens = False  # the head's norm needs the class

    def __init__(self, network: VARNetwork, packs: bool, arithmetic: Arithmetic | None) -> None:
        self.depth = len(network.blocks)
        matrices = [matrix for block in network.blocks for matrix in block.matrices]
        is_ordinary = packs and is_packable([*matrices, network.head])
        to_pack = [network.head] if arithmetic else [*matrices, network.head]
        kernel = packing.kernel_for(to_pack) if is_ordinary else PLAIN  # which also asks whether the copies fit
        if arithmetic is None:
            copies = [[_packed(own, kernel) for own in block.matrices] for block in network.blocks]
            self.name = "portable" if kernel == PLAIN else f"tuned/{kernel}"
        else:
            copies = [_rounded(block, arithmetic) for block in network.blocks]
            self.name, self.precision = f"tuned/{arithmetic.precision} ({arithmetic.kernel})", arithmetic.precision
        self._layers = [Layer(block, own) for block, own in zip(network.blocks, copies, strict=True)]
        self._head = _packed(network.head, kernel)
        self._is_tuned = kernel != PLAIN
        like = matrices[0].weight
        self.gathers = not like.is_cpu  # a CPU gains nothing by it, and a picture's sums are then the same in any batch
        self.token_bytes = 2 * self.depth * like.shape[1] * like.itemsize

    def layer(self, index: int, hidden: Tensor, context: ForwardContext) -> Tensor:
        """The last also applies the head's norm, which needs the class."""
        assert isinstance(context, DecodeContext | PrefillContext)
        layer, vectors = self._layers[index], context.conditions[VECTORS * index : VECTORS * (index + 1)]
        hidden = hidden.unflatten(0, (vectors.shape[1], -1))
        hidden = layer.attention(hidden, vectors, partial(_attend, context, index))
        with FastOperators() if self._is_tuned else nullcontext():
            hidden = layer.feed_forward(hidden, vectors)
        if index == self.depth - 1:
            hidden = modulated(hidden, *context.conditions[-2:])
        return hidden.flatten(0, 1)

    def norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


def _packed(module: nn.Linear, kernel: str) -> Linear:
    return module if kernel == PLAIN else packing.packed_linear(module, kernel)


def _attend(context: ForwardContext, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return context.attend(layer, query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), 1.0)

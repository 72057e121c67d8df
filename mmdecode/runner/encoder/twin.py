"""Putting the cheaper arithmetic and the merging together, for one pass of an encoder."""

from collections.abc import Collection, Sequence

from torch import nn

from mmdecode import compat
from mmdecode.runner.encoder.arithmetic import ARITHMETICS
from mmdecode.runner.encoder.lowering import stand_ins
from mmdecode.runner.encoder.merging import Merger
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.reroute import substitute


def approximate(
    model: nn.Module, blocks: Sequence[nn.Module], kernel: str | None, merger: Merger | None, read: Collection[int]
) -> tuple[nn.Module, FastOperators]:
    """A twin of the model, and the context to run it in.

    `blocks` are the encoder's layers, and `read` those whose outputs are used.
    """
    twins, operators = list(blocks), FastOperators()
    if kernel:
        replacements = stand_ins(blocks, ARITHMETICS[kernel])
        twins, operators = [substitute(block, replacements) for block in blocks], ARITHMETICS[kernel].operators()
    if merger:
        # A hook may expect the full grid, as a layer's input or as its output.
        hooked = [index for index, block in enumerate(blocks) if compat.global_hooks() or compat.user_hooks(block)]
        whole = {*read, len(blocks) - 1, *hooked, *(index - 1 for index in hooked)}
        twins = [merger.layer(twin, index, index in whole) for index, twin in enumerate(twins)]
    return substitute(model, dict(zip(blocks, twins, strict=True))), operators

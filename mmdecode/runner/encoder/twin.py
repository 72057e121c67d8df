"""Putting the cheaper arithmetic and the merging together, for one pass of an encoder."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn

from mmdecode import compat
from mmdecode.runner.encoder.arithmetic import ARITHMETICS
from mmdecode.runner.encoder.lowering import stand_ins
from mmdecode.runner.encoder.merging import Merger
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.reroute import substitute


class Parts(NamedTuple):
    """Of a model, those that turn pixels into the decoder's inputs."""

    blocks: Sequence[nn.Module]  # the encoder's layers
    around: Sequence[nn.Module]  # the whole encoder, and the connector
    read: Collection[int]  # the layers whose outputs are used


def approximate(
    model: nn.Module, parts: Parts, kernel: str | None, merger: Merger | None
) -> tuple[nn.Module, FastOperators]:
    """A twin of the model, and the context to run it in."""
    blocks, arithmetic = parts.blocks, ARITHMETICS[kernel] if kernel else None
    replacements = stand_ins(blocks, parts.around, arithmetic) if arithmetic else {}
    if merger:
        # A hook may expect the full grid, as a layer's input or as its output.
        hooked = [index for index, block in enumerate(blocks) if compat.global_hooks() or compat.user_hooks(block)]
        whole = {*parts.read, len(blocks) - 1, *hooked, *(index - 1 for index in hooked)}
        for index, block in enumerate(blocks):
            replacements[block] = merger.layer(substitute(block, replacements), index, index in whole)
    return substitute(model, replacements), arithmetic.operators() if arithmetic else FastOperators()

"""Putting the cheaper arithmetic and the merging together, for one pass of an encoder."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from torch import nn

from mmdecode import compat
from mmdecode.errors import UnsupportedError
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


@contextmanager
def approximating(model: nn.Module, parts: Parts, kernel: str | None, merger: Merger | None) -> Iterator[nn.Module]:
    """A twin of the model, whose encoder must be run inside this context."""
    blocks, arithmetic = parts.blocks, ARITHMETICS[kernel] if kernel else None
    replacements = stand_ins(blocks, parts.around, arithmetic) if arithmetic else {}
    if merger:
        # A hook may expect the full grid, as a layer's input or as its output.
        hooked = [index for index, block in enumerate(blocks) if compat.global_hooks() or compat.user_hooks(block)]
        whole = {*parts.read, len(blocks) - 1, *hooked, *(index - 1 for index in hooked)}
        for index, block in enumerate(blocks):
            replacements[block] = merger.layer(substitute(block, replacements), index, index in whole)

    first = replacements[blocks[0]] = compat.twin(substitute(blocks[0], replacements))
    calls: list[None] = []
    first.register_forward_pre_hook(lambda *_: calls.append(None))
    with arithmetic.operators() if arithmetic else FastOperators(), merger or nullcontext():
        yield substitute(model, replacements)
    if not calls:
        raise UnsupportedError(
            "The encoder was to run approximately, but the model's own layers ran. An adapter must look its modules "
            "up in `self.model` each time, and a replaced forward must be a method of its module."
        )

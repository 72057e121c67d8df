"""Feeding generated tokens to a model's own forward pass, in as few calls as it is known to take."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import nn

from mmdecode import compat
from mmdecode.core.host import send
from mmdecode.core.model import Output, OwnForward
from mmdecode.core.past import Past
from mmdecode.errors import is_out_of_memory
from mmdecode.runner.agreement import differ, tolerance_for
from mmdecode.runner.kernels.operators import PackedOperators
from mmdecode.runner.readout import Readout
from mmdecode.runner.rows import Row, can_join, gather

logger = logging.getLogger("mmdecode")

_TRIAL_TOKENS = 3

# Per model and kind of call, whether it gave what single rows and single tokens give.
_verdicts: WeakKeyDictionary[nn.Module, dict[Hashable, bool]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Feed:
    """Tokens that continue a row."""

    row: Row
    tokens: tuple[int, ...]
    position: int  # of the first


Fed = tuple[Row, Output]  # the row after a feed, and one line of output per token


class Stepper:
    """One row and one token a call is what stock `generate` does. With `groups`, a call may have several of both.

    Not every model is right when it is given more. So each kind of larger call is tried once against single ones,
    and split into those from then on if it differs.
    """

    def __init__(self, adapter: OwnForward, readout: Readout, groups: bool) -> None:
        self.adapter = adapter
        self.readout = readout
        self.groups = groups
        # A hook may write to a weight, or expect the stock operators.
        parts = [part for part in (adapter.decoder, adapter.head) if part is not None]
        self.operators = PackedOperators(parts if groups else ())
        self._verdicts = _verdicts.setdefault(adapter.model, {})
        self._dtype = adapter.generator.dtype
        self._setting = (self._dtype, compat.attention_implementation(adapter.decoder.config))

    def run(self, feeds: Sequence[Feed], taps: Collection[int], shared: Collection[Past] = ()) -> list[Fed]:
        """`shared` are the batches that must stay as they are. Any other may be used up."""
        groups: defaultdict[Hashable, list[Feed]] = defaultdict(list)
        joinable = {past: self.groups and can_join(past) for past in {feed.row.past for feed in feeds}}
        for feed in feeds:
            past = feed.row.past
            axes = frozenset((name, values.shape[:-2]) for name, values in past.columns.items())
            groups[(len(feed.tokens), axes) if joinable[past] else feed].append(feed)
        uses = [feed.row.past for feed in feeds]
        results: dict[Feed, Fed] = {}
        for group in groups.values():
            batches = [group] if self._is_exact(group, chain=False) else [[feed] for feed in group]
            for batch in batches:
                past = batch[0].row.past
                in_place = past not in shared and uses.count(past) == len(batch) and _is_whole(batch)
                own = past if in_place else gather([feed.row for feed in batch])
                results.update(zip(batch, self._continue(own, batch, taps), strict=True))
        return [results[feed] for feed in feeds]

    def _continue(self, past: Past, feeds: Sequence[Feed], taps: Collection[int]) -> list[Fed]:
        count = len(feeds[0].tokens)
        rows = [Row(past, index) for index in range(len(feeds))]
        moved = [replace(feed, row=row) for feed, row in zip(feeds, rows, strict=True)]
        size = count if count == 1 or (self.groups and self._is_exact(moved, chain=True)) else 1
        return list(zip(rows, self._calls(past, feeds, size, taps), strict=True))

    def _calls(self, past: Past, feeds: Sequence[Feed], size: int, taps: Collection[int] = ()) -> list[Output]:
        """`size` tokens of each feed a call."""
        device = self.adapter.device
        tokens = send([feed.tokens for feed in feeds], device)  # [rows, new]
        positions = [range(feed.position, feed.position + len(feed.tokens)) for feed in feeds]
        parts = []
        for own in zip(tokens.split(size, 1), send(positions, device).split(size, 1), strict=True):
            with compat.own_pass(), self.operators():
                output = self.adapter.extend(*own, past, hidden_states=bool(taps))
            past.lengths = [length + size for length in past.lengths]
            parts.append((output.logits[:, -size:], self.readout.states(output, taps)))
        outputs = [
            [
                Output(logits[row], {layer: own[row, -size:] for layer, own in states.items()})
                for logits, states in parts
            ]
            for row in range(len(feeds))
        ]
        return [own[0] if len(own) == 1 else Output.join(own) for own in outputs]

    def _is_exact(self, feeds: Sequence[Feed], chain: bool) -> bool:
        """Whether these rows may share a call; with `chain`, a call for all their tokens."""
        if len(feeds) == 1 and not chain:
            return True
        by_length = sorted(feeds, key=lambda feed: feed.row.length)
        shortest, longest = by_length[0], by_length[-1]
        private = frozenset(name for feed in feeds for name in feed.row.past.private)
        kind = (chain, len(feeds) > 1, shortest.row.length < longest.row.length, private, *self._setting)
        if kind not in self._verdicts:
            tried = [shortest, longest][: len(feeds)]
            count = _TRIAL_TOKENS if chain else 1
            self._verdicts[kind] = self._try([replace(feed, tokens=feed.tokens[:count]) for feed in tried])
            if not self._verdicts[kind]:
                logger.warning(
                    "%s gives other logits when one call of its forward pass has several %s, so mmdecode makes a call "
                    "for each. The results are right, but slower.",
                    type(self.adapter.model).__name__,
                    "new tokens" if chain else "requests",
                )
        return self._verdicts[kind]

    def _try(self, feeds: Sequence[Feed]) -> bool:
        single = torch.cat([self._calls(gather([feed.row]), [feed], 1)[0].logits for feed in feeds])
        try:
            outputs = self._calls(gather([feed.row for feed in feeds]), feeds, len(feeds[0].tokens))
            together = torch.cat([output.logits for output in outputs])
        except Exception as error:  # single calls work, so it is this kind of call that the model does not take
            if is_out_of_memory(error):
                raise
            return False
        return together.shape == single.shape and not differ(together, single, tolerance_for(self._dtype))


def _is_whole(feeds: Sequence[Feed]) -> bool:
    """Whether they use up one batch, with all its rows in their order."""
    past = feeds[0].row.past
    in_order = [feed.row.index for feed in feeds] == list(range(len(past.lengths)))
    return in_order and all(feed.row.past is past and not feed.row.cut for feed in feeds)

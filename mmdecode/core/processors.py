"""transformers' logits processors and stopping criteria, called exactly as its own loop would call them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from mmdecode.core.host import send

# These read neither the history nor the row, so any tree node can be scored at any time.
_PURE = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
)

Entry = tuple[int, Sequence[int]]  # a row of the caller's batch, and the tokens generated on it


class HFProcessors:
    """The processors and criteria of one batch of prompts.

    Unless they are `pure` they may keep state or depend on the row. They are then called once per output
    position, in order, on the whole batch, so the rows that share them advance in lockstep.
    """

    def __init__(
        self,
        prompts: Tensor | None = None,  # [batch, T], padded as the caller gave them
        processors: Sequence[Callable[..., Any]] = (),
        criteria: Sequence[Callable[..., Any]] = (),
        pad: int = 0,
        record: bool = False,
    ) -> None:
        self.prompts = torch.zeros(1, 0, dtype=torch.long) if prompts is None else prompts
        self.processors = generation.LogitsProcessorList(processors)
        self.criteria = generation.StoppingCriteriaList(criteria)
        self.pad = pad
        self.record = record
        self.scores: list[Tensor] = []  # per position, if recording
        self.logits: list[Tensor] = []
        self._known: dict[int, Sequence[int]] = {}  # what each row last held
        self.pure = not criteria and not record and all(type(item) in _PURE for item in processors)

    def awaits(self, place: int) -> bool:
        """Whether a later row of the batch must advance together with this one."""
        return not self.pure and place + 1 < len(self.prompts)

    def warp(self, scores: Tensor) -> Tensor:
        """Only the pure processors: exact for pure rules, and a fair guess otherwise."""
        for processor in self.processors:
            if type(processor) in _PURE:
                scores = processor(self.prompts, scores)
        return scores

    def process(self, entries: Sequence[Entry], scores: Tensor, logits: Tensor, width: int = 1) -> Tensor:
        """Processed `scores` [entries, vocabulary]. The batch has `width` rows per prompt."""
        results = []
        for part, places, ids in self._batches(entries, width):
            processed = self.processors(ids, _spread(scores[part], places, len(ids)))
            if self.record:
                position = ids.shape[1] - self.prompts.shape[1]
                _record(self.scores, position, processed, places)
                _record(self.logits, position, _spread(logits[part], places, len(ids)), places)
            results.append(processed if places is None else processed[places])
        return torch.cat(results)

    def stops(self, entries: Sequence[Entry], width: int = 1) -> list[bool]:
        if not self.criteria:
            return [False] * len(entries)
        stopped: list[bool] = []
        for _, places, ids in self._batches(entries, width):
            done = self.criteria(ids, tuple(self.scores) if self.record else None)
            stopped += (done if places is None else done[places]).tolist()
        return stopped

    def _batches(self, entries: Sequence[Entry], width: int) -> Iterator[tuple[slice, list[int] | None, Tensor]]:
        """Runs of equal length as whole batches, in which finished rows go on with padding."""
        prompts = self.prompts.repeat_interleave(width, 0)
        start = 0
        for length, run in groupby(entries, key=lambda entry: len(entry[1])):
            given = dict(run)
            self._known.update(given)
            tokens = [[*self._known.get(place, ()), *[self.pad] * length][:length] for place in range(len(prompts))]
            ids = torch.cat([prompts, send(tokens, prompts.device).long()], 1)
            whole = list(given) == list(range(len(prompts)))
            yield slice(start, start + len(given)), None if whole else list(given), ids
            start += len(given)


def _spread(values: Tensor, places: list[int] | None, rows: int) -> Tensor:
    """A fresh whole batch, since processors may write in place."""
    if places is None:
        return values.clone()
    whole = values.new_zeros(rows, values.shape[1])
    whole[places] = values
    return whole


def _record(log: list[Tensor], position: int, whole: Tensor, places: list[int] | None) -> None:
    """A search that goes back, or whose rows fall out of step, comes to a position more than once."""
    if position >= len(log):
        log.append(whole)
    elif places is None:
        log[position] = whole
    else:
        log[position][places] = whole[places]

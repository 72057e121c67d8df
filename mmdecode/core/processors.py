"""transformers' logits processors and stopping criteria, called exactly as its own loop would call them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from mmdecode.core.cutoffs import TopK, TopP
from mmdecode.core.host import is_surely_empty, send
from mmdecode.core.penalties import CountPenalties, LogitBias, StopAtLoop, StopText

# These shape the distribution that is sampled, and come after all that bans or penalises a token.
_WARPERS = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.LogitNormalization,
)
# These read neither the history nor the row, so any tree node can be scored at any time.
_PURE = (*_WARPERS, generation.InfNanRemoveLogitsProcessor)
# These keep nothing from one call to the next, so rows need not advance together, and may go back.
_STATELESS = (
    *_PURE,
    generation.TopHLogitsWarper,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.EncoderRepetitionPenaltyLogitsProcessor,
    generation.NoRepeatNGramLogitsProcessor,
    generation.EncoderNoRepeatNGramLogitsProcessor,
    generation.NoBadWordsLogitsProcessor,
    generation.SequenceBiasLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.ForcedBOSTokenLogitsProcessor,
    generation.ForcedEOSTokenLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.SuppressTokensAtBeginLogitsProcessor,
    generation.StopStringCriteria,
    CountPenalties,
    LogitBias,
    StopAtLoop,
    StopText,
)

# While bans are applied, a token outside a guide's cut-off has this score: below any real one, but above a ban.
_LAST_RESORT = -1e30
_BELOW_REAL = -1e24
_BANNED = -1e36

Entry = tuple[int, Sequence[int]]  # a row of the caller's batch, and the tokens generated on it


def is_pure(processor: object) -> bool:
    return type(processor) in _PURE


def is_stateless(rule: object) -> bool:
    return type(rule) in _STATELESS


class _MinimumLength:
    """transformers' two processors of this kind search the whole vocabulary for the end tokens, at every step."""

    def __init__(self, length: int, end_tokens: Tensor) -> None:
        self.length = length  # with the prompt
        self.end_tokens = end_tokens.flatten().tolist()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] >= self.length:
            return scores
        return _without(scores, [token for token in self.end_tokens if 0 <= token < scores.shape[1]])


def _without(scores: Tensor, tokens: Collection[int]) -> Tensor:
    return scores.index_fill(1, send(sorted(tokens), scores.device), -torch.inf) if tokens else scores


def _quickest_form(processor: Any) -> Callable[[Tensor, Tensor], Tensor]:
    if type(processor) is generation.TopKLogitsWarper:
        return TopK(processor)
    if type(processor) is generation.TopPLogitsWarper:
        return TopP(processor)
    if type(processor) is generation.MinLengthLogitsProcessor:
        return _MinimumLength(processor.min_length, processor.eos_token_id)
    if type(processor) is generation.MinNewTokensLengthLogitsProcessor:
        return _MinimumLength(processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id)
    return processor


def _in_turn(processors: Sequence[Callable[..., Any]], ids: Tensor, scores: Tensor) -> Tensor:
    """As `LogitsProcessorList`, which also inspects each one's signature at every step."""
    for processor in processors:
        scores = processor(ids, scores)
    return scores


class HFProcessors:
    """The processors and criteria of one batch of prompts.

    A foreign one may keep state. It is called once per output position, in order, on the whole batch, so the rows
    that share it advance in `lockstep`.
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
        self.lockstep = record or not all(map(is_stateless, [*processors, *criteria]))
        self.pure = not self.lockstep and all(map(is_pure, processors))  # `warp` does it all

        first_warper = next((at for at, item in enumerate(processors) if type(item) in _WARPERS), len(processors))
        self._constraints = [_quickest_form(item) for item in processors[:first_warper]]
        self._warpers = [_quickest_form(item) for item in processors[first_warper:]]
        self._pure = [_quickest_form(item) for item in processors if is_pure(item)]
        self._known: dict[int, Sequence[int]] = {}  # what each row last held

    @property
    def shareable(self) -> bool:
        """Whether they read no prompt, so that one object can serve any number of requests."""
        return self.pure and not self.criteria

    @property
    def reads_limit(self) -> bool:
        """Whether one was told the answer's greatest length."""
        return any(type(item) is generation.ForcedEOSTokenLogitsProcessor for item in self.processors)

    @property
    def binds_rows(self) -> bool:
        """Whether several requests share every pass. A processor takes the whole batch once per distinct length."""
        return not self.pure and len(self.prompts) > 1

    def extended(
        self, processors: Sequence[Callable[..., Any]], criteria: Sequence[Callable[..., Any]]
    ) -> HFProcessors:
        """With more of each. The processors come just before the temperature and the cut-offs."""
        if not processors and not criteria:
            return self
        first_warper = len(self._constraints)
        ordered = [*self.processors[:first_warper], *processors, *self.processors[first_warper:]]
        return HFProcessors(self.prompts, ordered, [*self.criteria, *criteria], self.pad, self.record)

    def warp(self, scores: Tensor) -> Tensor:
        """Only the pure processors: exact if there are no others, and a fair guess otherwise."""
        return _in_turn(self._pure, self.prompts, scores)

    def process(
        self,
        entries: Sequence[Entry],
        scores: Tensor,
        logits: Tensor,
        width: int = 1,
        banned: Collection[int] = (),
        warp: bool = True,
    ) -> Tensor:
        """Processed `scores` [entries, vocabulary]. The batch has `width` rows per prompt."""
        results = []
        for part, places, ids in self._batches(self.prompts, entries, width):
            whole_logits, whole_scores = (_spread(own[part], places, len(ids)) for own in (logits, scores))
            constrained = self._constrain(ids, whole_scores, whole_logits, width, banned)
            processed = _in_turn(self._warpers, ids, constrained) if warp else constrained
            if self.record:
                position = ids.shape[1] - self.prompts.shape[1]
                _record(self.scores, position, processed, places)
                _record(self.logits, position, whole_logits, places)
            results.append(processed if places is None else processed[places])
        return results[0] if len(results) == 1 else torch.cat(results)

    def stops(self, entries: Sequence[Entry], width: int = 1) -> list[bool]:
        if not self.criteria:
            return [False] * len(entries)
        # Stop strings are matched on the host, which spares a device a read per token.
        prompts = self._host_prompts if all(map(is_stateless, self.criteria)) else self.prompts
        stopped: list[bool] = []
        for _, places, ids in self._batches(prompts, entries, width):
            done = self.criteria(ids, tuple(self.scores) if self.record else None)
            stopped += (done if places is None else done[places]).tolist()
        return stopped

    @cached_property
    def _host_prompts(self) -> Tensor:
        return self.prompts.cpu()

    def _constrain(self, ids: Tensor, scores: Tensor, logits: Tensor, width: int, banned: Collection[int]) -> Tensor:
        """Apply the bans and penalties. If no token is left inside a guide's cut-off, allow the best one outside.

        A processor may keep state, so one call must tell both what it bans inside the cut-off and outside.
        """
        cut_off = scores.isneginf()
        if is_surely_empty(cut_off):
            return _without(_in_turn(self._constraints, ids, scores), banned)
        marked = _without(_in_turn(self._constraints, ids, scores.masked_fill_(cut_off, _LAST_RESORT)), banned)
        cut_off &= marked < _BELOW_REAL
        scores = marked.masked_fill(cut_off, -torch.inf)

        # A beam search goes on with its other beams for as long as one of them has a token.
        starved = (scores.amax(-1) < _BELOW_REAL).view(-1, width).all(1)
        if is_surely_empty(starved):
            return scores
        starved = starved[:, None].expand(-1, width).reshape(-1, 1)
        in_reserve = cut_off & (marked > _BANNED)
        best, token = logits.log_softmax(-1).masked_fill_(~in_reserve, -torch.inf).max(-1, keepdim=True)
        return scores.scatter_(1, token, torch.where(starved, best.to(scores), scores.gather(1, token)))

    def _batches(
        self, prompts: Tensor, entries: Sequence[Entry], width: int
    ) -> Iterator[tuple[slice, list[int] | None, Tensor]]:
        """Runs of equal length as whole batches, in which finished rows go on with padding."""
        prompts = prompts.repeat_interleave(width, 0)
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

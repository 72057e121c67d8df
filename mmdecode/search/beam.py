"""Beam search, with transformers' scoring and stopping rules.

A request's beams are leaves of one tree in one lane: they share the prompt and their common past, and
changing places copies nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.host import read_with_indices, send
from mmdecode.core.masking import within_constraints
from mmdecode.core.method import Search
from mmdecode.core.params import BeamSettings
from mmdecode.core.results import DEAD, Beam, Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState, by_rules, catching
from mmdecode.search.validity import no_token

_PRUNE_EVERY = 16  # tokens


@dataclass(frozen=True)
class Beams:
    """A request's whole search state. It is immutable, so a search can go back to an earlier one."""

    running: tuple[Beam, ...]  # always `width` slots, best first
    finished: tuple[Beam, ...] = ()


def _log_softmax(scores: Tensor) -> Tensor:
    """A beam for which a guide allows nothing has no continuation, which is not the fault that NaN reports."""
    return scores.log_softmax(-1).masked_fill_(scores == -torch.inf, -torch.inf)


class BeamSearch(Search):
    def __init__(self, settings: BeamSettings) -> None:
        self.settings = settings
        self.width = settings.width

    def beams(self, row: RequestState) -> Beams:
        return row.own("beams", lambda: Beams((Beam(), *[Beam(score=DEAD)] * (self.width - 1))))

    def go_to(self, row: RequestState, beams: Beams) -> None:
        row.state["beams"] = beams

    def propose(self, rows: Sequence[RequestState]) -> None:
        for row in rows:
            self.hang(row)

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        logits, guided = scores.guided([Pick(row, beam.node) for row in rows for beam in self.beams(row).running])
        self.extend(rows, logits, guided)
        for row in rows:
            if not row.finished and len(self.beams(row).running[0].tokens) % _PRUNE_EVERY == 0:
                self.prune(row)

    def place(self, row: RequestState, nodes: Sequence[int]) -> None:
        """Point the running beams at `nodes`."""
        state = self.beams(row)
        running = tuple(replace(beam, node=node) for beam, node in zip(state.running, nodes, strict=True))
        self.go_to(row, replace(state, running=running))

    def hang(self, row: RequestState) -> None:
        """Put each running beam's last token on the tree."""
        self.place(row, [row.tree.add(beam.node, beam.tokens[-1]) for beam in self.beams(row).running])

    def prune(self, row: RequestState) -> None:
        """Drop the nodes that no running beam descends from."""
        nodes = [beam.node for beam in self.beams(row).running]
        numbers = row.keep(row.tree.lineage(nodes))
        self.place(row, [numbers[node] for node in nodes])

    def extend(self, rows: Sequence[RequestState], logits: Tensor, guided: Tensor) -> None:
        """One beam update from the raw and the final logits [rows * width, vocabulary] of the running beams."""
        processed = self._process(rows, logits, _log_softmax(guided))
        so_far = [beam.score for row in rows for beam in self.beams(row).running]
        totals = processed + send(so_far, processed.device)[:, None]

        # Enough candidates that `width` survive even if every beam's best continuations are end tokens.
        count = max(2, 1 + max(len(row.request.end_tokens) for row in rows)) * self.width
        candidates = {}
        for number, (row, best) in enumerate(zip(rows, self._best(rows, totals, count), strict=True)):
            own = slice(number * self.width, (number + 1) * self.width)
            if any(math.isnan(score) for score, _ in best):
                row.fail(no_token(nan=True))
            candidates[row] = [self._continue(row, *pair, logits[own], guided[own], processed[own]) for pair in best]
        for row, ranked in self._with_endings(candidates, count).items():
            if row.error is None:
                self.update(row, ranked)

    def _process(self, rows: Sequence[RequestState], logits: Tensor, log_probs: Tensor) -> Tensor:
        slots = [(row, slot, beam) for row in rows for slot, beam in enumerate(self.beams(row).running)]
        parts = []
        for rules, run in by_rules([row for row, _, _ in slots]):
            parts.append(log_probs[run])
            with catching([row for row, _, _ in slots[run]]):
                entries = [(row.request.place * self.width + slot, beam.tokens) for row, slot, beam in slots[run]]
                if rules.pure:
                    parts[-1] = rules.warp(log_probs[run])
                else:
                    texts = [tokens for _, tokens in entries]
                    reserve = within_constraints(logits[run], [row for row, _, _ in slots[run]], texts)
                    parts[-1] = rules.process(entries, log_probs[run], reserve, self.width)
        return torch.cat(parts)

    def _continue(
        self, row: RequestState, score: float, index: int, logits: Tensor, guided: Tensor, processed: Tensor
    ) -> Beam:
        """The beam that `index` into a row's [width, vocabulary] scores stands for."""
        slot, token = divmod(index, logits.shape[1])
        parent = self.beams(row).running[slot]
        notes = parent.notes
        if row.takes_notes:
            notes = (*notes, row.note(Choice(len(parent.tokens), token, logits[slot], guided[slot], processed[slot])))
        return Beam((*parent.tokens, token), score, parent.node, (*parent.origins, slot), notes)

    def _with_endings(self, candidates: dict[RequestState, list[Beam]], count: int) -> dict[RequestState, list[Beam]]:
        listed = [(row, rank, beam) for row, beams in candidates.items() for rank, beam in enumerate(beams)]
        ended: dict[RequestState, list[Beam]] = {row: [] for row in candidates}
        for rules, run in by_rules([row for row, _, _ in listed]):
            with catching([row for row, _, _ in listed[run]]):
                entries = [(row.request.place * count + rank, beam.tokens) for row, rank, beam in listed[run]]
                for (row, _, beam), stopped in zip(listed[run], rules.stops(entries, count), strict=True):
                    ended[row].append(replace(beam, ending=row.ending(beam.tokens[-1], len(beam.tokens), stopped)))
        return ended

    def _best(self, rows: Sequence[RequestState], totals: Tensor, count: int) -> list[list[tuple[float, int]]]:
        """Per row, the (score, index) of its candidates, best first. Sampling draws them without replacement."""
        totals = totals.reshape(len(rows), -1)
        keys = totals.clone()
        for number, row in enumerate(rows):
            if row.request.sample:
                key = noise.derive(row.request.seed, len(self.beams(row).running[0].tokens))
                keys[number] += noise.gumbel([key], totals.shape[1], totals.device)[0]
        indices = keys.topk(min(count, totals.shape[1])).indices
        pairs = zip(*read_with_indices(totals.gather(1, indices), indices), strict=True)
        return [sorted(zip(scores, places, strict=True), key=lambda pair: -pair[0]) for scores, places in pairs]

    def update(self, row: RequestState, ranked: Sequence[Beam]) -> None:
        """Sort a row's best continuations into running and finished beams, and see whether it is done."""
        ranked = [beam for beam in ranked if beam.alive]
        ended = [
            replace(beam, score=self._per_token(beam.score, len(beam.tokens)))
            for beam in ranked[: self.width]
            if beam.ending
        ]
        finished = sorted([*self.beams(row).finished, *ended], key=lambda beam: -beam.score)[: self.width]
        running = [beam for beam in ranked if not beam.ending][: self.width]
        if running and not self._is_hopeless(row, running[0], finished):
            running += [replace(running[0], score=DEAD)] * (self.width - len(running))
            self.go_to(row, Beams(tuple(running), tuple(finished)))
        elif finished:
            row.beams = finished
            row.tokens = list(finished[0].tokens)
            row.notes = list(finished[0].notes)
            row.stats.finish_reason = finished[0].ending
        else:
            row.fail(no_token(nan=False))

    def _per_token(self, score: float, length: int) -> float:
        return score / length**self.settings.length_penalty

    def _is_hopeless(self, row: RequestState, best: Beam, finished: Sequence[Beam]) -> bool:
        """Whether no running beam is expected to displace a finished one."""
        if len(finished) < self.width:
            return False
        if self.settings.early_stopping is True:
            return True
        hopeful = self.settings.early_stopping == "never" and self.settings.length_penalty > 0
        length = row.request.max_new_tokens if hopeful else len(best.tokens)
        return self._per_token(best.score, length) <= finished[-1].score

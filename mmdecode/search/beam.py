"""Beam search, with transformers' scoring and stopping rules.

A request's beams are leaves of one tree in one lane: they share the prompt and their common past, and
changing places copies nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.host import send
from mmdecode.core.method import Search
from mmdecode.core.request import Choice, RequestState
from mmdecode.core.scores import Pick, Scores, by_rules
from mmdecode.core.tree import TRUNK

_DEAD = -1e9  # the score of a slot that holds no beam
_PRUNE_EVERY = 16  # tokens


@dataclass(frozen=True)
class BeamSettings:
    width: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False


@dataclass(frozen=True)
class Beam:
    tokens: tuple[int, ...] = ()
    score: float = 0.0  # summed while running, and divided by the length penalty once finished
    node: int = TRUNK  # holds its last token; until that is hung on the tree, the one before
    origins: tuple[int, ...] = ()  # the slot that each token was appended to
    notes: tuple[Any, ...] = ()
    ending: str = ""

    @property
    def alive(self) -> bool:
        return self.score > _DEAD / 2


@dataclass(frozen=True)
class Beams:
    """A request's whole search state. It is immutable, so a search can go back to an earlier one."""

    running: tuple[Beam, ...]  # always `width` slots, best first
    finished: tuple[Beam, ...] = ()


class BeamSearch(Search):
    def __init__(self, settings: BeamSettings) -> None:
        self.settings = settings
        self.width = settings.width

    def beams(self, row: RequestState) -> Beams:
        if "beams" not in row.state:
            row.state["beams"] = Beams((Beam(), *[Beam(score=_DEAD)] * (self.width - 1)))
        state: Beams = row.state["beams"]
        return state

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
        row.state["beams"] = replace(state, running=running)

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
        slots = [(row, slot, beam) for row in rows for slot, beam in enumerate(self.beams(row).running)]
        log_probs, parts = guided.log_softmax(-1), []
        for rules, run in by_rules([row for row, _, _ in slots]):
            if rules.pure:
                parts.append(rules.warp(log_probs[run]))
            else:
                entries = [(row.request.place * self.width + slot, beam.tokens) for row, slot, beam in slots[run]]
                parts.append(rules.process(entries, log_probs[run], logits[run], self.width))
        processed = torch.cat(parts)
        totals = processed + send([beam.score for _, _, beam in slots], processed.device)[:, None]

        # Enough candidates that `width` survive even if every beam's best continuations are end tokens.
        count = max(2, 1 + max(len(row.request.end_tokens) for row in rows)) * self.width
        candidates: list[tuple[RequestState, int, Beam]] = []
        for number, (row, best) in enumerate(zip(rows, self._best(rows, totals, count), strict=True)):
            for rank, (score, index) in enumerate(best):
                slot, token = divmod(index, totals.shape[1])
                parent, at = self.beams(row).running[slot], number * self.width + slot
                notes = parent.notes
                if row.request.annotate:
                    choice = Choice(len(parent.tokens), token, logits[at], guided[at], processed[at])
                    notes = (*notes, row.request.annotate(choice))
                beam = Beam((*parent.tokens, token), score, parent.node, (*parent.origins, slot), notes)
                candidates.append((row, rank, beam))

        ranked: dict[RequestState, list[Beam]] = {row: [] for row in rows}
        for rules, run in by_rules([row for row, _, _ in candidates]):
            entries = [(row.request.place * count + rank, beam.tokens) for row, rank, beam in candidates[run]]
            for (row, _, beam), stopped in zip(candidates[run], rules.stops(entries, count), strict=True):
                ranked[row].append(replace(beam, ending=row.ending(beam.tokens[-1], len(beam.tokens), stopped)))
        for row in rows:
            self.update(row, ranked[row])

    def _best(self, rows: Sequence[RequestState], totals: Tensor, count: int) -> list[list[tuple[float, int]]]:
        """Per row, the (score, index) of its candidates, best first. Sampling draws them without replacement."""
        totals = totals.reshape(len(rows), -1)
        keys = totals.clone()
        for number, row in enumerate(rows):
            if row.request.sample:
                key = noise.derive(row.request.seed, len(self.beams(row).running[0].tokens))
                keys[number] += noise.gumbel([key], totals.shape[1], totals.device)[0]
        indices = keys.topk(min(count, totals.shape[1])).indices
        # Scores and indices cross to the host together, as the scores' bits.
        packed = torch.stack([totals.gather(1, indices).view(torch.int32), indices.int()]).cpu()
        pairs = zip(packed[0].view(torch.float32).tolist(), packed[1].tolist(), strict=True)
        return [sorted(zip(scores, places, strict=True), key=lambda pair: -pair[0]) for scores, places in pairs]

    def update(self, row: RequestState, ranked: Sequence[Beam]) -> None:
        """Sort a row's best continuations into running and finished beams, and see whether it is done."""
        settings, length = self.settings, len(ranked[0].tokens)
        ranked = [beam for beam in ranked if beam.alive] or [replace(ranked[0], score=0.0, ending="stop")]
        ended = [beam for beam in ranked[: self.width] if beam.ending]
        ended = [replace(beam, score=beam.score / length**settings.length_penalty) for beam in ended]
        finished = sorted([*self.beams(row).finished, *ended], key=lambda beam: -beam.score)[: self.width]
        running = [beam for beam in ranked if not beam.ending][: self.width]

        done = not running
        if running and len(finished) == self.width:
            hopeful = settings.early_stopping == "never" and settings.length_penalty > 0
            best = running[0].score / (row.request.max_new_tokens if hopeful else length) ** settings.length_penalty
            done = settings.early_stopping is True or best <= finished[-1].score
        if done:
            row.beams, row.tokens, row.notes = finished, list(finished[0].tokens), list(finished[0].notes)
            row.stats.finish_reason = finished[0].ending
        else:
            running += [replace(running[0], score=_DEAD)] * (self.width - len(running))
            row.state["beams"] = Beams(tuple(running), tuple(finished))

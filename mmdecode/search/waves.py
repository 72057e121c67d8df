"""Greedy decoding and sampling of many cells a pass. A cell's noise is the one that it has in ordinary decoding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.host import argmax, send
from mmdecode.core.method import Search
from mmdecode.core.results import Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState, by_rules
from mmdecode.core.waves import UNKNOWN, Numbers, Waves
from mmdecode.errors import require
from mmdecode.search.validity import NAN, no_token, read_tokens

_MOST_LOGITS = 2**25  # of one branch, in a pass that several waves share


def _waves(row: RequestState) -> Waves:
    if not isinstance(row.tree, Waves):
        require(
            row.request.rules.shareable and row.request.params.constraint is None,
            "Tokens that are drawn together take a temperature and cut-offs, but no penalty, stop or constraint.",
        )
        row.tree = row.engine.adapter.waves(row.prompt)
    return row.tree


def _wanted(row: RequestState) -> Numbers:
    """The cells of the request, in the order of drawing."""
    return _waves(row).order.sequence[: row.request.max_new_tokens]


def _wave_count(row: RequestState) -> int:
    return int(_waves(row).order.drawn_in[_wanted(row)[-1]]) + 1


class WaveSampler(Search):
    """A request's tokens come in the order of drawing. Given cells are scored only if it takes notes."""

    takes_back = False

    def cache_room(self, row: RequestState) -> int:
        order = _waves(row).order
        return len(order.nodes(range(_wave_count(row) - (not order.stores_last))))

    def propose(self, rows: Sequence[RequestState]) -> None:
        for row in rows:
            _waves(row).feed(_wave_count(row), _MOST_LOGITS // row.engine.adapter.vocabulary)

    def perturbed(self, picks: Sequence[Pick], scores: Tensor) -> Tensor:
        """Fully processed scores [picks, vocabulary] with their noise, so that the greatest is a sample."""
        keys = [noise.derive(row.request.seed, row.position(node)) for row, node in picks]
        gumbel = noise.gumbel(keys, scores.shape[1], scores.device)
        return gumbel.add_(scores)

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        picks = [Pick(row, cell - 1) for row in rows for cell in self._due(row)]
        if picks:
            self._draw(picks, scores.by_cell())
        for row in rows:
            self._hand_over(row)

    def _due(self, row: RequestState) -> list[int]:
        waves = _waves(row)
        cells = waves.order.cells(waves.current)[: row.request.max_new_tokens - len(row.tokens)]
        due: list[int] = (cells if row.takes_notes else cells[waves.canvas[cells] == UNKNOWN]).tolist()
        return due

    def _draw(self, picks: Sequence[Pick], scored: Scores) -> None:
        logits, guided = scored.guided(picks)
        parts = [rules.warp(guided[run]) for rules, run in by_rules([row for row, _ in picks])]
        scores = parts[0] if len(parts) == 1 else torch.cat(parts)
        tokens = read_tokens(self._choose(picks, scores), scores)
        for index, ((row, node), token) in enumerate(zip(picks, tokens, strict=True)):
            if token < 0:
                row.fail(no_token(nan=token == NAN))
                continue
            canvas, cell = _waves(row).canvas, row.position(node)
            if canvas[cell] == UNKNOWN:
                canvas[cell] = token
            if row.takes_notes:
                row.notes.append(row.note(Choice(cell, int(canvas[cell]), logits[index], guided[index], scores[index])))

    def _choose(self, picks: Sequence[Pick], scores: Tensor) -> Tensor:
        samples = [row.request.sample for row, _ in picks]
        if all(samples):
            scores = self.perturbed(picks, scores)
        elif any(samples):
            scores = torch.where(send(samples, scores.device)[:, None], self.perturbed(picks, scores), scores)
        return argmax(scores)

    def _hand_over(self, row: RequestState) -> None:
        if row.error is not None:
            return
        waves = _waves(row)
        rest = waves.canvas[_wanted(row)[len(row.tokens) :]]
        if row.takes_notes or np.any(rest == UNKNOWN):  # or else no further pass has anything to draw
            rest = rest[: len(waves.order.cells(waves.current))]
        row.tokens += rest.tolist()
        if len(row.tokens) == len(_wanted(row)):
            row.stats.finish_reason = "length"

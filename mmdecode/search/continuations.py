"""Several continuations of one answer, sampled side by side in its tree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmdecode.core import noise
from mmdecode.core.masking import within_constraints
from mmdecode.core.results import Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.search.validity import require_valid


@dataclass(eq=False)
class Continuation:
    node: int  # whose scores give its next token
    tokens: list[int]  # the whole answer
    labels: tuple[int | str, ...] = ()  # of its noise; with none, it draws what plain sampling would
    log_probabilities: list[float] = field(default_factory=list)  # of the tokens that it drew
    notes: list[Any] = field(default_factory=list)  # on those
    ending: str = ""  # why the answer is over, if it is

    def hang(self, row: RequestState) -> None:
        """Have the next pass score its last token."""
        self.node = row.tree.add(self.node, self.tokens[-1])


class Vectors(NamedTuple):
    """Each [continuations, vocabulary]."""

    logits: Tensor
    guided: Tensor
    final: Tensor  # after the logits processors too


def next_scores(row: RequestState, scores: Scores, paths: Sequence[Continuation]) -> Vectors:
    logits, guided = scores.guided([Pick(row, path.node) for path in paths])
    return Vectors(logits, guided, processed(row, [path.tokens for path in paths], logits, guided))


def processed(
    row: RequestState, texts: Sequence[Sequence[int]], logits: Tensor, guided: Tensor, warp: bool = True
) -> Tensor:
    """`guided` [texts, vocabulary] after the request's logits processors, which see each text as its history.

    Without `warp`, the temperature and the cut-offs are left out.
    """
    rules, place = row.request.rules, row.request.place
    if rules.pure:
        return rules.warp(guided) if warp else guided
    reserves = within_constraints(logits, [row] * len(texts), texts)
    parts = zip(texts, guided.split(1), reserves.split(1), strict=True)
    return torch.cat([rules.process([(place, text)], own, reserve, warp=warp) for text, own, reserve in parts])


def draw(row: RequestState, paths: Sequence[Continuation], vectors: Vectors) -> None:
    """Add a token to each continuation."""
    request, final = row.request, vectors.final
    noised = final
    if request.sample:
        keys = [noise.derive(request.seed, len(path.tokens), *path.labels) for path in paths]
        noised = final + noise.gumbel(keys, final.shape[1], final.device)
    tokens = require_valid(noised.argmax(-1), final)
    gains = final.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    ids, log_probabilities = torch.stack([tokens, gains]).tolist()  # float32 is exact up to 16 million
    for at, (path, token) in enumerate(zip(paths, map(int, ids), strict=True)):
        if row.takes_notes:
            path.notes.append(row.note(Choice(len(path.tokens), token, *(own[at] for own in vectors))))
        path.tokens = [*path.tokens, token]
        path.log_probabilities.append(log_probabilities[at])
        path.ending = row.ending(token, len(path.tokens), *request.rules.stops([(request.place, path.tokens)]))

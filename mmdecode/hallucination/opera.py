from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.host import send
from mmdecode.core.method import Method, Search
from mmdecode.core.results import Beam
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.search.beam import Beams, BeamSearch
from mmdecode.search.script import Script

_OPENING = 10  # tokens that get a bonus for looking at the image instead of a penalty, and are never taken back
_MOST_PENALTY = 65504.0  # the largest float16, in which the authors hold it
_LAST_RESORT = 1e6  # how far below the candidates all other tokens are put


@dataclass(frozen=True)
class OPERA(Method):
    """Beam search that penalises over-trust in one earlier token, and rolls back when it persists.

    Huang et al., CVPR 2024, arXiv 2311.17911. It follows the authors' code where that differs from the paper: there
    is no local window, and the first ten tokens get a bonus for attending to the image. Unlike that code it allows
    one beam, works in float32 logarithms, ranks finished beams as transformers does today, and leaves a slot empty
    where there are too few candidates to fill it.
    """

    beams: int = 5
    candidates: int = 5
    scale: float = 50.0
    alpha: float = 1.0
    threshold: int = 15

    def __post_init__(self) -> None:
        checks.count(self, "beams", high=64)
        checks.count(self, "candidates", high=64)
        checks.number(self, "scale")
        checks.number(self, "alpha")
        checks.number(self, "threshold", low=2, whole=True)

    @property
    def beam_width(self) -> int:
        return self.beams

    def search(self, engine: MethodContext) -> Search:
        return _Search(self, engine)


def grow_columns(columns: Tensor, attention: Tensor, scale: float) -> Tensor:
    """The logarithms [..., n] of the scaled column products, from those [..., n - 1] before a new row [..., n]."""
    return F.pad(columns, (0, 1)) + (scale * attention).log()


def over_trust(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The largest column score, and the position that has it."""
    largest, location = columns.max(-1)
    return (largest + math.log(1e-7)).exp().clamp(max=_MOST_PENALTY), location


def _ban(logits: Tensor, guided: Tensor, pairs: Iterable[tuple[int, int]]) -> Tensor:
    """Give each (slot, token) its row's lowest score. That stays finite, since a guide may allow no other token."""
    slots, tokens = send(sorted(pairs), guided.device).unbind(1)
    lowest = logits.minimum(guided.where(guided.isfinite(), logits)).amin(-1)
    return guided.index_put((slots, tokens), lowest[slots])


def _mode(values: Iterable[int]) -> int:
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))


class _Step(NamedTuple):
    """A step whose candidates' locations are still on the device."""

    beams: Beams
    columns: Tensor
    nodes: list[list[int]]  # per beam and candidate
    locations: Tensor  # [beams, candidates]

    def tally(self, locations: list[list[int]]) -> tuple[Beams, Tensor, list[int]]:
        """The arguments of `_Retrospection.review`, once the locations have been read."""
        # A beam with fewer candidates repeats its first, which must vote once.
        votes = [dict(zip(*pair, strict=True)).values() for pair in zip(self.nodes, locations, strict=True)]
        return self.beams, self.columns, [*map(_mode, votes)]


class _Retrospection:
    """What a request remembers in order to go back."""

    def __init__(self, method: OPERA) -> None:
        self.method = method
        self.past: list[tuple[Beams, Tensor]] = []  # the beams and their columns before each position was chosen
        self.locations: list[list[int]] = []  # per position and slot; they do not follow a beam that changes slots
        self.visits: Counter[int] = Counter()
        self.bans: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)  # per position, (slot, token)

    def may_go_back(self) -> bool:
        """Whether the next step could make `review` go back, whatever its locations."""
        histories = list(zip(*self.locations, strict=True))
        threshold = self.method.threshold
        frequent = [at for at, count in Counter(histories[0]).items() if count >= threshold] if histories else []
        return any(at >= _OPENING and all(own.count(at) >= threshold for own in histories) for at in frequent)

    def review(self, beams: Beams, columns: Tensor, locations: list[int]) -> int | None:
        """Record a step. If the search must go back, forget what follows and return the position to choose again."""
        self.past.append((beams, columns))
        self.locations.append(locations)
        summary = _mode(locations)
        histories = zip(*self.locations, strict=True)
        if summary < _OPENING or any(history.count(summary) <= self.method.threshold for history in histories):
            return None
        target = next((at for at in (summary + 1, summary) if self.visits[at] < self.method.candidates), None)
        if target is not None:
            self.visits[target] += 1
            chosen = self.past[target + 1][0].running
            self.bans[target] |= {(beam.origins[-1], beam.tokens[-1]) for beam in chosen}
            self.bans[target + 1].clear()
            del self.past[target + 1 :], self.locations[target + 1 :]
        return target


class _Search(Script, BeamSearch):
    """One pass per token scores every beam's candidates. The winners' logits from it serve the next token."""

    def __init__(self, method: OPERA, engine: MethodContext) -> None:
        super().__init__(replace(engine.beams, width=method.beams))
        self.method = method
        self.layer = engine.adapter.depth - 1
        self.watches = (self.layer,)

    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        retrospection = _Retrospection(self.method)
        columns = torch.zeros(self.width, 0, device=row.engine.adapter.device)
        row.stats.counts["rollbacks"] = 0
        unread: _Step | None = None  # a step that cannot go back waits for the next one's read of its candidates
        while True:
            logits, guided = self._read(row, scores)
            self.prune(row)
            tokens = self._candidates(guided)
            if unread is None:
                listed = tokens.tolist()
            else:
                listed, earlier = torch.stack([tokens, unread.locations]).tolist()
                retrospection.review(*unread.tally(earlier))
            nodes = self._hang_candidates(row, listed)
            scores = yield
            rows, on_image = self._attention(row, scores, nodes)
            penalty, locations = over_trust(grow_columns(columns[:, None], rows, self.method.scale))
            unread = _Step(self.beams(row), columns, nodes, locations)
            target = None
            if retrospection.may_go_back():
                target = retrospection.review(*unread.tally(locations.tolist()))
                unread = None

            if target is None:
                change = on_image if rows.shape[-1] <= _OPENING else penalty.amin(-1, keepdim=True) - penalty
                adjusted = guided.gather(1, tokens) + self.method.alpha * change
                self.extend([row], logits, (guided - _LAST_RESORT).scatter_(1, tokens, adjusted))
            else:
                row.stats.counts["rollbacks"] += 1
                earlier, columns = retrospection.past[target]
                self.go_to(row, earlier)
                scores = yield from self._rescore(row)
                logits, guided = self._read(row, scores)
                self.extend([row], logits, _ban(logits, guided, retrospection.bans[target]))
            if row.finished:
                return

            if all(row.tree.child(beam.node, beam.tokens[-1]) is not None for beam in self.beams(row).running):
                self.hang(row)
            else:
                scores = yield from self._rescore(row)
            running = self.beams(row).running
            rows, _ = self._attention(row, scores, [[beam.node] for beam in running])
            parents = send([beam.origins[-1] for beam in running], columns.device)
            columns = grow_columns(columns[parents], rows[:, 0], self.method.scale)

    def _read(self, row: RequestState, scores: Scores) -> tuple[Tensor, Tensor]:
        """The running beams' raw and guided logits, as copies that outlive the pass."""
        logits, guided = scores.guided([Pick(row, beam.node) for beam in self.beams(row).running])
        return logits.clone(), guided.clone()

    def _candidates(self, guided: Tensor) -> Tensor:
        """Each beam's best tokens [beams, candidates]. Its first replaces any that a guide forbids."""
        best, tokens = guided.topk(min(self.method.candidates, guided.shape[1]))
        return tokens.where(best.isfinite(), tokens[:, :1])

    def _hang_candidates(self, row: RequestState, tokens: list[list[int]]) -> list[list[int]]:
        pairs = zip(self.beams(row).running, tokens, strict=True)
        return [[row.tree.add(beam.node, token) for token in own] for beam, own in pairs]

    def _attention(self, row: RequestState, scores: Scores, nodes: list[list[int]]) -> tuple[Tensor, Tensor]:
        """For groups of sibling nodes: attention on the response [groups, siblings, n], and on the image."""
        weights = scores.attention([Pick(row, node) for own in nodes for node in own], self.layer).amax(1)
        weights = (weights / weights.sum(-1, keepdim=True)).unflatten(0, (len(nodes), -1))
        layout, tree = row.layouts[self.layer], row.tree
        ancestors = torch.tensor([tree.path(own[0])[:-1] for own in nodes], dtype=torch.long, device="cpu")
        selves = torch.tensor(nodes, device="cpu")[:, :, None]
        slots = torch.cat([ancestors[:, None].expand(-1, selves.shape[1], -1), selves], -1) + len(layout)
        span = row.own("image span", lambda: send(self._image_span(row), weights.device))
        return weights.gather(-1, send(slots, weights.device)), weights[:, :, span].sum(-1)

    def _image_span(self, row: RequestState) -> Tensor:
        """The authors sum over the image's whole span, so LLaVA-NeXT's newlines count too."""
        placeholders = torch.tensor([*row.engine.adapter.placeholders])
        return torch.isin(row.layouts[self.layer].ids, placeholders).nonzero()[:, 0]

    def _rescore(self, row: RequestState) -> Generator[None, Scores, Scores]:
        """A pass over the running beams' last tokens, and over whatever of their past has been pruned."""
        self.place(row, self.rehang(row, [beam.tokens for beam in self.beams(row).running]))
        return (yield)

    def update(self, row: RequestState, ranked: Sequence[Beam]) -> None:
        """Tokens outside the candidates count only if the logits processors have ruled out all of those."""
        floor = ranked[0].score - _LAST_RESORT / 2
        super().update(row, [beam for beam in ranked if beam.score >= floor])

"""Choosing among given answers. All of them are scored, in one tree, so each gets a probability.

A choice's probability is the chance that the model's answer begins with it, and not with a longer choice, divided by
the sum of those chances.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mmdecode.core import noise
from mmdecode.core.constraint import Matcher
from mmdecode.core.context import MethodContext
from mmdecode.core.host import send
from mmdecode.core.method import Method, Search
from mmdecode.core.request import Request
from mmdecode.core.results import Choice
from mmdecode.core.scores import Pick, Scores
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.errors import UnsupportedError, require, require_unicode
from mmdecode.search.continuations import processed
from mmdecode.search.script import Script
from mmdecode.search.validity import no_token

MAX_CHOICES, MAX_CHARACTERS = 2_000, 40_000
MAX_TOKENS, MAX_TOKENS_IN_ALL = 256, 60_000  # of a spelling, and of all spellings
_NODES = 128  # per pass; each has a row of logits

Tokens = tuple[int, ...]


def check_choices(choices: Any) -> tuple[str, ...]:
    require(isinstance(choices, list | tuple), f"choices must be a list of texts, not {choices!r:.60}.")
    require(2 <= len(choices) <= MAX_CHOICES, f"choices must list 2 to {MAX_CHOICES:,} answers, not {len(choices):,}.")
    for choice in choices:
        require(isinstance(choice, str) and choice.strip(), f"Each of choices must be some text, not {choice!r:.60}.")
        require_unicode(choice, "A choice")
    require(sum(map(len, choices)) <= MAX_CHARACTERS, f"choices may have {MAX_CHARACTERS:,} characters in all.")
    require(len({choice.strip() for choice in choices}) == len(choices), "choices lists an answer twice.")
    return tuple(choices)


class Choices:
    """A `Constraint`, and its own `Matcher`. A choice may be spelt with a space before it, and with a capital."""

    def __init__(self, choices: Any, tokenize: Callable[[str], Tokens], decode: Callable[[Sequence[int]], str]) -> None:
        self.choices = check_choices(choices)
        self.spellings: dict[Tokens, str] = {}
        # Those as given come first, so that "May" beside "may" keeps its own.
        for form in (str.strip, _capitalised):
            for choice in self.choices:
                for text in (f" {form(choice)}", form(choice)):
                    tokens = tokenize(text)
                    if _letters(decode(tokens)) == _letters(text):  # no special or unknown token
                        self.spellings.setdefault(tokens, choice)
        spelt = set(self.spellings.values())
        for choice in self.choices:
            require(choice in spelt, f"This model's tokenizer cannot write the choice {choice!r:.60} as plain text.")
        lengths = [*map(len, self.spellings)]
        require(max(lengths) <= MAX_TOKENS, f"A choice may have {MAX_TOKENS} tokens. Letter long ones in the prompt.")
        require(sum(lengths) <= MAX_TOKENS_IN_ALL, "These choices have too many tokens. Give fewer or shorter ones.")

        self.followers: dict[Tokens, list[int]] = {}  # of every beginning of a spelling
        for tokens in self.spellings:
            for length, token in enumerate(tokens):
                if token not in self.followers.setdefault(tokens[:length], []):
                    self.followers[tokens[:length]].append(token)

    def matcher(self) -> Matcher:
        return self

    def text(self, tokens: Sequence[int]) -> str:
        return self.spellings.get(tuple(tokens), "")

    def allowed(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        return np.bincount(self.followers.get(tuple(tokens), [])).astype(np.bool_)

    def accepts(self, tokens: Sequence[int], following: Sequence[int]) -> bool:
        return (*tokens, *following) in self.followers or self.is_whole((*tokens, *following))

    def is_whole(self, tokens: Sequence[int]) -> bool:
        return tuple(tokens) in self.spellings

    def forced(self, tokens: Sequence[int]) -> list[int]:
        return []

    def left_open(self, tokens: Sequence[int]) -> list[bool]:
        return [len(self.followers[tuple(tokens[:at])]) > 1 for at in range(len(tokens))]


def _capitalised(choice: str) -> str:
    text = choice.strip()
    return text[0].upper() + text[1:]


def _letters(text: str) -> str:
    return "".join(text.split())


@dataclass(frozen=True)
class _Choosing(Method):
    """The engine adds this to a request whose constraint is `Choices`."""

    @property
    def name(self) -> str:
        return "choices"

    def check_request(self, request: Request) -> None:
        if request.rules.lockstep:
            raise UnsupportedError(
                "choices are all scored at once, which your own logits processors and stopping criteria cannot follow. "
                "Leave one of them out."
            )
        require(not request.params.min_new_tokens, "With choices, min_new_tokens has no meaning. Leave it out.")
        fitting = {own for tokens, own in _of(request).spellings.items() if len(tokens) <= request.max_new_tokens}
        for choice in _of(request).choices:
            require(choice in fitting, f"The choice {choice!r:.60} has more tokens than max_new_tokens allows.")

    def search(self, engine: MethodContext) -> Search:
        return _ChoiceSearch()


CHOOSING = _Choosing()


def _of(request: Request) -> Choices:
    assert isinstance(request.params.constraint, Choices)
    return request.params.constraint


class _Step(NamedTuple):
    """The last token of a spelling's beginning, with its log-probabilities after the tokens before it."""

    own: float
    steered: float  # the guides and penalties share out anew what the model gives to the allowed tokens
    note: Any


@dataclass
class _Scored:
    steps: dict[Tokens, _Step] = field(default_factory=dict)
    going_on: dict[Tokens, float] = field(default_factory=dict)  # the chance that some choice's next token follows

    def chance(self, tokens: Tokens, kind: str) -> float:
        """In nats, that the answer begins with this spelling and with no longer one."""
        path = sum(getattr(self.steps[tokens[: at + 1]], kind) for at in range(len(tokens)))
        left = 1 - self.going_on.get(tokens, 0.0)
        return path + math.log(left) if left > 0 else -math.inf


class _ChoiceSearch(Script):
    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        scored = _Scored()
        self._read(row, scores, {(): TRUNK}, scored)
        beginnings = sorted(filter(None, _of(row.request).followers))  # depth first, so a part's past is in the tree
        for start in range(0, len(beginnings), _NODES):
            part = beginnings[start : start + _NODES]
            row.keep(row.tree.lineage([row.tree.reach(part[0][:-1])]))
            nodes = {tokens: row.tree.grow(tokens) for tokens in part}
            scores = yield
            self._read(row, scores, nodes, scored)
        self._finish(row, scored)

    def _read(self, row: RequestState, scores: Scores, nodes: dict[Tokens, int], scored: _Scored) -> None:
        followers = _of(row.request).followers
        logits, guided = scores.guided([Pick(row, node) for node in nodes.values()])
        final = processed(row, list(nodes), logits, guided, warp=False)  # the temperature acts on whole choices
        edges = [(at, tokens, token) for at, tokens in enumerate(nodes) for token in followers[tokens]]
        places = send([(at, token) for at, _, token in edges], logits.device).unbind(1)
        values = iter(torch.stack([logits.log_softmax(-1)[places], final[places]], 1).tolist())  # one host read

        for at, tokens in enumerate(nodes):
            own, steered = np.array([next(values) for _ in followers[tokens]]).T
            if np.isnan(own).any() or np.isnan(steered).any():
                raise no_token(nan=True)
            allowed = np.logaddexp.reduce(own)
            if np.isfinite(steered).any():
                steered = steered - np.logaddexp.reduce(steered) + allowed
            scored.going_on[tokens] = math.exp(allowed)
            for token, *pair in zip(followers[tokens], own.tolist(), steered.tolist(), strict=True):
                choice = Choice(len(tokens), token, logits[at], guided[at], final[at])
                scored.steps[*tokens, token] = _Step(pair[0], pair[1], row.note(choice) if row.takes_notes else None)

    def _finish(self, row: RequestState, scored: _Scored) -> None:
        request, choices = row.request, _of(row.request)
        spellings = defaultdict(list)
        for tokens, choice in choices.spellings.items():
            spellings[choice].append(tokens)

        def totals(kind: str) -> torch.Tensor:
            sums = [_log_sum(scored.chance(own, kind) for own in spellings[choice]) for choice in choices.choices]
            return torch.tensor(sums, dtype=torch.float64, device="cpu")

        steered = totals("steered")
        if not steered.isfinite().any():
            raise no_token(nan=False)
        if request.sample:
            gumbel = noise.gumbel([noise.derive(request.seed, "choice")], len(steered), steered.device)
            steered = (request.rules.warp(steered[None].log_softmax(-1)) + gumbel)[0]
        chosen = choices.choices[int(steered.argmax())]
        fitting = [tokens for tokens in spellings[chosen] if len(tokens) <= request.max_new_tokens]
        best = max(fitting, key=lambda tokens: scored.chance(tokens, "own"))

        row.probabilities = dict(zip(choices.choices, totals("own").softmax(0).tolist(), strict=True))
        row.tokens = list(best)
        row.notes = [scored.steps[best[: at + 1]].note for at in range(len(best))] if row.takes_notes else []
        row.stats.finish_reason = "end"


def _log_sum(values: Iterable[float]) -> float:
    return float(np.logaddexp.reduce(list(values)))

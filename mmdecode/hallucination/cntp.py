from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from mmdecode.core import checks
from mmdecode.core.context import MethodContext
from mmdecode.core.method import Method, Search
from mmdecode.core.request import Request
from mmdecode.core.scores import Scores
from mmdecode.core.state import RequestState
from mmdecode.core.tree import TRUNK
from mmdecode.errors import UnsupportedError, require
from mmdecode.hallucination import settings
from mmdecode.search.continuations import Continuation, Vectors, draw, next_scores
from mmdecode.search.script import Script

_MARKS = tuple(".,?!:;)]}\n")
_AFTER_MARK = " \"'\N{RIGHT DOUBLE QUOTATION MARK}"  # one token may hold a mark and these


@dataclass(frozen=True)
class CNTP(Method):
    """Cautious Next Token Prediction: where the model is unsure, sample several clauses and keep the likeliest.

    Wang et al., Findings of ACL 2025, arXiv 2507.03038. It samples with the call's settings, and the authors use
    `temperature=0.8` and `top_p=0.9`. The number of trials rises from 1 to `trials` as the entropy goes from `low` to
    `high` nats, by the formula of their code, which branches sooner than the paper's. Entropy and perplexity are taken
    after any guides. A clause ends at any token whose text ends in a mark, where their code knows one token per mark.
    """

    trials: int = 10
    low: float = 0.01
    high: float = 1.5

    def __post_init__(self) -> None:
        checks.count(self, "trials", high=64)
        checks.number(self, "low")
        checks.number(self, "high")
        require(self.low < self.high, f"CNTP's low must be below its high, and they are {self.low} and {self.high}.")

    def check_request(self, request: Request) -> None:
        if not request.sample and self.trials > 1:
            raise UnsupportedError(
                "CNTP compares samples, and greedy ones are all equal. Use a temperature; its authors take 0.8, "
                "with top_p=0.9."
            )
        if request.rules.lockstep:
            raise UnsupportedError(
                "CNTP comes to a position several times, which your own logits processors and stopping criteria, and "
                "output_scores, cannot follow. Leave one of them out."
            )

    def search(self, engine: MethodContext) -> Search:
        if engine.beams.width > 1:
            raise UnsupportedError("CNTP searches over clauses. Leave num_beams out, and set its `trials`.")
        settings.check_processor(engine.adapter)
        return _Search(self)

    def trials_for(self, scores: Tensor) -> int:
        """From the processed scores [vocabulary] of the next token."""
        entropy = float(torch.special.entr(scores.softmax(-1)).sum().nan_to_num(0))  # drawing will report a NaN
        doubt = min(max((entropy - self.low) / (self.high - self.low), 0), 1)
        return int(1 + (self.trials - 1) * doubt)


def perplexity(trial: Continuation) -> float:
    return math.exp(-fmean(trial.log_probabilities))


class _Search(Script):
    """A clause's trials grow in one tree, so they share their passes and any equal beginnings."""

    def __init__(self, method: CNTP) -> None:
        self.method = method

    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        node = TRUNK
        while True:
            trials = self._begin(row, scores, node)
            if len(trials) > 1:
                row.stats.count("cntp_branchings")
                yield from self._finish_clauses(row, trials)
            best = min(trials, key=perplexity)
            row.tokens, row.stats.finish_reason = best.tokens, best.ending
            row.notes += best.notes
            row.settle(row.tree.path(best.node))
            if row.finished:
                return
            node = row.tree.add(TRUNK, row.tokens[-1])
            scores = yield

    def _begin(self, row: RequestState, scores: Scores, node: int) -> list[Continuation]:
        """As many trials as the doubt at `node` calls for, each with its first token."""
        trials = [Continuation(node, row.tokens)]
        vectors = next_scores(row, scores, trials)
        count = self.method.trials_for(vectors.final[0])
        trials += [Continuation(node, row.tokens, ("trial", len(row.tokens), number)) for number in range(1, count)]
        draw(row, trials, Vectors(*(own.expand(count, -1) for own in vectors)))
        return trials

    def _finish_clauses(self, row: RequestState, trials: Sequence[Continuation]) -> Generator[None, Scores, None]:
        while trials := [trial for trial in trials if not _is_whole(row, trial)]:
            for trial in trials:
                trial.hang(row)
            scores = yield
            draw(row, trials, next_scores(row, scores, trials))


def _is_whole(row: RequestState, trial: Continuation) -> bool:
    last = row.engine.adapter.detokenize(trial.tokens[-1:])
    return bool(trial.ending) or last.rstrip(_AFTER_MARK).endswith(_MARKS)

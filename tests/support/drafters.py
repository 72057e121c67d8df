from dataclasses import dataclass

from mmdecode.core.drafts import Guess, Proposer
from mmdecode.core.method import Drafter


@dataclass(frozen=True, eq=False)
class Oracle(Drafter, Proposer):
    """Knows each seed's output, and hides a varying amount of it among wrong guesses, so that trees are ragged
    and the accepted path has gaps."""

    runs_on = ("text", "image")
    size = 12

    outputs: dict

    def drafting(self, engine):
        return self

    def draft(self, rows, limit):
        drafts = []
        for row in rows:
            guesses, parent, done = [], -1, len(row.tokens)
            for token in self.outputs[row.request.seed][done : done + 1 + (done + row.request.seed) % 4]:
                odds = 1 - 0.01 * len(guesses)
                guesses += [Guess(parent, token ^ 1, odds), Guess(parent, token, odds)]
                parent = len(guesses) - 1
            drafts.append(guesses[:limit])
        return drafts

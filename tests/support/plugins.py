"""Small methods for every slot, made of public names alone."""

from dataclasses import dataclass, field

import mmdecode as mm


@dataclass(frozen=True)
class Amplify(mm.Intervention):
    """Raises the scored tokens' attention to the image."""

    alpha: float = 1.5
    first: int = 1

    edits_prompt = False

    def layers(self, depth):
        return range(self.first, depth)

    def edit_scores(self, scores, site):
        return scores + self.alpha * scores.abs() * site.visual


@dataclass(frozen=True)
class AmplifyAll(Amplify):
    edits_prompt = True


@dataclass(frozen=True)
class Steer(mm.Intervention):
    """Adds to every token's state in one layer."""

    amount: float = 2.0
    layer: int = 1

    def layers(self, depth):
        return [self.layer]

    def edit_hidden(self, hidden, site):
        return hidden + self.amount * hidden.roll(1, -1)


@dataclass(frozen=True)
class Picky(mm.Guard):
    """Every few letters it asks the model about them, and goes back to the start of a piece that it dislikes."""

    letters: int = 4
    retries: int = 3

    def due(self, text):
        return len(text) >= self.letters

    def judge(self, row, span):
        text = row.engine.adapter.text(row.tokens[span])
        replies = yield [mm.side_request(row, f"Is {text} right?", 2), mm.side_request(row, text + "?")]
        if self.likes(replies[0].tokens, replies[1].tokens) or row.stats.counts.get("rewinds", 0) >= self.retries:
            return mm.Accept()
        return mm.Rewind(span.start)

    def likes(self, first, second):
        return (sum(first) + sum(second)) % 3 == 0


class Broken(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Fragile(mm.Guide, mm.Intervention, mm.Drafter, mm.Proposer):
    """Changes nothing. It raises in the hook that a request's tag names, and counts the requests that it holds."""

    size = 3

    held: set = field(default_factory=set)

    def _maybe_fail(self, row, hook):
        if row.request.tag == hook:
            raise Broken(hook)

    def prepare(self, row):
        self.held.add(row)
        self._maybe_fail(row, "prepare")
        return row.prompt

    def start(self, row):
        self._maybe_fail(row, "start")

    def guide(self, scores, evidence):
        for (row, _), position in zip(evidence.picks, evidence.positions, strict=True):
            if position:
                self._maybe_fail(row, "guide")
        return scores

    def layers(self, depth):
        return [0]

    def edit_hidden(self, hidden, site):
        if site.positions[-1] > 0:
            self._maybe_fail(site.row, "edit")
            if site.row.request.tag == "nan":
                return hidden * float("nan")
        return hidden

    def drafting(self, engine):
        return self

    def draft(self, rows, limit):
        for row in rows:
            self._maybe_fail(row, "draft")
        return [[mm.Guess(-1, row.tokens[-1], 0.5)] for row in rows]

    def observe(self, rows, verdict):
        for row in rows:
            self._maybe_fail(row, "observe")

    def release(self, row):
        self.held.discard(row)


FAILURES = ("prepare", "start", "guide", "edit", "nan", "draft", "observe")

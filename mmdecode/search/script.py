"""Searches that are written as one generator per request."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import suppress

from mmdecode.core.method import Search
from mmdecode.core.scores import Scores
from mmdecode.core.state import RequestState


class Script(Search):
    """A search written as one generator per row, for searches whose rows do not move in step."""

    @abstractmethod
    def script(self, row: RequestState, scores: Scores) -> Generator[None, Scores, None]:
        """Starts from the prefill's `scores`. Hang nodes on the row's tree, then `scores = yield` to have them scored.

        It returns once the row is finished.
        """

    def propose(self, rows: Sequence[RequestState]) -> None:
        """The scripts have hung their nodes already."""

    def advance(self, rows: Sequence[RequestState], scores: Scores) -> None:
        """Resume each row's script."""
        for row in rows:
            with row.catching(), suppress(StopIteration):
                if "script" in row.state:
                    row.state["script"].send(scores)
                else:
                    row.state["script"] = self.script(row, scores)
                    next(row.state["script"])

    def rehang(self, row: RequestState, texts: Sequence[Sequence[int]]) -> list[int]:
        """New nodes for the last tokens of `texts`, none of which begins another, on a tree that holds nothing else."""
        row.keep(row.tree.lineage([row.tree.reach(text[:-1]) for text in texts]))
        return [row.tree.grow(text) for text in texts]

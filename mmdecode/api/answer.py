"""An answer, whole or as it is made."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from PIL.Image import Image

from mmdecode.api.explain import ExplainedToken
from mmdecode.core.claims import Claim
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.results import Stats


@dataclass(frozen=True)
class Answer:
    """What the model said, and what that cost."""

    text: str
    tokens: list[int]  # the end token included
    stats: Stats
    seed: int
    explanation: list[ExplainedToken] | None = None  # one per token that the model wrote, with `explain=True`
    kept: Image | None = None  # with `show_kept=True`: the patches that survived dropping, stage by stage
    claims: list[Claim] | None = None  # with `Verify`: each thing that was named, its score and its fate

    def __str__(self) -> str:
        return self.text


class Stream:
    """Iterates over an answer's text as it is made. Once it is exhausted, `answer` holds the whole."""

    def __init__(
        self, steps: Generator[list[RequestOutput], None, None], finish: Callable[[RequestOutput], Answer]
    ) -> None:
        self.answer: Answer | None = None
        self.claims: list[Claim] = []  # those that `Verify` has made so far
        self._steps = steps
        self._finish = finish

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        for outputs in self._steps:
            for output in outputs:
                self.claims = list(output.claims or ())
                if output.finished:
                    self.answer = self._finish(output)
                if output.new_text:
                    return output.new_text
        raise StopIteration

    def close(self) -> None:
        """Stop decoding and free the cache. Dropping the stream does the same."""
        self._steps.close()

"""An answer, whole or as it is made."""

import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from PIL.Image import Image

from mmdecode.api.explain import ExplainedToken
from mmdecode.core.claims import Claim
from mmdecode.core.logprobs import Confidence, Logprob
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.results import Stats
from mmdecode.errors import MMDecodeError
from mmdecode.search.schemas import parse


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
    confidence: Confidence | None = None  # `None` only if nothing was decoded, as in an audit
    unforced_confidence: Confidence | None = None  # without the tokens that a schema, regex or choices dictated
    logprobs: list[Logprob] | None = None  # with `top_logprobs`: one per token that the model wrote
    probabilities: dict[str, float] | None = None  # with `choices`: of each, adding up to 1
    schema: Any = field(default=None, repr=False)  # as it was given
    trimmed: str | None = None  # with `whole_sentences`: the text that was taken off its end

    @property
    def truncated(self) -> bool:
        """Whether it breaks off for lack of tokens. It then may not match its schema or regex."""
        return self.stats.finish_reason == "length" and self.trimmed is None

    @cached_property
    def parsed(self) -> Any:
        """With `schema`: an instance of the pydantic model, or else JSON values. `None` if the answer is unfinished.

        A model's own validators run now, and raise their error here.
        """
        return parse(self.schema, self.text) if self.schema is not None and self.stats.finish_reason == "end" else None

    def details(self) -> dict[str, Any]:
        """What is known of the answer besides its text and cost, as plain data. What does not apply is left out."""
        details: dict[str, Any] = {"truncated": True} if self.truncated else {}
        if self.trimmed or (self.trimmed is not None and self.stats.finish_reason == "length"):
            details["trimmed"] = self.trimmed
        if self.schema is not None:
            details["parsed"] = json.loads(self.text) if self.stats.finish_reason == "end" else None
        if self.probabilities is not None:
            details["probabilities"] = self.probabilities
        if self.confidence is not None:
            details["confidence"] = asdict(self.confidence)
        if self.unforced_confidence is not None:
            details["unforced_confidence"] = asdict(self.unforced_confidence)
        if self.logprobs is not None:
            details["logprobs"] = [*map(asdict, self.logprobs)]
        if self.claims is not None:
            details["claims"] = [*map(asdict, self.claims)]
        return details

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

    def result(self) -> Answer:
        """Decode whatever is left, and give the whole answer."""
        for _ in self:
            pass
        if self.answer is None:
            raise MMDecodeError("This stream was closed, or failed, before its answer was whole.")
        return self.answer

    def close(self) -> None:
        """Stop decoding and free the cache. Dropping the stream does the same."""
        self._steps.close()

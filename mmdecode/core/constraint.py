"""The form that an answer must have, such as a JSON schema."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


class Matcher(Protocol):
    """A constraint at work on one request.

    Each call names all the `tokens` generated so far. Drafts, beams and rewinds therefore need no state of their own.
    """

    def allowed(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        """[vocabulary]: the tokens that may come next. What it says of the end tokens is not read."""
        ...

    def accepts(self, tokens: Sequence[int], following: Sequence[int]) -> bool:
        """Whether the answer may go on with `following`."""
        ...

    def is_whole(self, tokens: Sequence[int]) -> bool:
        """Whether the answer may end here."""
        ...

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """Tokens for the text that must come next. They are drafted, so a wrong one costs only time."""
        ...

    def left_open(self, tokens: Sequence[int]) -> list[bool]:
        """For each token of an answer, whether other text could have stood in its place."""
        ...


@runtime_checkable
class Constraint(Protocol):
    """What `schema`, `regex` and `choices` become in `SamplingParams`. Requests and threads may share one."""

    def matcher(self) -> Matcher:
        """A new one, for one request."""
        ...

    def text(self, tokens: Sequence[int]) -> str:
        """What the reader gets for these tokens. It is not stripped, since white space may be part of the form."""
        ...

"""What became of the things that an answer names."""

from dataclasses import dataclass
from typing import Literal

Fate = Literal["confirmed", "doubtful", "withheld", "omitted", "added"]


@dataclass(frozen=True)
class Claim:
    """One mention of a thing, and what the model said when it was asked about that thing afresh.

    Its `fate` is "confirmed"; "doubtful", if it was denied and only marked; "withheld", if it was denied and taken
    out; "omitted", if it was confirmed but went with the words around it; or "added", in the closing sentence.
    """

    thing: str
    start: int  # in the answer's text. What was taken out has an empty span, where its sentence is or was
    end: int
    score: float  # the log-odds of yes against no
    fate: Fate
    sentence: str  # as the model wrote it

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def withheld(self) -> bool:
        return self.fate == "withheld"

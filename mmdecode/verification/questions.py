"""Side questions about one request's images: whether a thing is there, and what else is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from mmdecode.core.method import WithSideRequests
from mmdecode.core.results import Choice
from mmdecode.core.state import RequestState
from mmdecode.errors import require
from mmdecode.hallucination.margin import Margin
from mmdecode.hallucination.side_requests import plain_request
from mmdecode.hallucination.wording import Wording
from mmdecode.verification.closing import is_named
from mmdecode.verification.things import Span

THING = "{thing}"  # where a question names it

_WHAT_ELSE = "What else is in the image, besides the main subject?"
_OPENING = "There is also a"
_LIKELIEST = 32  # tokens after the opening, among which new things are looked for
_MORE_TOKENS = 3  # to finish a word or a compound, and to see that it is finished


class Questions:
    """Each sees the images and not the answer, starts from their cached keys, and is put only once."""

    def __init__(self, row: RequestState, question: str) -> None:
        self._row = row
        self._question = question
        self._wording = Wording(row)
        self._margin = Margin(self._wording.adapter)
        self._scores: dict[str, float] = {}

    def scores(self, things: Iterable[str]) -> WithSideRequests[list[float]]:
        """The log-odds that each is there. The new questions go into one pass."""
        names = [" ".join(thing.lower().split()) for thing in things]
        if new := [name for name in dict.fromkeys(names) if name not in self._scores]:
            prompts = (self._wording.asking(self._question.replace(THING, name)) for name in new)
            outputs = yield [plain_request(self._row, prompt, 1, annotate=self._margin) for prompt in prompts]
            margins = torch.stack([output.notes[0][0] for output in outputs]).tolist()
            require(all(map(math.isfinite, margins)), "The model's odds of yes against no are not finite. Try float32.")
            self._scores.update(zip(new, (round(margin, 4) for margin in margins), strict=True))
            self._row.stats.count("questions", len(new))
        return [self._scores[name] for name in names]

    def suggestions(self, count: int, said: str, find: Callable[[str], list[Span]]) -> WithSideRequests[list[str]]:
        """Up to `count` things that the model would name next and that `said` lacks, each to follow "a"."""
        adapter, prompt = self._wording.adapter, self._wording.asking(_WHAT_ELSE, opening=_OPENING)
        output = yield plain_request(self._row, prompt, 1, annotate=_likeliest)
        opening = adapter.tokenize(_OPENING)

        def begins_a_new_thing(token: int) -> bool:
            word = adapter.text([*opening, token]).removeprefix(_OPENING)
            is_a_word = word.startswith(" ") and word[1:].isalpha() and word.islower()
            return is_a_word and not is_named(word, said) and bool(find(f"{_OPENING}{word}."))

        firsts = [token for token in output.notes[0].tolist() if begins_a_new_thing(token)][:count]
        begun = [replace(prompt, ids=(*prompt.ids, token)) for token in firsts]
        outputs = yield [plain_request(self._row, own, _MORE_TOKENS) for own in begun]
        things = []
        for first, own in zip(firsts, outputs, strict=True):
            text = adapter.text([*opening, first, *own.tokens])
            ends = [end for _, end in find(text) if end > len(_OPENING)]
            if ends and (ends[0] < len(text) or own.stats.finish_reason == "end"):
                things.append(text[len(_OPENING) : ends[0]].strip())
        return things


def _likeliest(choice: Choice) -> Tensor:
    return choice.logits.topk(min(_LIKELIEST, len(choice.logits))).indices

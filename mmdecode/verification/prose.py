"""Revising one sentence after another: without what was denied, what refers back to that, and what was said before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mmdecode.verification.clauses import Words, clauses, cut_before, has_verb, inserted
from mmdecode.verification.editing import without, written
from mmdecode.verification.sentences import Sentence
from mmdecode.verification.things import Span
from mmdecode.verification.words import is_english, tagged, vocabulary

_POINTS_BACK = vocabulary("it its they their he his she her this these both each others another")
_SAYS_NOTHING = vocabulary("a an the also and ,")
_SHORTEST_REPEAT = 3  # words that say something
_SHORTEST_REPEATED_ENDING = 4


@dataclass(frozen=True)
class Revision:
    text: str
    starts: Mapping[int, int] | None  # where each word that is left has moved to; `None` if none has moved

    @classmethod
    def unchanged(cls, text: str) -> Revision:
        return cls(text, None)

    @classmethod
    def nothing(cls) -> Revision:
        return cls("", {})

    def place(self, start: int, thing: str) -> int | None:
        """Where a thing stands now, if it is still there."""
        if self.starts is None:
            return start
        moved = self.starts.get(start)
        return moved if moved is not None and self.text[moved:].lower().startswith(thing.lower()) else None


def finished_part(text: str) -> str:
    """As much of a sentence that was cut off as makes a whole one. That may be nothing."""
    sentence = Sentence.parse(text)
    if sentence.is_whole or "\n" in sentence.trail:
        return text
    words = tagged(sentence.body)
    if sentence.is_heading or not is_english(words):
        return ""
    *whole, (joint, last) = clauses(words)
    kept = [word for own_joint, clause in whole for word in (*own_joint, *clause)]
    if beginning := cut_before(last, len(last), is_fragment=False):
        kept += [*joint, *beginning]
    if not kept:
        return ""
    body, _ = written(sentence.body, [*kept, inserted(".")])
    return sentence.space + sentence.marker + sentence.label + body


class Prose:
    def __init__(self, keeps_repeats: bool) -> None:
        self._keeps_repeats = keeps_repeats
        self._said: list[str] = []  # the gist of each clause in this section
        self._has_lost_subject = False  # whether the last clause went for what it named
        self._is_repeating = False  # or for having been said

    def begin_section(self) -> None:
        """Under another heading, the same words are about something else."""
        self._said = []
        self._has_lost_subject = self._is_repeating = False

    def revise(self, sentence: Sentence, denied: Sequence[Span]) -> Revision:
        words = tagged(sentence.body)
        unwanted = {word.start for word in words for start, end in denied if word.start < end and start < word.end}
        if not is_english(words) or (denied and not unwanted):
            return Revision.nothing() if denied else Revision.unchanged(sentence.body)
        stop = words[-1:] if words and words[-1].text in ".!?" else []
        words = words[: len(words) - len(stop)]

        kept: Words = []
        for joint, clause in clauses(words):
            if revised := self._revise_clause(clause, unwanted, is_fragment=not has_verb(words)):
                kept += [*joint, *revised] if kept else revised
        if kept == words:
            return Revision.unchanged(sentence.body)
        if not kept:
            return Revision.nothing()
        if not stop and sentence.is_whole and kept[-1] != words[-1]:  # it was inside a quotation
            stop = [inserted(".")]
        return Revision(*written(sentence.body, kept + stop))

    def _revise_clause(self, clause: Words, unwanted: set[int], is_fragment: bool) -> Words:
        if not clause:
            return clause
        points_back = clause[0].text in _POINTS_BACK
        kept = [] if points_back and self._has_lost_subject else without(clause, unwanted, is_fragment)
        self._has_lost_subject = not kept
        if not kept or self._keeps_repeats:
            return kept

        # "He is smiling" may be about another man, unless what led up to it was a repeat too.
        self._is_repeating = self._was_said(kept, _SHORTEST_REPEAT) and (self._is_repeating or not points_back)
        if self._is_repeating:
            return []
        for at, word in enumerate(kept):
            if word.text == "," and self._was_said(kept[at:], _SHORTEST_REPEATED_ENDING):
                kept = cut_before(kept, at, is_fragment) or kept
                break
        self._said.append(_gist(kept))
        return kept

    def _was_said(self, words: Words, fewest: int) -> bool:
        gist = _gist(words)
        return len(gist.split()) >= fewest and any(gist in said for said in self._said)


def _gist(words: Words) -> str:
    return f" {' '.join(word.text for word in words if word.text not in _SAYS_NOTHING)} "

"""Revising one sentence after another: without what was denied, what refers back to that, and what was said before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from mmdecode.verification.clauses import Words, clauses, cut_before, inserted, is_a_fragment
from mmdecode.verification.editing import without, written
from mmdecode.verification.sentences import Sentence
from mmdecode.verification.things import Span, is_concrete
from mmdecode.verification.words import Tag, is_english, tagged, vocabulary

_POINT_TO_ONE = vocabulary("it its this")
_POINT_TO_SEVERAL = vocabulary("they their these both each some one others")
_POINT_BACK = _POINT_TO_ONE | _POINT_TO_SEVERAL | vocabulary("he his she her another other")
_SAYS_NOTHING = vocabulary("a an the also and")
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
        self.begin_section()

    def begin_section(self) -> None:
        """Under another heading, the same words are about something else."""
        self._said: list[Words] = []  # the clauses of this section
        self._orphans: frozenset[str] = frozenset()  # the pronouns that would now refer to something withheld
        self._is_repeating = False  # whether the last clause went for having been said

    def revise(self, sentence: Sentence, denied: Sequence[Span]) -> Revision:
        words = tagged(sentence.body)
        unwanted = {word.start for word in words for start, end in denied if word.start < end and start < word.end}
        is_a_tables_row = sentence.body.startswith("|")
        if is_a_tables_row or not is_english(words) or (denied and not unwanted):
            return Revision.nothing() if denied else Revision.unchanged(sentence.body)
        stop = words[-1:] if words and words[-1].text in ".!?" else []
        words = words[: len(words) - len(stop)]

        kept: Words = []
        for joint, clause in clauses(words):
            if revised := self._revise_clause(clause, unwanted, is_a_fragment(words)):
                kept += [*joint, *revised] if kept else revised
        if kept == words:
            return Revision.unchanged(sentence.body)
        if not kept:
            return Revision.nothing()
        if not stop and sentence.is_whole and kept[-1] != words[-1]:  # it was inside a quotation
            stop = [inserted(".")]
        return Revision(*written(sentence.body, kept + stop))

    def _revise_clause(self, clause: Words, unwanted: set[int], is_fragment: bool) -> Words:
        pronoun = _pronoun(clause)
        if pronoun in self._orphans:
            return []
        kept = without(clause, unwanted, is_fragment)
        self._orphans = frozenset() if kept or not clause else _orphans(clause, unwanted)
        if not kept or self._keeps_repeats:
            return kept

        # "He is smiling" may be about another man, unless what led up to it was a repeat too.
        self._is_repeating = self._was_said(kept) and (self._is_repeating or not pronoun)
        if self._is_repeating:
            return []
        if not pronoun and (comma := self._repeated_ending(kept)):
            kept = cut_before(kept, comma, is_fragment) or kept
        self._said.append(kept)
        return kept

    def _was_said(self, clause: Words) -> bool:
        """Whether an earlier clause began with all of this one."""
        gist = _gist(clause)
        return len(gist) >= _SHORTEST_REPEAT and any(_gist(said)[: len(gist)] == gist for said in self._said)

    def _repeated_ending(self, clause: Words) -> int | None:
        """The comma from which it ends as an earlier clause about the same subject did."""
        earlier = [_gist(said) for said in self._said if _gist(_subject(said)) == _gist(_subject(clause))]
        for at, word in enumerate(clause):
            ending = _gist(clause[at:]) if word.text == "," else []
            if len(ending) >= _SHORTEST_REPEATED_ENDING and any(said[-len(ending) :] == ending for said in earlier):
                return at
        return None


def _gist(words: Words) -> list[str]:
    return [word.text for word in words if word.tag is not Tag.MARK and word.text not in _SAYS_NOTHING]


def _subject(clause: Words) -> Words:
    return list(takewhile(lambda word: word.tag is not Tag.VERB, clause))


def _pronoun(clause: Words) -> str | None:
    """The word with which a clause refers back, as "it" and "the other" do. "This image" needs nothing before it."""
    first, second, *_ = [*clause, inserted("."), inserted(".")]
    if first.text == "this" and second.tag is Tag.NOUN and not is_concrete(second):
        return None
    if first.text in ("one", "some") and second.tag in (Tag.NOUN, Tag.ADJECTIVE):
        return None
    word = second.text if (first.text, second.text) == ("the", "other") else first.text
    return word if word in _POINT_BACK else None


def _orphans(clause: Words, unwanted: set[int]) -> frozenset[str]:
    """For a clause that has gone. If the reader knows its subject already, only the denied things are missed."""
    subject = _subject(clause)
    names_a_thing = any(word.tag is Tag.NOUN and is_concrete(word) for word in subject)
    is_known = _pronoun(clause) or (clause[0].text == "the" and names_a_thing)
    if not is_known or any(word.start in unwanted for word in subject):
        return _POINT_BACK
    denied = [word for word in clause if word.start in unwanted and word.tag is Tag.NOUN]
    return frozenset().union(*(_POINT_TO_SEVERAL if word.is_plural else _POINT_TO_ONE for word in denied))

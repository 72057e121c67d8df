"""The text that the reader gets, built sentence by sentence from what the model wrote and what it then denied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from mmdecode.core.claims import Claim, Fate
from mmdecode.verification.prose import Prose, Revision
from mmdecode.verification.sentences import Sentence
from mmdecode.verification.things import Span

Scored = Mapping[Span, float]  # the things of one sentence, as written

_HEADING, _PARAGRAPH, _ITEM = range(3)  # levels; an indented item's is higher still


@dataclass
class _Piece:
    """A heading, the label of a list's item, or a sentence."""

    sentence: Sentence
    source: str  # the whole sentence as written
    level: int
    marker: str
    revision: Revision  # of what follows the marker
    scored: Scored = field(default_factory=dict)  # by their spans in `source`
    offset: int = 0  # of the revised part in `source`
    space: str = ""
    has_lost_text: bool = False  # whether something that it announces was taken out


class Review:
    """A heading or label waits until something that it announces is kept, so that none is left dangling."""

    def __init__(self, threshold: float, only_marks: bool, keeps_repeats: bool) -> None:
        self.threshold = threshold
        self.only_marks = only_marks
        self.is_in_code = False
        self.text = ""
        self.claims: list[Claim] = []
        self._prose = Prose(keeps_repeats)
        self._waiting: list[_Piece] = []
        self._space = ""  # the widest since the last text that was kept
        self._ending = "\n"  # the white space after the last sentence; the first begins a line
        self._level = _PARAGRAPH  # of the current line
        self._denied_item: int | None = None  # the level of a denied label or heading, while text is under it
        self._items_lost: Counter[int] = Counter()  # per level, in the current numbered list

    def add(self, text: str, scored: Scored) -> None:
        """Take the next sentence, with the white space around it."""
        sentence = Sentence.parse(text)
        is_a_fence = text.count("```") % 2 == 1
        self.is_in_code ^= is_a_fence
        if self.only_marks or self.is_in_code or is_a_fence:
            self._mark(text, scored)
            return
        if not text.strip():
            return
        if "\n" in self._ending + sentence.space:
            self._begin_line(sentence)
        self._widen(sentence.space)
        start = len(sentence.space + sentence.marker)
        if sentence.is_heading:
            self._announce(self._piece(sentence, text, scored, start, sentence.label + sentence.body))
        else:
            if sentence.marker or sentence.label:
                self._announce(self._piece(sentence, text, scored, start, sentence.label))
            self._state(self._piece(sentence, text, scored, start + len(sentence.label), sentence.body))
        self._widen(sentence.trail)
        self._ending = sentence.trail

    def add_closing(self, text: str, scored: Scored) -> None:
        """Take a last sentence of our own, all of whose things are confirmed."""
        self.text += "" if self.text[-1:].isspace() else " " if self._level == _PARAGRAPH else "\n\n"
        offset = len(self.text.lstrip())
        self.claims += [
            Claim(text[start:end], offset + start, offset + end, score, "added", text)
            for (start, end), score in scored.items()
        ]
        self.text += text

    def finish(self, is_cut_off: bool) -> None:
        while self._waiting and (is_cut_off or self._waiting[-1].has_lost_text):
            self._discard(self._waiting.pop())
        self._release()

    def _mark(self, text: str, scored: Scored) -> None:
        """Take text as it is."""
        self._release()
        self.text += self._space + text
        self._space = ""
        offset = len(self.text.lstrip()) - len(text)
        for (start, end), score in scored.items():
            fate: Fate = "doubtful" if score < self.threshold else "confirmed"
            self.claims.append(Claim(text[start:end], offset + start, offset + end, score, fate, text.strip()))

    def _widen(self, space: str) -> None:
        """When a paragraph's first sentence goes, the next one opens it."""
        if not self._space or ("\n" in space and self.text.strip()):
            indent = space.rpartition("\n")[2]
            self._space = space if space.count("\n") >= self._space.count("\n") else self._space.rstrip(" \t") + indent

    def _begin_line(self, sentence: Sentence) -> None:
        if sentence.marker.startswith("#"):
            self._level = _HEADING
        elif sentence.marker:
            indent = (self._ending + sentence.space).rpartition("\n")[2]
            self._level = _ITEM + len(indent) // 2  # an answer may open with one space
        else:
            self._level = _PARAGRAPH
        while self._waiting and self._waiting[-1].has_lost_text and self._waiting[-1].level >= self._level:
            self._discard(self._waiting.pop())
        if self._denied_item is not None and self._level <= self._denied_item:
            self._denied_item = None
        if sentence.number is not None and sentence.number <= 1:
            self._items_lost[self._level] = 0

    def _piece(self, sentence: Sentence, source: str, scored: Scored, offset: int, part: str) -> _Piece:
        own = {span: score for span, score in scored.items() if offset <= span[0] < offset + len(part)}
        return _Piece(sentence, source, self._level, "", Revision.unchanged(part), own, offset)

    def _denied(self, piece: _Piece) -> list[Span]:
        spans = [span for span, score in piece.scored.items() if score < self.threshold]
        return [(start - piece.offset, end - piece.offset) for start, end in spans]

    def _announce(self, piece: _Piece) -> None:
        piece.marker = piece.sentence.marker
        if self._denied_item is None and not self._denied(piece):
            piece.space, self._space = self._space, ""
            self._waiting.append(piece)
            if piece.revision.text:
                self._prose.begin_section()
            return
        if self._denied_item is None:
            self._denied_item = max(piece.level, _PARAGRAPH)  # a heading takes its list along, and no paragraph
        self._discard(piece)

    def _state(self, piece: _Piece) -> None:
        if self._denied_item is None:
            piece.revision = self._prose.revise(piece.sentence, self._denied(piece))
        if self._denied_item is not None or not piece.revision.text:
            self._discard(piece)
            return
        if self._waiting and "\n" not in self._space and self._waiting[-1].sentence is not piece.sentence:
            self._space = "" if self._waiting[-1].revision.text[-1:] in ("", " ") else self._space
        self._release()
        piece.space, self._space = self._space, ""
        self._show(piece)

    def _release(self) -> None:
        for piece in self._waiting:
            self._show(piece)
        self._waiting = []

    def _show(self, piece: _Piece) -> None:
        number, marker = piece.sentence.number, piece.marker
        if number is not None and self._items_lost[piece.level]:
            marker = marker.replace(str(number), str(number - self._items_lost[piece.level]), 1)
        place = len(self.text.strip())
        self.text += piece.space + marker
        self._record(piece, piece.revision, len(self.text.lstrip()), place)
        self.text += piece.revision.text

    def _discard(self, piece: _Piece) -> None:
        self._record(piece, Revision.nothing(), 0, len(self.text.strip()))
        if piece.marker and piece.sentence.number is not None:
            self._items_lost[piece.level] += 1
        space, self._space = self._space, piece.space
        self._widen(space)
        for waiting in self._waiting:
            waiting.has_lost_text = True

    def _record(self, piece: _Piece, revision: Revision, start: int, place: int) -> None:
        """`start` is where the revised text stands in the answer, and `place` is for the things that it lacks."""
        for (first, last), score in piece.scored.items():
            thing, said = piece.source[first:last], piece.source.strip()
            moved = revision.place(first - piece.offset, thing)
            if moved is None:
                fate: Fate = "withheld" if score < self.threshold else "omitted"
                self.claims.append(Claim(thing, place, place, score, fate, said))
            else:
                self.claims.append(Claim(thing, start + moved, start + moved + len(thing), score, "confirmed", said))

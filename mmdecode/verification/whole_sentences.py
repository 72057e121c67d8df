"""Answers that end on a whole sentence, and stop when they begin to loop."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mmdecode.utils.reasoning import END_OF_REASONING
from mmdecode.verification import sentences
from mmdecode.verification.prose import finished_part
from mmdecode.verification.sentences import Sentence

_LONG_SENTENCE = 18  # letters. One as long loops when it is said twice, and a shorter one when it is said three times
_LONGEST_PHRASE, _SHORTEST_LOOP = 100, 36  # characters. A phrase loops when it comes three times in a row
_TAIL = 128  # tokens that hold three of the longest phrases
_MAY_END_A_SENTENCE = re.compile("[.!?\n\u3002\uff01\uff1f]")
_NOT_A_LETTER = re.compile(r"[\W_]+")


class WholeSentences:
    """The `Trimmer` behind `whole_sentences=True`."""

    def settled(self, text: str) -> str:
        reasoning, answer = _apart(text)
        return (reasoning + answer[: _whole(answer, is_over=False).length]).rstrip()

    def final(self, text: str, ran_out: bool) -> str | None:
        reasoning, answer = _apart(text)
        ended = _ended(answer, ran_out)
        return None if ended is None else reasoning + ended

    def loops(self, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
        if _looping_phrase(decode(tokens[-_TAIL:])):
            return True
        has_ended = _MAY_END_A_SENTENCE.search(decode(tokens[-1:]))
        return bool(has_ended) and _whole(_apart(decode(tokens))[1], is_over=True).repeats


def _apart(text: str) -> tuple[str, str]:
    """A model that thinks aloud will say its conclusion again, so its answer is judged alone."""
    reasoning, closing, answer = text.partition(END_OF_REASONING)
    return (reasoning + closing, answer) if closing else ("", text)


def _ended(text: str, ran_out: bool) -> str | None:
    may_go_on = ran_out and text[-2:-1].isdigit()  # as "3." does in "3.5"
    whole, period = _whole(text, is_over=not may_go_on), _looping_phrase(text)
    if not (ran_out or whole.repeats or period):
        return text
    if whole.length:
        return text[: whole.length].rstrip()
    # Not even the first sentence has ended, so it is closed after its last whole phrase.
    return finished_part(_said_once(text, period) if period else text).rstrip() or None


class _Whole(NamedTuple):
    length: int  # of the sentences that have ended, without a repeat, or a heading that has nothing under it
    repeats: bool


def _whole(text: str, is_over: bool) -> _Whole:
    """Until the text `is_over`, a full stop at its end may yet turn out to be that of "3.5"."""
    said: Counter[tuple[str, str]] = Counter()
    heading, read, length = "", 0, 0
    for piece in sentences.split(text):
        read += len(piece)
        if read == len(text) and sentences.sentence_end(f"{piece} A" if is_over else piece) is None:
            break
        sentence = Sentence.parse(piece)
        gist = _NOT_A_LETTER.sub("", (sentence.label + sentence.body).lower())
        if sentence.is_heading:
            heading = gist  # under another heading, the same words are about something else
            continue
        said[heading, gist] += 1
        if gist and said[heading, gist] >= (2 if len(gist) >= _LONG_SENTENCE else 3):
            return _Whole(length, repeats=True)
        length = read
    return _Whole(length, repeats=False)


def _looping_phrase(text: str) -> int:
    """The length of the phrase that `text` ends by repeating, or 0."""
    text = text.rstrip()
    for period in range(1, min(_LONGEST_PHRASE, len(text) // 3) + 1):
        tail = text[-max(3 * period, _SHORTEST_LOOP) :]
        if len(tail) >= _SHORTEST_LOOP and tail[period:] == tail[:-period] and any(map(str.isalpha, tail)):
            return period
    return 0


def _said_once(text: str, period: int) -> str:
    end = len(text)
    while end > period and text[end - 1] == text[end - 1 - period]:
        end -= 1
    return text[:end]

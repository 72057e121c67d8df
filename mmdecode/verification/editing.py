"""Taking a thing out of a clause, with as few other words as grammar allows."""

import re
from collections.abc import Container
from itertools import pairwise

from mmdecode.verification.clauses import (
    MIXTURES,
    Words,
    cut_before,
    has_verb,
    inserted,
    is_complete,
    may_share_a_noun,
    stands_alone,
)
from mmdecode.verification.words import Tag, Word, vocabulary

# Lists are found by a pattern over one letter per word.
_LETTERS = {Tag.DETERMINER: "D", Tag.ADJECTIVE: "J", Tag.ADVERB: "R", Tag.NOUN: "N", Tag.NAME: "N"}
_OWN_LETTERS = {"of": "o", ",": ",", "and": "&", "or": "&"}
_PHRASE = r"D*(?:R?J(?:,?&|,)?)*N+"
_ITEM = re.compile(rf"{_PHRASE}(?:(?:o|(?=D)){_PHRASE})*+")
_LIST = re.compile(rf"{_ITEM.pattern}(?:,{_ITEM.pattern})*,?&{_ITEM.pattern}")
_NEEDS_SEVERAL = vocabulary("between both either neither are were variety")
_TAKE_A_LIST = vocabulary("with including as like by")
_OPENS_AN_ASIDE = (Tag.PREPOSITION, Tag.PARTICIPLE, Tag.SUBORDINATOR, Tag.ADVERB)
_EMPHASIS = re.compile(r"[*_]*")


def without(clause: Words, unwanted: Container[int], is_fragment: bool) -> Words:
    """The clause without the words that start at the `unwanted` characters. It may be left with none."""
    while (at := next((at for at, word in enumerate(clause) if word.start in unwanted), None)) is not None:
        clause = (
            _without_item(clause, at, is_fragment)
            or _without_aside(clause, at)
            or cut_before(clause, at, is_fragment)
            or _without_predicate(clause, at)
        )
    return clause


def written(sentence: str, words: Words) -> tuple[str, dict[int, int]]:
    """Some of a sentence's words as text, and for each one's old start its new one."""
    parts = [_as_written(sentence, word) for word in words]
    marks = "".join(gap + spelling for gap, spelling in parts)
    if marks.count("**") % 2 or marks.count("*") % 2:  # the cut went through an emphasis
        parts = [(gap.rstrip("*"), spelling.rstrip("*")) for gap, spelling in parts]
    text, starts = "", {}
    for word, (gap, spelling) in zip(words, parts, strict=True):
        text += gap if text else gap.lstrip()
        starts[word.start] = len(text)
        text += spelling
    first = next(iter(starts.values()), 0)
    if words and words[0].start > 0 and sentence.lstrip("*_")[:1].isupper():
        text = text[:first] + text[first].title()[0] + text[first + 1 :]
    return text, starts


def _as_written(sentence: str, word: Word) -> tuple[str, str]:
    """The space before a word, and the word. Marks of emphasis stay with the word that they touch."""
    if word.start < 0:
        return "" if word.tag is Tag.MARK else " ", word.text
    before = sentence[: word.start]
    bare = before.rstrip("*_")
    space = bare[len(bare.rstrip()) :]
    opening = before[len(bare) :] if space or not bare else ""
    closing = _EMPHASIS.match(sentence, word.end)
    assert closing is not None
    return space + opening, sentence[word.start : closing.end()]


def _without_item(words: Words, at: int, is_fragment: bool) -> Words:
    """From "a cup, a fork, and a bowl" to "a cup and a bowl"."""
    letters = "".join(_OWN_LETTERS.get(word.text) or _LETTERS.get(word.tag, "-") for word in words)
    found = next((match for match in _LIST.finditer(letters) if match.start() <= at < match.end()), None)
    if found is None:
        return []
    before, after = words[: found.start()], words[found.end() :]
    spans = [match.span() for match in _ITEM.finditer(letters, *found.span())]
    items = [words[start:stop] for start, stop in spans if not start <= at < stop]
    is_subject = not is_fragment and (not has_verb(before) or any(word.tag is Tag.VERB for word in after[:1]))
    shares_determiner = at < spans[0][1] and letters[found.start()] == "D" and _needs_determiner(items[0])
    first, last = (words[slice(*spans[place])] for place in (0, -1))
    is_doubtful = may_share_a_noun(first, last) or (at < spans[0][1] and _may_begin_no_list(before, first, items))
    if is_subject or is_doubtful or shares_determiner or (len(items) == 1 and _needs_several(before, items[0])):
        return []

    conjunction = words[spans[-1][0] - 1].text
    if len(items) == 1 and conjunction == "and" and any(word.text == "," for word in before[-1:]):
        before = [*before[:-1], inserted("and")]  # the list began earlier, with items of another form
    kept = [*before, *_listed(items, conjunction)]
    may_disagree = len(items) == 1 and any(word.tag is Tag.SUBORDINATOR or word.text == "both" for word in after[:2])
    if at < spans[-1][0] and not may_disagree:
        return kept + after
    # What follows the last item may be about it alone.
    if any(word.text == ")" for word in after[:1]):
        kept.append(inserted(")"))
    brackets = [word.text for word in kept if word.text in "()"]
    return kept if stands_alone(kept, is_fragment) and len(brackets) % 2 == 0 else []


def _may_begin_no_list(before: Words, first: Words, others: list[Words]) -> bool:
    """Whether the other items may not fit into the place of the first."""
    governor = before[-1] if before else inserted(",")
    if governor.tag is Tag.PREPOSITION:  # "their feet on the board and their arms raised"
        fits = governor.text in _TAKE_A_LIST
    elif governor.tag is Tag.PARTICIPLE:  # "with sliced apples and sugar"
        fits = not any(word.tag is Tag.PREPOSITION for word in before[-2:])
    else:  # "there is a cup and two forks"
        fits = governor.text not in ("is", "was") or not others[0][-1].is_plural
    may_hold_the_others = any(word.text == "of" and second.tag is Tag.DETERMINER for word, second in pairwise(first))
    return may_hold_the_others or not fits  # "a poster of a lion and a zebra"


def _needs_determiner(item: Words) -> bool:
    return item[0].tag is not Tag.DETERMINER and not item[-1].is_plural


def _needs_several(before: Words, item: Words) -> bool:
    if any(word.text in MIXTURES for word in (*before[-2:], *item)):
        return True
    governors = {word.text for word in before[-2:]} & _NEEDS_SEVERAL
    return bool(governors & {"both", "either", "neither"}) or (bool(governors) and not item[-1].is_plural)


def _listed(items: list[Words], conjunction: str) -> Words:
    words = list(items[0])
    for number, item in enumerate(items[1:], 2):
        words += [inserted(",")] if len(items) > 2 else []
        words += [inserted(conjunction)] if number == len(items) else []
        words += item
    return words


def _without_aside(words: Words, at: int) -> Words:
    """From "On the table, there is a cup" to "there is a cup", and likewise between a subject and its verb."""
    commas = [place for place, word in enumerate(words) if word.text == ","]
    start = max((place + 1 for place in commas if place < at), default=0)
    stop = min((place for place in commas if place > at), default=len(words) - 1)
    before, after = words[: max(0, start - 1)], words[stop + 1 :]
    if not after or words[start].tag not in _OPENS_AN_ASIDE or has_verb(before) or not is_complete(before + after):
        return []
    if before:
        return before + after if after[0].tag is Tag.VERB else []
    ends_the_aside = words[stop - 1].tag is Tag.NOUN
    return after if ends_the_aside and after[0].tag in (Tag.PRONOUN, Tag.DETERMINER) else []


def _without_predicate(words: Words, at: int) -> Words:
    """From "the man wears a hat and is holding a cup" to "the man is holding a cup"."""
    verbs = [place for place, word in enumerate(words) if word.tag is Tag.VERB]
    second = next((place for place in verbs if place > at and words[place - 1].text == "and"), None)
    if second is None or verbs[0] > at or any(word.tag is Tag.SUBORDINATOR for word in words[:second]):
        return []
    subject = words[: verbs[0]]
    return subject + words[second:] if subject and subject[-1].text != "there" else []

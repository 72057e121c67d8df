"""A sentence's clauses, and the places at which one can end early and still be a sentence."""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from mmdecode.verification.things import is_concrete
from mmdecode.verification.words import ARTICLES, Tag, Word, vocabulary

Words = list[Word]

STARTS_A_PHRASE = (Tag.DETERMINER, Tag.ADJECTIVE, Tag.NOUN, Tag.NAME)
_JOINS_CLAUSES = vocabulary("and but yet while whereas ;")
_COMPLETES_A_NOUN = vocabulary("of than as per")  # "a cup of", "the same as"
_BEFORE_A_PREPOSITION = vocabulary("next close adjacent due such similar along")
MIXTURES = vocabulary("mix mixture combination blend")
_PAIRS = {"between": "and", "both": "and", "either": "or", "neither": "nor", "ranging": "to", "(": ")"}
_PAIRS |= dict.fromkeys(MIXTURES, "and")
_OPENING_QUOTES = vocabulary('" \u201c')  # a whole quotation is one word
_PICK_ONE_OUT = ARTICLES - {"a", "an", "the"} | vocabulary("one another some both each several")


def clauses(words: Words) -> Iterator[tuple[Words, Words]]:
    """Each clause that could stand alone, after the words that join it to the one before."""
    joint: Words = []
    start = 0
    for at, word in enumerate(words):
        follows_a_comma = at > 0 and words[at - 1].text == ","
        stop = at - 1 if follows_a_comma else at
        if word.text in _JOINS_CLAUSES and is_complete(words[start:stop]) and _opens_a_clause(words[at + 1 :]):
            yield joint, words[start:stop]
            joint, start = words[stop : at + 1], at + 1
    yield joint, words[start:]


def has_verb(words: Words) -> bool:
    return any(word.tag is Tag.VERB for word in words)


def is_a_fragment(words: Words) -> bool:
    """Whether it never had a verb, as "A cat on a bed". After "the", a verb has only been missed."""
    return not has_verb(words) and not any(word.text in ARTICLES - {"a", "an"} for word in words[:1])


def is_complete(words: Words) -> bool:
    """Whether the main clause, and each that was opened since, has had its verb."""
    waiting = 1
    significant = [word for word in words if word.tag is not Tag.ADVERB]
    for at, word in enumerate(significant):
        before, after = significant[at - 1 : at], significant[at + 1 : at + 2]
        if word.tag is Tag.SUBORDINATOR and not any(own.tag is Tag.PARTICIPLE for own in after):
            waiting += 1
        elif word.tag is Tag.VERB and not any(own.tag in (Tag.CONJUNCTION, Tag.VERB) for own in before):
            waiting = max(0, waiting - 1)
    return waiting == 0


def stands_alone(words: Words, is_fragment: bool) -> bool:
    if is_fragment:
        return bool(words) and words[0].tag is not Tag.PREPOSITION
    return is_complete(words)


def cut_before(words: Words, limit: int, is_fragment: bool) -> Words:
    """The longest beginning of a clause that stands alone and has at most `limit` words. It may have none."""
    for at in range(min(limit, len(words) - 1), 0, -1):
        kept, rest = words[:at], words[at:]
        if _is_a_seam(kept, rest) and stands_alone(kept, is_fragment) and not _is_left_open(kept, rest):
            return _with_its_list_closed(kept, rest)
    return []


def may_share_a_noun(first: Words, second: Words) -> bool:
    """Whether the words on either side of a conjunction may be like those of "a dirt or gravel road"."""
    phrase = list(takewhile(lambda word: word.tag in (Tag.ADJECTIVE, Tag.NOUN), second))
    has_article = any(word.text in ("a", "an") for word in first[-2:-1])
    return has_article and len(phrase) > 1 and not phrase[-1].is_plural


def inserted(text: str) -> Word:
    return Word(text, -1, -1, Tag.CONJUNCTION if text.isalpha() else Tag.MARK)


def _opens_a_clause(words: Words) -> bool:
    if not words or words[0].tag not in (*STARTS_A_PHRASE, Tag.PRONOUN):
        return False
    ends = (Tag.VERB, Tag.SUBORDINATOR, Tag.MARK)
    return next((word.tag for word in words if word.tag in ends), None) is Tag.VERB


def _is_a_seam(kept: Words, rest: Words) -> bool:
    """Whether `rest` only adds to a phrase that is finished."""
    last, first = kept[-1], rest[0]
    if first.tag is Tag.CONJUNCTION and may_share_a_noun(kept, rest[1:]):
        return False
    if first.text in (",", ";", "(") or first.tag is Tag.CONJUNCTION:
        return last.tag in (Tag.NOUN, Tag.NAME, Tag.QUOTATION) or last.text in ("it", "them") or _ends_a_predicate(kept)
    if last.tag is not Tag.NOUN or not is_concrete(last) or _awaits_a_place(kept):
        return False
    if first.text.endswith("ed") and any(word.tag is Tag.NOUN for word in rest[1:2]):  # "a boat shaped cake"
        return False
    if first.tag is Tag.PREPOSITION:
        return first.text not in _COMPLETES_A_NOUN
    return first.tag in (Tag.PARTICIPLE, Tag.SUBORDINATOR) or first.text in {*_BEFORE_A_PREPOSITION, "visible"}


def _ends_a_predicate(words: Words) -> bool:
    """As "the wall is smooth and white" does, and "the wall has a smooth" does not."""
    inside = (Tag.ADJECTIVE, Tag.ADVERB, Tag.CONJUNCTION, Tag.MARK)
    governor = next((word for word in reversed(words) if word.tag not in inside), None)
    return words[-1].tag is Tag.ADJECTIVE and governor is not None and governor.text in ("is", "are", "be")


def _awaits_a_place(words: Words) -> bool:
    """As "with its head" does, which says nothing without "on a pillow"."""
    phrase = [word.text for word in words if word.tag not in (Tag.NOUN, Tag.ADJECTIVE)][-3:]
    if phrase == [",", "with", "the"]:
        return True
    return bool(phrase) and phrase[-1] in _PICK_ONE_OUT and not {"with", "has", "have"}.isdisjoint(phrase)


def _is_left_open(kept: Words, rest: Words) -> bool:
    """Whether `rest` holds something that `kept` still needs: the second of a pair, or a subject's verb."""
    texts = [word.text for word in kept]
    if any(word.text in _OPENING_QUOTES and word.start > before.end for before, word in pairwise(kept)):
        return True
    for at, text in enumerate(texts):
        is_a_quantity = text in ("both", "either") and _PAIRS[text] not in [word.text for word in rest[:1]]
        if text in _PAIRS and _PAIRS[text] not in texts[at:] and not is_a_quantity:
            return True
    openers = (Tag.VERB, Tag.SUBORDINATOR, Tag.CONJUNCTION, Tag.MARK, Tag.PRONOUN)
    return next((word.tag for word in rest if word.tag in openers), None) is Tag.VERB


def _with_its_list_closed(kept: Words, rest: Words) -> Words:
    """Cutting "a cup, a bowl, and a fork" short must leave "a cup and a bowl"."""
    goes_on = any(word.text in ("and", "or") for word in rest)
    is_cut_off = rest[0].text == "," and all(word.tag in STARTS_A_PHRASE for word in rest[1:2])
    comma = max((at for at, word in enumerate(kept[:-1]) if word.text == ","), default=0)
    item = kept[comma + 1 :]
    is_an_item = item and item[0].tag in STARTS_A_PHRASE and not {Tag.VERB, Tag.CONJUNCTION} & {own.tag for own in item}
    if comma and (goes_on or is_cut_off) and is_an_item and kept[comma - 1].tag is Tag.NOUN:
        return [*kept[:comma], inserted("and"), *item]
    return kept

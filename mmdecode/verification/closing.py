"""The last sentence, which spends the room that withholding has freed on confirmed things that the answer lacks."""

import re
from collections.abc import Iterator, Mapping, Sequence

from mmdecode.core.claims import Claim
from mmdecode.verification.review import Scored
from mmdecode.verification.words import Tag, tagged

_WITH_A_CONSONANT_SOUND = ("uni", "use", "ute", "uri", "eu", "one")
_MODIFIERS = r"(?:(?!of |and |with )[\w,-]+ ){0,2}"  # between an article and its noun


def is_named(thing: str, text: str) -> bool:
    """Whether `text` has the last word of `thing`, in the singular or the plural."""
    stem = re.escape(re.sub(r"e?s$", "", thing.lower().split()[-1]))
    return bool(re.search(rf"\b{stem}(?:e|s|es|ses)?\b", text.lower()))


def lost_phrases(claims: Sequence[Claim]) -> Iterator[tuple[str, str, float]]:
    """The article, name and score of each omitted thing."""
    for claim in claims:
        name, sentence = claim.thing.lower(), claim.sentence.lower()
        may_be_a_likeness = re.search(rf"\b(?:of|like) an? {_MODIFIERS}{re.escape(name)}", sentence)  # "a poster of a"
        if claim.fate == "omitted" and not may_be_a_likeness and not _is_a_modifier(name, sentence):
            yield _article_in(sentence, name), name, claim.score


def _is_a_modifier(name: str, sentence: str) -> bool:
    """As "dining" is in "a dining area"."""
    ends = [match.end() for match in re.finditer(re.escape(name), sentence)]
    return any(word.tag is Tag.NOUN and word.start - 1 in ends for word in tagged(sentence))


def _article_in(sentence: str, name: str) -> str:
    """Only the sentence can tell "a cup" from "grass", and "the" suits both."""
    if any(word.is_plural for word in tagged(name)[-1:]):
        return ""
    return article(name) if re.search(rf"\ban? {_MODIFIERS}{re.escape(name)}\b", sentence) else "the "


def article(name: str) -> str:
    return "an " if name[0] in "aeiou" and not name.startswith(_WITH_A_CONSONANT_SOUND) else "a "


def closing_sentence(phrases: Mapping[str, tuple[str, float]], is_first: bool) -> tuple[str, Scored]:
    """`phrases` gives each thing's article and score."""
    text, scored = "The image shows " if is_first else "The image also shows ", {}
    for number, (name, (own_article, score)) in enumerate(phrases.items(), 1):
        text += own_article
        scored[len(text), len(text) + len(name)] = score
        text += name + ("." if number == len(phrases) else " and " if number == len(phrases) - 1 else ", ")
    return text, scored

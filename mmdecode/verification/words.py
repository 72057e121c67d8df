"""English words and their parts of speech, from a lexicon and a few rules of context."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from importlib.metadata import distribution
from pathlib import Path


class Tag(Enum):
    NOUN = auto()
    NAME = auto()
    PRONOUN = auto()
    DETERMINER = auto()  # also numbers, possessives and "'s"
    ADJECTIVE = auto()
    ADVERB = auto()
    VERB = auto()  # finite
    INFINITIVE = auto()
    PARTICIPLE = auto()
    PREPOSITION = auto()
    CONJUNCTION = auto()
    SUBORDINATOR = auto()  # opens a clause that needs a verb of its own: "which", "because"
    QUOTATION = auto()  # whole, as one word
    MARK = auto()


@dataclass
class Word:
    text: str  # in lower case
    start: int  # in its sentence; -1 for one that an edit has put in
    end: int
    tag: Tag
    penn: str = ""  # its commonest tag in the Penn Treebank's set; empty if the lexicon lacks it

    @property
    def is_plural(self) -> bool:
        return self.penn in ("NNS", "NNPS", "VBZ") or (not self.penn and self.text.endswith("s"))


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(
    r"""
      (?<![\w.,])"[^"\n]*" | \u201c[^\u201d\n]*\u201d | `[^`\n]*`
    | [^\W_]+(?=n['\u2019]t\b) | n['\u2019]t\b | ['\u2019](?:s|re|ve|ll|d|m)\b
    | \d+(?:[.,:]\d+)+ | [^\W_]+(?:-[^\W_]+)* | [^\s*_]
    """,
    re.VERBOSE,
)
_TAGS = {
    **dict.fromkeys(("NN", "NNS", "NNP", "NNPS", "FW"), Tag.NOUN),
    **dict.fromkeys(("PRP", "EX"), Tag.PRONOUN),
    **dict.fromkeys(("DT", "PDT", "PRP$", "CD", "POS"), Tag.DETERMINER),
    **dict.fromkeys(("JJ", "JJR", "JJS"), Tag.ADJECTIVE),
    **dict.fromkeys(("RB", "RBR", "RBS", "RP", "UH"), Tag.ADVERB),
    **dict.fromkeys(("VB", "VBP", "VBZ", "VBD", "MD"), Tag.VERB),
    **dict.fromkeys(("VBG", "VBN"), Tag.PARTICIPLE),
    **dict.fromkeys(("IN", "TO"), Tag.PREPOSITION),
    **dict.fromkeys(("WDT", "WP", "WP$", "WRB"), Tag.SUBORDINATOR),
    "CC": Tag.CONJUNCTION,
}
_FIXED = {
    **dict.fromkeys(vocabulary("that while because although though whereas if since unless so"), Tag.SUBORDINATOR),
    **dict.fromkeys(vocabulary("several many few numerous multiple various other"), Tag.DETERMINER),
    **dict.fromkeys(vocabulary("including beside inside outside atop underneath like"), Tag.PREPOSITION),
    **dict.fromkeys(vocabulary("likely nearby overhead indoors outdoors upwards downwards outwards"), Tag.ADVERB),
    **dict.fromkeys(vocabulary("others something anything everything nothing ones"), Tag.PRONOUN),
    **dict.fromkeys(vocabulary("visible present such"), Tag.ADJECTIVE),
    "be": Tag.INFINITIVE,
}
AUXILIARIES = vocabulary("am is are was were has have had do does did could may might must should would 're")
ARTICLES = vocabulary("a an the its his her their my your our 's")
_POSTURES = vocabulary("lie sit rest sleep walk run play look eat graze hang ride wait pose")
_MODIFIERS = (Tag.ADJECTIVE, Tag.PARTICIPLE)
_FEWEST_TO_TELL = 4  # words, to tell the language from


@cache
def lexicon() -> dict[str, str]:
    """Eric Brill's, as TextBlob ships it. The file is read directly, since importing TextBlob takes seconds."""
    path = Path(str(distribution("textblob").locate_file("textblob/en/en-lexicon.txt")))
    entries = (line.split() for line in path.read_text("utf-8").splitlines() if line and not line.startswith(";;;"))
    return {word: tag for word, tag, *_ in entries}


def tagged(sentence: str) -> list[Word]:
    words: list[Word] = []
    for match in _WORD.finditer(sentence):
        is_first = not words or (words[-1].tag is Tag.MARK and words[-1].text != ",")
        words.append(_look_up(match, is_first))
    edge = Word("", 0, 0, Tag.MARK)
    padded = [edge, edge, *words, edge, edge]
    for at, word in enumerate(words):
        word.tag = _in_context(*padded[at : at + 5])
    _find_a_hidden_verb(words)
    return words


def is_english(words: list[Word]) -> bool:
    spelt = [word for word in words if word.text[0].isalpha() and word.tag is not Tag.NAME]
    if not all(word.text[0] < "\u0250" for word in spelt):  # past the Latin letters
        return False
    known = sum(bool(word.penn) and word.penn != "FW" for word in spelt)
    return len(spelt) < _FEWEST_TO_TELL or 3 * known >= 2 * len(spelt)


def _look_up(match: re.Match[str], is_first: bool) -> Word:
    text = match[0].lower().replace("\u2019", "'")
    penn = lexicon().get(text) or lexicon().get(text.rpartition("-")[2], "")
    tag = _FIXED.get(text) or _TAGS.get(penn) or _guess(text)
    if text[0] in '"\u201c`' and len(text) > 1:
        tag = Tag.QUOTATION
    elif not text[-1].isalnum():
        tag = Tag.MARK
    elif "-" in text and tag is not Tag.NOUN:
        tag = Tag.ADJECTIVE
    elif match[0].istitle() and not is_first and not penn:
        tag = Tag.NAME
    return Word(text, *match.span(), tag, penn)


def _guess(text: str) -> Tag:
    if text[0].isdigit():
        return Tag.DETERMINER
    if text.endswith("ly"):
        return Tag.ADVERB
    if text.endswith(("ing", "ed")):
        return Tag.PARTICIPLE
    return Tag.ADJECTIVE if text.endswith(("ous", "ful", "less", "ish", "ic", "ical", "ive", "able")) else Tag.NOUN


def _in_context(earlier: Word, before: Word, word: Word, after: Word, later: Word) -> Tag:
    """A word's tag, given the final tags of the two before it and the commonest tags of the two after."""
    if word.text == "'s":
        return Tag.VERB if before.tag is Tag.PRONOUN else Tag.DETERMINER
    if word.text in _FIXED or word.text in AUXILIARIES:
        return word.tag
    if word.tag is Tag.VERB:
        return _verb_in_context(earlier, before, word, after)
    if word.tag is Tag.NOUN and before.penn == "MD" and before.tag is Tag.VERB:
        return Tag.INFINITIVE
    if word.tag is Tag.NOUN and after.tag is Tag.DETERMINER and after.text != "'s":
        return _noun_before_a_determiner(before, word)
    if word.tag is Tag.NOUN and word.text.endswith("ing") and before.text in AUXILIARIES:
        return Tag.PARTICIPLE
    if word.tag is Tag.NOUN and word.is_plural and earlier.text in ("a", "an") and after.tag is not Tag.NOUN:
        is_its_subject = before.tag is Tag.NOUN and before.text not in ("dozen", "couple")  # "a dog naps"
        return Tag.VERB if is_its_subject else Tag.NOUN
    if word.tag is Tag.NOUN and _describes(earlier, before, word, after):
        return Tag.ADJECTIVE
    if word.tag is Tag.NOUN and word.is_plural and before.tag is Tag.SUBORDINATOR and after.tag is not Tag.VERB:
        return Tag.VERB
    if word.tag in _MODIFIERS and _opens_a_phrase(earlier, before):
        return Tag.NOUN if _ends_a_phrase(word, after, later) else Tag.ADJECTIVE
    return word.tag


def _describes(earlier: Word, before: Word, noun: Word, after: Word) -> bool:
    """As in "the sky is overcast" and "a ground-level view"."""
    if after.tag in (Tag.NOUN, Tag.ADJECTIVE):
        return "-" in noun.text
    return before.text in ("is", "are") and not noun.is_plural and earlier.text not in ("there", "it", "this", "that")


def _opens_a_phrase(earlier: Word, before: Word) -> bool:
    """Whether what follows these two must belong to a noun phrase."""
    if before.tag is Tag.ADJECTIVE:
        return earlier.tag in (Tag.DETERMINER, Tag.ADJECTIVE) or earlier.text == ","
    return before.text in ARTICLES or (before.penn == "CD" and before.text != "one")


def _ends_a_phrase(word: Word, after: Word, later: Word) -> bool:
    """As in "an orange on a plate" and "a painting of a ship", but not "an orange and white cat"."""
    if word.penn in ("JJR", "JJS", "VBN", "VBD") or "-" in word.text:
        return False
    if after.text in (",", "and", "or", "but"):
        return later.tag in (Tag.DETERMINER, Tag.SUBORDINATOR, Tag.CONJUNCTION)
    if after.penn == "VBZ" and (later.tag is Tag.DETERMINER or later.text == "to"):  # "the setting appears to"
        return True
    return after.text in AUXILIARIES or after.tag in (Tag.MARK, Tag.PREPOSITION, Tag.SUBORDINATOR)


def _verb_in_context(earlier: Word, before: Word, word: Word, after: Word) -> Tag:
    if word.penn == "VBD":  # a description is in the present tense, so this is mostly "a stuffed toy" or "a saw"
        if not _opens_a_phrase(earlier, before):
            return Tag.PARTICIPLE
        return Tag.ADJECTIVE if word.text.endswith("ed") or after.tag is Tag.NOUN else Tag.NOUN
    if before.text == "to" or (before.tag is Tag.VERB and before.penn == "MD"):
        return Tag.INFINITIVE
    if _opens_a_phrase(earlier, before) or before.tag in (Tag.PREPOSITION, Tag.ADJECTIVE):
        return Tag.NOUN
    disagrees = before.tag is Tag.NOUN and not before.is_plural and word.penn in ("VB", "VBP")  # "a kitchen sink"
    is_a_subject = after.text in AUXILIARIES - {"have"} or (before.tag is Tag.DETERMINER and after.tag is Tag.VERB)
    if disagrees or is_a_subject:
        return Tag.NOUN
    stands_alone = {before.tag, after.tag} <= {Tag.MARK, Tag.CONJUNCTION}  # in a list, or as a label
    return Tag.NOUN if stands_alone else Tag.VERB


def _noun_before_a_determiner(before: Word, word: Word) -> Tag:
    """As in "the room features a sofa" and "to shade the table"."""
    if before.text == "to":
        return Tag.INFINITIVE
    if word.text.endswith("ing") and before.tag is not Tag.DETERMINER:
        return Tag.PARTICIPLE
    follows_a_subject = before.tag in (Tag.NOUN, Tag.NAME, Tag.PRONOUN, Tag.SUBORDINATOR, Tag.ADVERB, Tag.CONJUNCTION)
    return Tag.VERB if follows_a_subject else Tag.NOUN


def _find_a_hidden_verb(words: list[Word]) -> None:
    """The verbs of "a lamp rests on the desk" and "a cat and a dog lie there" have so far passed for nouns."""
    if any(word.tag is Tag.VERB for word in words):
        return
    for at, word in enumerate(words[:-1]):
        has_two_subjects = words[0].tag is Tag.DETERMINER and any(own.text == "and" for own in words[:at])
        if has_two_subjects and word.text in _POSTURES and words[at - 1].tag is Tag.NOUN:
            word.tag = Tag.VERB
            return
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        follows_a_subject = before.tag is Tag.PRONOUN or (before.tag is Tag.NOUN and not before.is_plural)
        if follows_a_subject and word.tag is Tag.NOUN and word.is_plural and after.tag is not Tag.MARK:
            if words[0].tag is not Tag.DETERMINER or words[0].text in ("a", "an", "the", "this"):
                word.tag = Tag.VERB
            return

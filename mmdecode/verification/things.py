"""Finding the things that a sentence says are there. Any noun can be one: no list of objects is involved."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from mmdecode.verification.words import Tag, Word, is_english, tagged, vocabulary

Span = tuple[int, int]  # characters
Finder = Callable[[str], Iterable[Span]]

# Nouns about which "does the image show any ...?" makes no sense. Each is listed in the singular.
_OF_THE_PICTURE = vocabulary(
    """image picture photo photograph scene view viewer shot frame close-up closeup background foreground midground
    backdrop setting focus focal subject composition perspective angle lighting light contrast detail element feature
    aspect content context caption analysis summary overview question answer information text word letter font"""
)
_OF_PLACE = vocabulary(
    """left right top bottom middle center centre front back rear side edge corner end base tip surface area region part
    place spot space point level height width length depth distance position direction foot half third interior exterior
    surrounding layout landscape terrain ground horizon vicinity midst row line path way rest north south east west"""
)
_OF_AMOUNT = vocabulary(
    """number couple pair group set piece bit lot variety range mix mixture array series type kind sort amount total
    bunch cluster patch layer one thing item object stuff unit example model version form majority dozen"""
)
_OF_LOOKS = vocabulary(
    """color colour shade hue tone tint pattern design style shape size scale texture finish look material accent trim
    scheme theme palette structure build grid circle square rectangle oval triangle stripe marking mark border sheen
    red green blue yellow white black gray grey brown pink purple beige tan silver gold golden dark bright navy teal
    metal wood plastic steel concrete ceramic porcelain fabric leather aluminum standard modern classic"""
)
_IDEAS = vocabulary(
    """time day daytime night morning afternoon evening moment period season year age era weather climate winter summer
    spring autumn fall atmosphere mood sense feel feeling touch air state manner purpose use role task work process
    result effect impact event idea fact case reason need care ease comfort safety warmth beauty nature life
    speed pace flight rest pose posture gesture gaze smile expression emphasis interest appeal charm character order
    support access storage service value health damage wear injury risk danger hazard energy power strength balance
    harmony peace calm joy fun leisure history culture occasion session discussion decision impression vision
    name brand term topic story message choice option method technique skill practice effort attempt break display
    source habitat breed species growth sight scenery surroundings decor setup glimpse trick sale gathering meeting
    journey adventure thrill progress flavor taste behavior demeanor status relationship privacy response pressure
    temperature capital uppercase shading blur expanse fashion architecture characteristic component someone everyone
    mid-air accident gap opening rate mode"""
)
# These come with a creature or with the outdoors, and models deny them where they are plain to see.
_TAKEN_FOR_GRANTED = vocabulary(
    """body head face eye ear nose mouth neck shoulder arm hand finger chest belly waist lap leg knee feet paw skin fur
    hair tail wing sky"""
)
_NOT_THINGS = _OF_THE_PICTURE | _OF_PLACE | _OF_AMOUNT | _OF_LOOKS | _IDEAS | _TAKEN_FOR_GRANTED
_END_A_COMPOUND = vocabulary("light lights frame frames case head top display")  # "street light", "shower head"
_ABSTRACT_ENDINGS = ("tion", "ness", "ity", "ism", "ance", "ence", "ment", "ancy", "ency", "tude", "ology")
_CONCRETE_ALL_THE_SAME = vocabulary(
    """station lotion decoration vegetation intersection harness city vanity ambulance appliance entrance fence monument
    pavement ornament instrument apartment garment condiment document cement compartment basement"""
)
_TOWARDS = vocabulary("facing faces at to toward towards into from")
_DESCRIBE = vocabulary(
    """large small big little huge tall short long wide narrow thick thin flat round low high deep old new young
    same main clear clean smooth rough soft hard sleek simple plain lush dense sparse open closed full orange
    gentle calm serene ripe fresh cute warm cold wet pale vast slight sharp bold distinct unique such"""
)
_DESCRIBING_ENDINGS = ("y", "en", "ful", "ous", "ive", "al", "ent", "ant", "ar", "ble", "ored", "ish", "er")
_NEGATIONS = vocabulary("no not n't without neither nor never lack lacks lacking absence devoid")
_ENDS_A_NEGATION = vocabulary("but although though while whereas only just except ; .")


def find_things(sentence: str) -> list[Span]:
    """The spans of an English sentence's concrete nouns, with their compounds: "cup", "coffee table", "hot dog".

    What is denied ("no clouds") or quoted is not a claim. A sentence in another language has none.
    """
    words = tagged(sentence)
    if not is_english(words):
        return []
    denied = {*_denied(words), *_the_viewpoint(words)}
    runs = (_without_vague_ends(run) for run in _noun_runs(words) if run[-1].start not in denied)
    kinds = {after.start: word.start for word, after in pairwise(words) if _names_a_kind(word)}
    return [(kinds.get(run[0].start, run[0].start), run[-1].end) for run in runs if run]


def is_concrete(word: Word) -> bool:
    forms = {word.text, *_singulars(word)}
    if forms & _CONCRETE_ALL_THE_SAME:
        return True
    return len(word.text) > 1 and not forms & _NOT_THINGS and not any(own.endswith(_ABSTRACT_ENDINGS) for own in forms)


def _names_a_kind(word: Word) -> bool:
    """Whether this word before a noun may change what that is, as in "hot dog", and is no mere "large" or "red"."""
    only_describes = word.text in _DESCRIBE | _NOT_THINGS or word.text.endswith(_DESCRIBING_ENDINGS)
    return word.tag is Tag.ADJECTIVE and word.penn not in ("JJR", "JJS") and "-" not in word.text and not only_describes


def _singulars(word: Word) -> set[str]:
    text = word.text
    if not word.is_plural:
        return set()
    return {text.removesuffix("s"), text.removesuffix("es"), text[:-3] + "y" if text.endswith("ies") else text}


def _noun_runs(words: list[Word]) -> Iterator[list[Word]]:
    run: list[Word] = []
    for word in words:
        if word.tag is Tag.NOUN:
            run.append(word)
        elif run:
            yield run
            run = []
    if run:
        yield run


def _without_vague_ends(run: list[Word]) -> list[Word]:
    """A "metal fence design" is about a fence."""
    concrete = [at for at, word in enumerate(run) if is_concrete(word)]
    if not concrete:
        return []
    return run[concrete[0] :] if run[-1].text in _END_A_COMPOUND else run[concrete[0] : concrete[-1] + 1]


def _denied(words: list[Word]) -> Iterator[int]:
    """The starts of the words under a negation."""
    is_denied = False
    edge = Word("", 0, 0, Tag.MARK)
    for before, word, after in zip([edge, *words], words, [*words[1:], edge], strict=False):
        if word.text in _NEGATIONS:
            is_denied = after.text not in (",", "only")
        elif _ends_a_negation(before, word, after):
            is_denied = False
        if is_denied:
            yield word.start


def _ends_a_negation(before: Word, word: Word, after: Word) -> bool:
    """It covers "no cups, forks or bowls" and "not lying on a bed", but only the shirt of "no shirt on a horse"."""
    if word.text in _ENDS_A_NEGATION or word.tag in (Tag.VERB, Tag.SUBORDINATOR):
        return True
    if word.tag in (Tag.PREPOSITION, Tag.PARTICIPLE):
        return word.text != "of" and before.tag is not Tag.PARTICIPLE and before.text not in _NEGATIONS
    if word.text == ",":
        return after.tag not in (Tag.NOUN, Tag.ADJECTIVE) and after.text not in ("or", "nor")
    return word.text == "and" and after.tag is Tag.DETERMINER


def _the_viewpoint(words: list[Word]) -> Iterator[int]:
    """The camera that someone faces is not in the picture."""
    for first, second, word in zip(words, words[1:], words[2:], strict=False):
        if first.text in _TOWARDS and (second.text, word.text) == ("the", "camera"):
            yield word.start

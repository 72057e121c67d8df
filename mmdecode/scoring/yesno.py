"""Reading yes or no out of an answer: as a person would, or as one of the published scorers does."""

import re
from collections.abc import Callable

from mmdecode.errors import unknown
from mmdecode.utils.reasoning import without_reasoning

# (answer, question, label) -> True for yes, False for no, None for neither
Parser = Callable[[str, str, bool], bool | None]

_WORDS = {
    **dict.fromkeys(("yes", "yeah", "yep", "yup"), True),
    **dict.fromkeys(("no", "nope"), False),
}
_ALONE = {
    **_WORDS,
    **dict.fromkeys(("y", "true", "correct", "sure", "indeed", "absolutely", "certainly", "definitely"), True),
    **dict.fromkeys(("n", "false", "incorrect"), False),
}
_LABELS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), True),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), False),
}
_VERDICT = "|".join(_WORDS)
_FILLER = re.compile(r"</?\w+>|\byes ?(?:or|and|/) ?no\b|\bno doubt\b|\bnot only\b|[*_`\"“”]")
_OPENING = re.compile(rf"\W*(?:(?:assistant|answer|a)\s*:\W*)*({_VERDICT})\b(?![-']\w| (?:idea|clue|way to)\b)")
_STATED = re.compile(rf"\b(?:answer\b[^.,:;]{{0,40}}?(?:\bis|\bbe|:)|say)\W*({_VERDICT})\b")
_BARE = re.compile(rf"\b({_VERDICT})\s*(?:[.,!;)\n]|$)")
_DOUBT = re.compile(
    r"\b(?:unsure|unclear|uncertain|unknown|maybe|perhaps|possibly|might|may|whether|sorry|no (?:idea|clue|way to))\b"
    r"|(?:\bnot|n't|\bcannot|\bunable|\bhard|\bdifficult|\bimpossible)\b(?: \w+){0,2}? "
    r"(?:sure|clear|certain|know|tell|say|determined?|answer|confirm)\b"
)
_DENIAL = re.compile(r"\b(?:no|not|none|nothing|never|neither|nobody|cannot|absent|isnt|arent|doesnt|dont)\b|n't\b")
_CLAIM = re.compile(r"\b(?:is|are|was|were|does|do|has|have|see|seen|shows?|contains?|features?|depicts?|there's)\b")
_SHORT_CLAIM = re.compile(r"\W*(?:there|it|they|he|she|i) ?(?:'s|is|are|does|do|has|have|think so)(?: one| some)?\W*")
_CLAUSE = re.compile(r"[.!;\n,]|\b(?:but|although|though|however|while)\b")
_FRAME = re.compile(
    r"\b(?:is|are|there|an?|the|this|any|in|on|of|does|do|it|image|imange|picture|photo|visible|present)\b"
)


def person(answer: str, question: str = "") -> bool | None:
    """An explicit yes or no decides. Failing that, the first clause about the question's subject does."""
    text = answer.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = _FILLER.sub(" ", without_reasoning(text))
    if (word := text.strip(" \t\r\n.!,'()[]")) in _ALONE:
        return _ALONE[word]
    if found := _OPENING.match(text) or _STATED.search(text) or _BARE.search(text):
        return _WORDS[found[1]]
    clauses = [clause for clause in _CLAUSE.split(text.rpartition("?")[2]) if clause.strip()]
    if not clauses:
        return None
    subject = _stems(_FRAME.sub(" ", question.lower().partition("?")[0]))
    about = [clause for clause in clauses if subject & _stems(clause)]
    clause = (about or [clause for clause in clauses if _DENIAL.search(clause) or _CLAIM.search(clause)] or clauses)[0]
    if _DOUBT.search(clause):
        return None
    if _DENIAL.search(clause):
        return False
    # "There is a cat" does not say whether there is a dog.
    return True if _SHORT_CLAIM.fullmatch(clause) or (_CLAIM.search(clause) and (about or not subject)) else None


def _stems(text: str) -> set[str]:
    return {word.rstrip("s").removesuffix("e").rstrip("s") for word in re.findall(r"\w{2,}", text)}


def _pope(answer: str) -> bool:
    return not {"No", "no", "not"} & set(answer.partition(".")[0].replace(",", "").split(" "))


def _opera(answer: str) -> bool:
    words = answer.replace(".", "").replace(",", "").split(" ")
    return not any(word in ("No", "no", "NO", "not") or word.endswith("n't") for word in words)


def _vlmevalkit(answer: str) -> bool | None:
    said = {"yes", "no"} & set(re.findall(r"\w+", answer.lower()))
    return "yes" in said if len(said) == 1 else None


def _mme(answer: str) -> bool | None:
    start = answer.lower()[:4]
    return True if "yes" in start else False if "no" in start else None


PARSERS: dict[str, Parser] = {
    "default": lambda answer, question, label: person(answer, question),
    "pope": lambda answer, question, label: _pope(answer),
    "llava": lambda answer, question, label: _pope(answer),
    "opera": lambda answer, question, label: _opera(answer),
    "vcd": lambda answer, question, label: label if ("yes" if label else "no") in answer.lower() else not label,
    "lmms-eval": lambda answer, question, label: {"yes": True, "no": False}.get(answer.lower().strip()),
    "vlmevalkit": lambda answer, question, label: _vlmevalkit(answer),
    "mme": lambda answer, question, label: _mme(answer),
    "amber": lambda answer, question, label: {"Yes": True, "No": False}.get(answer),
}


def parser(name: str) -> Parser:
    if name.lower() not in PARSERS:
        raise unknown("parser", name, PARSERS)
    return PARSERS[name.lower()]


def truth(label: object) -> bool | None:
    """A label as files and spreadsheets write it."""
    return _LABELS.get(str(label).strip().rstrip(".").lower())

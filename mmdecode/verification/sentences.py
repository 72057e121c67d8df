"""Where a sentence ends, in text that is still being written, and what Markdown puts around it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_CLOSERS = "\"'\u201d\u2019)\\]*_"
_STOP = rf"[.!?]+[{_CLOSERS}]*"
# A full stop is known to end a sentence only once the next has begun: "3.5", "e.g. this".
_END = re.compile(rf"{_STOP}(?=[^\S\n]+(?P<next>\S))|[\u3002\uff01\uff1f]|(?<=\S)(?=[^\S\n]*\n)")
# An inch mark opens none, and one that has gone on for this long is taken to lack its end.
_OPEN_QUOTATION = re.compile(r'(?:(?<![^\s(\[*:])"[^"]{0,200}|\u201c[^\u201d]{0,200})$')
_NO_END = re.compile(r"(?:^[\s#*]*\d+|\b(?:Mr|Mrs|Ms|Dr|St|Mt|No|vs|approx|e\.g|i\.e|[A-Z]))\.$")
_WHOLE = re.compile(rf"(?:{_STOP}|[\u3002\uff01\uff1f])$")
_PARTS = re.compile(
    r"""
    (?P<space>\s*)
    (?P<marker>(?:\#{1,6}\s+)?(?:(?P<number>\d+)[.)]\s+|[-*+\u2022]\s+)?)
    (?P<label>(?:\*\*[^*\n]+(?:\*\*:|:\*\*)\s*)?)
    (?P<body>.*?)
    (?P<trail>\s*)
    """,
    re.VERBOSE | re.DOTALL,
)


def sentence_end(text: str) -> int | None:
    """The length of the first sentence or line of `text`, if no further text can change that."""
    for match in _END.finditer(text):
        sentence = text[: match.end()]
        if text[match.end() :].lstrip(" \t\r").startswith("\n"):
            return match.end()
        goes_on = (match["next"] or "").islower() and not sentence.lstrip()[:1].islower()
        if not (goes_on or _OPEN_QUOTATION.search(sentence) or _NO_END.search(sentence)):
            return match.end()
    return None


def split(text: str) -> Iterator[str]:
    """Sentences that add up to `text`. White space goes with the sentence after it, if there is one."""
    while (end := sentence_end(text)) is not None and text[end:].strip():
        yield text[:end]
        text = text[end:]
    if text:
        yield text


@dataclass(frozen=True)
class Sentence:
    """Its five texts add up to what was written."""

    space: str
    marker: str  # of a heading or a list's item
    label: str  # "**Sink**: "
    body: str
    trail: str  # white space
    number: int | None  # in `marker`

    @classmethod
    def parse(cls, text: str) -> "Sentence":
        parts = _PARTS.fullmatch(text)
        assert parts is not None
        space, marker, label, body, trail = parts.group("space", "marker", "label", "body", "trail")
        return cls(space, marker, label, body, trail, None if parts["number"] is None else int(parts["number"][:9]))

    @property
    def is_heading(self) -> bool:
        """Whether it only announces what follows."""
        is_bold = self.body.startswith("**") and self.body.endswith("**") and not self.is_whole
        return self.marker.startswith("#") or not self.body or self.body.rstrip("*").endswith(":") or is_bold

    @property
    def is_whole(self) -> bool:
        return bool(_WHOLE.search(self.body)) and not _NO_END.fullmatch(self.body)

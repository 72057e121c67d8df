"""CHAIR's table of object words, and the rules that find them in a caption.

The official table is by Rohrbach, Hendricks, Burns, Darrell and Saenko (EMNLP 2018; BSD 2-Clause).
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import lru_cache, partial
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from mmdecode.errors import MMDecodeError, require
from mmdecode.scoring.entries import read_text
from mmdecode.scoring.words import Token, singular, tokens
from mmdecode.utils.files import atomic_write, cache_folder

COMMIT = "6e4d33c4bedf6dfcd24c61bf527f40714717be47"
URL = f"https://raw.githubusercontent.com/LisaAnne/Hallucination/{COMMIT}/data/synonyms.txt"
SHA256 = "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2"

_MAX_DOWNLOAD = 2**20
_TIMEOUT = 20

# As the official table spells them, these never match in the original scorer. Scores stay comparable without them.
_UNREACHABLE = ("  motor bike", "  cheesecake", " iPhone")
# "home plate" and "train track" belong to no class: merging them keeps their halves from counting.
_COMPOUNDS = (
    "motor bike, motor cycle, air plane, traffic light, street light, traffic signal, stop light, fire hydrant, "
    "stop sign, parking meter, suit case, sports ball, baseball bat, baseball glove, tennis racket, wine glass, "
    "hot dog, cell phone, mobile phone, teddy bear, hair drier, potted plant, laptop computer, home plate, train track"
)
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
_PAIRS = {
    **{pair: pair for pair in _COMPOUNDS.split(", ")},
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
    "wine glas": "wine glass",
}


class Synonyms:
    """One class per line: its name, then other words for it, separated by commas."""

    def __init__(self, text: str) -> None:
        entries = ([word for word in line.split(",") if word not in _UNREACHABLE] for line in text.splitlines())
        lines = [[" ".join(word.lower().split()) for word in line if word.strip()] for line in entries]
        self.classes = {word: line[0] for line in lines for word in line}
        own = {
            word: word
            for word, name in self.classes.items()
            if len(parts := word.split(" ")) == 2 and self.classes.get(parts[1]) != name
        }
        self._pairs = {**own, **_PAIRS}
        vocabulary = {*self.classes, *(word for pair in self._pairs for word in pair.split())}
        self._singular = lru_cache(2**16)(partial(singular, vocabulary=vocabulary))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Synonyms:
        """A table of your own, or the official one, which is downloaded on first use."""
        if path is None:
            return cls(official().decode())
        text = read_text(Path(path).expanduser())
        require(
            "," in text and not text.lstrip().startswith(("{", "[")),
            f"{os.fspath(path)} is not a synonym table: that has one class per line, as in 'cat, kitten, tabby'.",
        )
        return cls(text)

    def words(self, caption: str) -> list[Token]:
        """The caption's tokens: singular, and with two-word names merged."""
        words: list[Token] = []
        free = False  # whether the last word can still begin a pair
        for word, start, end in tokens(caption):
            word = self._singular(word.lower())
            if free and (merged := self._pairs.get(f"{words[-1].word} {word}")):
                words[-1], free = Token(merged, words[-1].start, end), False
            else:
                words.append(Token(word, start, end))
                free = True
        return words

    def objects(self, words: list[Token]) -> list[Token]:
        """The words that name an object, as their classes. Repeats are kept, and negation is ignored."""
        ignored = "seat" if any(token.word == "toilet" for token in words) else None
        return [
            Token(self.classes[word], start, end)
            for word, start, end in words
            if word in self.classes and word != ignored
        ]

    def named(self, name: str) -> str | None:
        """The class of a label such as "Sofa" or "dining_table"."""
        name = " ".join(name.lower().replace("_", " ").split())
        return self.classes.get(name) or self.classes.get(self._singular(name))


def official() -> bytes:
    path = cache_folder() / f"chair-synonyms-{SHA256[:12]}.txt"
    with suppress(OSError):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == SHA256:
            return content
    advice = "Fetch it another way and pass --synonyms FILE."
    try:
        with urlopen(URL, timeout=_TIMEOUT) as response:
            content = response.read(_MAX_DOWNLOAD)
    except (OSError, HTTPException) as error:
        raise MMDecodeError(f"Cannot download CHAIR's synonym table from {URL}: {error}. {advice}") from None
    require(hashlib.sha256(content).hexdigest() == SHA256, f"The file at {URL} has the wrong SHA-256. {advice}")
    # A cache that cannot be written only costs another download.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch:
            scratch.write_bytes(content)
    return content

"""What the benchmarks of captions share: a caption's photo, its length and its repeats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmdecode.errors import require
from mmdecode.scoring.benchmark import Tally, Totals, ratio
from mmdecode.scoring.entries import Entry, photo_key
from mmdecode.scoring.words import Token

GRAM = 4  # tokens in a sequence that counts as a repeat


def grams_of(words: Sequence[Token]) -> list[tuple[str, ...]]:
    return [tuple(token.word for token in words[start : start + GRAM]) for start in range(len(words) - GRAM + 1)]


def style(entry: Entry, words: Sequence[Token]) -> Tally:
    """Counts that show whether a caption scores well by saying little, or by saying it again."""
    grams = grams_of(words)
    counts: Tally = {"captions": 1, "words": len(words), "grams": len(grams), "repeats": len(grams) - len(set(grams))}
    return counts if entry.cut_off is None else {**counts, "cut_off": int(entry.cut_off)}


def style_metrics(totals: Totals) -> dict[str, Any]:
    metrics = {
        "length": ratio(totals["words"], totals["captions"]),
        "repetition": ratio(totals["repeats"], totals["grams"]),
    }
    return {**metrics, "cut_off": ratio(totals["cut_off"], totals["captions"])} if "cut_off" in totals else metrics


def with_photos(entries: Sequence[Entry]) -> list[Entry]:
    """A caption's photo is its image. A question's id is no substitute: it is often a line number."""
    for entry in entries:
        require(entry.photo, f"{entry} names no image. Name the field with --image-field.")
    return [replace(entry, photo=photo_key(entry.get("image_id")) or entry.photo) for entry in entries]


def by_photo(captions: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Each with its photo as its id. Projects word their prompts differently, so those only tell a photo's apart."""
    asked = Counter(entry.photo for entry in questions)

    def keyed(entry: Entry) -> Entry:
        return replace(entry, id=entry.photo, question=entry.question if asked[entry.photo] > 1 else "")

    return list(map(keyed, with_photos(captions))), list(map(keyed, questions))

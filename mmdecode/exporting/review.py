"""A page of photos and answers to look over, the least confident first."""

import heapq
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmdecode.errors import MMDecodeError
from mmdecode.exporting.saved_run import Line, SavedRun, as_record, where
from mmdecode.jobs.tasks import common_prompt
from mmdecode.records.run_lines import is_cut_off

LIMIT = 500  # answers on a page. Each photo takes about 25 kB
_NOT_SHOWN = "Some images are not on the page."
_PHOTOS_SHOWN = 4  # per answer


def write_review(saved: SavedRun, path: Path, limit: int) -> int:
    from mmdecode.utils.pages import template

    lines = heapq.nsmallest(limit, saved.lines(), key=_rank)
    if len(lines) < saved.size:
        saved.note(f"The page has the {len(lines):,} least confident of {saved.size:,} answers. --limit shows more.")
    if any("answer" in line and confidence(line) is None for line in lines):
        saved.note("Some answers have no confidence, and come last.")
    page = template("mmdecode.exporting", "review.html.jinja").generate(
        name=saved.path.name,
        model=saved.manifest.stored.get("model", {}).get("name"),
        shown=len(lines),
        total=saved.size,
        cards=(_card(saved, line) for line in lines),
    )
    with path.open("w", encoding="utf-8", errors="xmlcharrefreplace") as file:
        file.writelines(page)
    return len(lines)


def confidence(line: Line) -> float | None:
    """The probability of the choice that was made, or else that of a typical token."""
    with suppress(TypeError, ValueError, KeyError, OverflowError):
        if isinstance(line.get("probabilities"), Mapping):
            return float(max(line["probabilities"].values()))
        return math.exp((line.get("unforced_confidence") or line["confidence"])["mean_logprob"])
    return None


def _rank(line: Line) -> float:
    sure = confidence(line)
    return -1 if "answer" not in line else math.inf if sure is None else sure


def _card(saved: SavedRun, line: Line) -> dict[str, Any]:
    from mmdecode.utils.pages import thumbnail

    pictures: list[str | None] = [None]
    try:
        pictures = [*map(thumbnail, saved.photos(line)[:_PHOTOS_SHOWN])]
    except MMDecodeError as error:
        if "answer" in line and not any(note.startswith(_NOT_SHOWN) for note in saved.notes):
            saved.note(f"{_NOT_SHOWN} {error}")
    named = (line[name] for name in saved.settings.fields.names(as_record(line), "image"))
    claims = line.get("claims") if isinstance(line.get("claims"), list) else None
    doubted = [own for own in claims or () if isinstance(own, dict) and own.get("fate") in ("doubtful", "withheld")]
    return {
        "pictures": pictures,
        "name": next((name for name in named if isinstance(name, str)), None) or where(line),
        "question": saved.own_question(line) or common_prompt(saved.settings),
        "answer": line.get("answer"),
        "error": line.get("error"),
        "confidence": confidence(line),
        "is_cut_off": is_cut_off(line),
        "doubts": [f"{claim.get('thing')} ({claim['fate']})" for claim in doubted],
    }

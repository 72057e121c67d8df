"""Scoring a file of answers."""

from collections.abc import Sequence
from typing import Any

from mmdecode.errors import require, unknown
from mmdecode.records import Fields
from mmdecode.scoring import systems
from mmdecode.scoring.amber import Amber
from mmdecode.scoring.benchmark import Benchmark, Settings, Tally
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.clipscore import ClipScore
from mmdecode.scoring.entries import Entry, PathLike, Paths, Sources, read_answers
from mmdecode.scoring.intervals import CONFIDENCE, RESAMPLES, intervals_by_group
from mmdecode.scoring.mme import Mme
from mmdecode.scoring.pope import Pope
from mmdecode.utils.files import refusing_long_names

BENCHMARKS: dict[str, type[Benchmark]] = {"pope": Pope, "chair": Chair, "mme": Mme, "amber": Amber, "clip": ClipScore}


def lookup(name: str) -> type[Benchmark]:
    require(name != "pictures", "To compare an image generator's pictures, use compare_pictures, or compare-pictures.")
    if name.lower() not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name.lower()]


@refusing_long_names()
def score(
    benchmark: str,
    answers: Sources,
    labels: Paths = None,
    *,
    synonyms: PathLike | None = None,
    parser: str | None = None,
    images: PathLike | None = None,
    clip_model: PathLike | None = None,
    device: str | None = None,
    partial: bool = False,
    by_order: bool = False,
    id_field: str | None = None,
    image_field: str | None = None,
    prompt_field: str | None = None,
    label_field: str | None = None,
    answer_field: str | None = None,
    intervals: bool = True,
) -> dict[str, Any]:
    """Score answers on `pope`, `chair`, `mme`, `amber` or `clip`. Returns what `mmdecode score --json` prints.

    `answers` is a file, or a list of files or of records. `labels` is needed unless the records carry their own.
    A question without an answer is an error unless `partial`. Rates are fractions; `groups` holds the scores of
    each variant, subtask or dimension, and `notes` whatever was left out. `intervals` come from resampling the photos.
    If questions have several answers, `pooled` is true and `systems` scores each file or model. See docs/scoring.md.
    """
    fields = Fields(id_field, image_field, prompt_field, label_field, answer_field)
    scorer = lookup(benchmark)(
        Settings(labels, synonyms, parser, images, clip_model, device, partial, by_order, fields)
    )
    own = Fields(id_field, image_field, prompt_field, None if labels else label_field, answer_field)
    entries = scorer.label(read_answers(answers, own, partial, scorer.notes))
    tallies = scorer.tally(entries)
    scores = {"benchmark": benchmark.lower(), **_scores(scorer, entries, tallies, intervals)}
    if count := systems.repeated(scorer, entries):
        apart = {
            name: _scores(scorer, [entries[n] for n in places], [tallies[n] for n in places], intervals)
            for name, places in systems.split(scorer, entries).items()
        }
        scores |= {"pooled": True, "systems": apart}
        scorer.notes.append(_pooling_note(count, len(apart)))
    if intervals:
        photos = len(set(map(scorer.unit, entries)))
        unit = "photos" if all(entry.photo for entry in entries) else "answers"
        scores["bootstrap"] = {"confidence": CONFIDENCE, "resamples": RESAMPLES, "units": photos, "unit": unit}
    return {**scores, "notes": scorer.notes}


def _scores(scorer: Benchmark, entries: Sequence[Entry], tallies: Sequence[Tally], intervals: bool) -> dict[str, Any]:
    summary = scorer.summary(entries, tallies)
    return {**summary, **intervals_by_group(scorer, entries, tallies)} if intervals else summary


def _pooling_note(repeated: int, found: int) -> str:
    cause = f"{repeated:,} photos or questions have more than one answer, and the overall scores pool them."
    if found:
        return f"{cause} The {found} systems are also scored apart; compare --answers gives their paired differences."
    return f"{cause} If they come from several systems, put each in a file of its own."

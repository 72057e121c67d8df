"""Scoring a file of answers."""

from typing import Any

from mmdecode.errors import unknown
from mmdecode.records import Fields
from mmdecode.scoring.amber import Amber
from mmdecode.scoring.benchmark import Benchmark, Settings
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.clipscore import ClipScore
from mmdecode.scoring.entries import PathLike, Paths, Sources, read_answers
from mmdecode.scoring.mme import Mme
from mmdecode.scoring.pope import Pope
from mmdecode.utils.files import refusing_long_names

BENCHMARKS: dict[str, type[Benchmark]] = {"pope": Pope, "chair": Chair, "mme": Mme, "amber": Amber, "clip": ClipScore}


def lookup(name: str) -> type[Benchmark]:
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
) -> dict[str, Any]:
    """Score answers on `pope`, `chair`, `mme`, `amber` or `clip`. Returns what `mmdecode score --json` prints.

    `answers` is a file, or a list of files or of records. `labels` is needed unless the records carry their own.
    A question without an answer is an error unless `partial`. Rates are fractions; `groups` holds the scores of
    each variant, subtask or dimension, and `notes` whatever was left out. See docs/scoring.md.
    """
    fields = Fields(id_field, image_field, prompt_field, label_field, answer_field)
    scorer = lookup(benchmark)(
        Settings(labels, synonyms, parser, images, clip_model, device, partial, by_order, fields)
    )
    own = Fields(id_field, image_field, prompt_field, None if labels else label_field, answer_field)
    entries = scorer.label(read_answers(answers, own, partial, scorer.notes))
    summary = scorer.summary(entries, scorer.tally(entries))
    return {"benchmark": benchmark.lower(), **summary, "notes": scorer.notes}

"""`fit_probe`: a logistic regression on the first token's logits, from labelled questions."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.last_start import LastStart
from mmdecode.jobs.manifest import Manifest
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.records import Fields, Record, read_records
from mmdecode.records.fields import unnamed_field
from mmdecode.scoring import yesno
from mmdecode.utils.files import refusing_long_names

if TYPE_CHECKING:
    from mmdecode.api.specs import Methods
    from mmdecode.api.vlm import VLM
    from mmdecode.hallucination.probe_file import FittedProbe

MOST_RECORDS = 10_000  # each one's logits are held in memory

_OF_A_RUN = ("prompt", "prompt_template", "system", "max_side", "image_field", "prompt_field")
_OPTIONS = {*_OF_A_RUN, "images", "batch_size", "seed", "progress", "revision", "device", "dtype"}
_OPTIONS |= {"fast", "encoder_precision", "decoder_precision"}


@refusing_long_names()
def fit_probe(
    labelled: PathLike,
    output: PathLike,
    *,
    model: PathLike | VLM | None = None,
    methods: Methods = None,
    label_field: str | None = None,
    held_out: float = 0.25,
    limit: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fit a `Probe` to a file of labelled questions, or to the output of a `run` on one, and write it to `output`.

    A label is yes or no, true or false, or 1 or 0. `methods` are the dropper or interventions that the probe will be
    used with. `options` are those of `run` that load the model or shape the prompt; a run's output supplies its own
    model's name, prompts and images. It returns the accuracy and AUROC on the share `held_out` of the photos, from a
    fit that saw none of them. The stored probe is then fitted on all.
    """
    require(not (strange := sorted(options.keys() - _OPTIONS)), f"fit_probe takes no {', '.join(strange)}.")
    require(isinstance(held_out, int | float) and 0 <= held_out < 1, "held_out must be at least 0, and below 1.")
    require(find_spec("sklearn"), "Fitting needs scikit-learn. Install it with: pip install 'mmdecode[probe]'")
    given = {name: value for name, value in {**options, "model": model, "limit": limit}.items() if value is not None}
    run = _manifest_of(labelled)
    settings = Settings.of(**(given if run is None else _settings_of(run) | given))
    target = _checked_output(output, labelled)

    records = list(islice(read_records(labelled), min(limit or MOST_RECORDS + 1, MOST_RECORDS + 1)))
    require(len(records) <= MOST_RECORDS, f"A probe is fitted on at most {MOST_RECORDS:,} records. Use --limit.")
    labels = [_label(record, Fields(label=label_field)) for record in records]
    require(len(set(labels)) == 2, f"{labelled} must hold records of both classes.")
    asked = records if run is None else _at_their_sources(records, run)
    with closing(Plan(asked, settings)) as plan:
        probe = _fitted(plan, records, labels, methods, held_out)
    probe.save(target)
    return probe.about


def _manifest_of(labelled: PathLike) -> Manifest | None:
    """`None` unless the file is a run's output."""
    path = Path(labelled).expanduser()
    return manifest if path.is_file() and (manifest := Manifest(path)).stored else None


def _settings_of(run: Manifest) -> dict[str, Any]:
    """How a run asked its questions, which its lines do not say."""
    found = {name: run.stored["settings"].get(name) for name in _OF_A_RUN}
    found |= {"images": LastStart(run).images, "model": run.stored["model"].get("name")}
    return {name: value for name, value in found.items() if value}


def _at_their_sources(lines: Sequence[Record], run: Manifest) -> list[Record]:
    """A run's lines as records of the inputs that they came from, where the names of their images start."""
    start = LastStart(run)

    def moved(line: Record) -> Record:
        source, number = line.fields.get("source"), line.fields.get("line", line.line)
        return replace(line, source=str(start.resolved(source)), line=number) if isinstance(source, str) else line

    return [*map(moved, lines)]


def _checked_output(output: PathLike, labelled: PathLike) -> Path:
    target = Path(output).expanduser()
    require(not target.is_dir(), f"{output} is a folder. Name a file for the probe.")
    require(os.access(target.absolute().parent, os.W_OK), f"The folder of {output} is missing or read-only.")
    is_input = os.path.realpath(target) == os.path.realpath(os.path.expanduser(labelled))
    require(not is_input, f"{output} is the input, and would be overwritten. Choose another name.")
    return target


def _label(record: Record, fields: Fields) -> bool:
    if fields.name(record, "label") is None:
        raise unnamed_field(record, "label", "label")
    value = fields.get(record, "label")
    label = yesno.truth(value)
    if label is None:
        raise MMDecodeError(f"{record.where}: a label is yes or no, true or false, or 1 or 0, not {value!r:.40}.")
    return label


def _fitted(
    plan: Plan, records: Sequence[Record], labels: Sequence[bool], methods: Methods, held_out: float
) -> FittedProbe:
    import numpy as np
    import torch

    from mmdecode.api.specs import resolve
    from mmdecode.hallucination.probe_file import FittedProbe, fingerprint
    from mmdecode.jobs import regression
    from mmdecode.jobs.first_logits import FirstLogits, checked_keys

    settings, resolved = plan.settings, resolve(methods)
    keys = checked_keys(resolved)
    reader = FirstLogits(settings.load(), resolved, settings)
    tasks = tqdm(plan.tasks(), total=plan.size, unit="record", disable=None if settings.progress else True)
    logits, photos = reader.read(tasks, records)
    before, after = reader.frame()

    truth = np.array(labels)
    about = {
        "records": len(records),
        "photos": len(set().union(*photos)),
        "max_side": reader.call.max_side,
        "held_out": regression.held_out_scores(logits, truth, photos, held_out, settings.seed or 0),
    }
    weights, bias = regression.fit(logits, truth)
    adapter = reader.call.adapter
    identity = str(adapter.model.name_or_path), fingerprint(adapter), str(adapter.approximation)
    return FittedProbe(torch.from_numpy(weights).float(), bias, *identity, before, after, keys, about)

"""Several sets of methods on the same questions, side by side."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdecode.errors import require
from mmdecode.jobs.manifest import RESUMABLE, Manifest, describe
from mmdecode.jobs.plan import Inputs, Plan
from mmdecode.jobs.running import Variant, run_sets
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.jobs.tasks import fingerprint, jsonable, output_names
from mmdecode.records import Fields, Record
from mmdecode.scoring import benchmark as scoring
from mmdecode.scoring import report
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.comparison import Answers, analyse, with_yes_bias
from mmdecode.scoring.cutting import Cuts
from mmdecode.scoring.entries import Entry, Paths, as_question, photo_key
from mmdecode.scoring.scorers import lookup
from mmdecode.utils.files import atomic_write, refusing_long_names

if TYPE_CHECKING:
    from mmdecode.api.specs import Methods
    from mmdecode.jobs.compare_sets import Contender, Sets

VERSION = 1
GALLERY = 60

_RESULTS = "results.json"


@refusing_long_names()
def compare(
    benchmark: str,
    inputs: Inputs,
    sets: Sets,
    output: PathLike | None = None,
    *,
    methods: Methods = None,
    controls: bool = True,
    saved_only: bool = False,
    gallery: int = GALLERY,
    labels: Paths = None,
    synonyms: PathLike | None = None,
    parser: str | None = None,
    clip_model: PathLike | None = None,
    label_field: str | None = None,
    partial: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Answer `inputs` with a baseline, with each of `sets` and with their controls; score them, and write a report.

    A set is a spec such as `"vcd:alpha=0.5+fastv+temperature=1"`, a method, or a list of specs, methods and
    dictionaries of options. `sets` is a list of sets, or a dictionary that names them. `methods` go into all of them.

    `output` is the folder for the answers and the report. The same call resumes, and one with more sets runs only
    those; `saved_only` runs nothing. The other keywords are those of `run` and `score`.

    Returns what `mmdecode compare --json` prints. See `docs/scoring.md`.
    """
    given, kind = Settings.of(**settings), lookup(benchmark)
    require(given.draft_table is None, "A draft table would favour the sets that it has seen. Leave it out.")
    require(gallery >= 0, "gallery must be 0 or more.")
    fields = replace(given.fields, label=label_field)
    device = given.device if "device" in kind.takes else None
    partial = partial or given.limit is not None
    scorer = kind(scoring.Settings(labels, synonyms, parser, None, clip_model, device, partial, fields=fields))
    inputs = inputs if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    with closing(Plan(inputs, given)) as plan:
        questions = _questions(plan, replace(fields, label=None) if labels else fields)
        numbers = {id(entry.record): number for number, entry in enumerate(questions)}
        labelled = {numbers[id(entry.record)]: entry for entry in scorer.label(questions)}

        from mmdecode.api import specs
        from mmdecode.core.encoder_cache import EncoderCache
        from mmdecode.core.method import Drafter
        from mmdecode.jobs.compare_clock import Clock, whole_lines
        from mmdecode.jobs.compare_sets import contenders, greedy

        chosen = contenders(sets, specs.resolve(methods), given.options, controls)
        folder, page = _places(output, benchmark.lower(), plan, chosen[0].keys)
        if saved_only and not folder.exists():
            folder, page = _places(output, benchmark.lower(), plan, chosen[0].outlined().keys)
        _check_replaceable(page, report.SIGNATURE)
        _check_replaceable(folder / _RESULTS, b'"headline":')
        files = [folder / own.file_name(chosen[0]) for own in chosen]
        if saved_only:
            chosen, files = _saved(chosen, files, scorer.notes)
        shared = EncoderCache(given.cache_mb * 2**20)
        clocks = {file: Clock(shared, file) for file in files}
        owners = {file: chosen[files.index(file)] for file in files}  # equal sets share a file
        if saved_only:
            doubts = [_check_saved(file, own, given) for file, own in owners.items()]
        else:
            if given.draft is None and any(isinstance(method, Drafter) for own in chosen for method in own.methods):
                settings["draft"] = False  # or there would be nothing to compare that drafter with
            variants: dict[PathLike, Variant] = {}
            for file, own in owners.items():
                if file.is_file() and file.stat().st_size:  # unlike a run's, its times depend on the drafter too
                    Manifest(file).check_resumable(own.keys)
                options = {**dict.fromkeys(given.options), **own.options}
                variants[file] = Variant(own.methods, options, clocks[file], clocks[file].end_turn)
            if run_sets(inputs, variants, **settings)[0].spare:
                return {}
            doubts = [manifest.doubt for manifest in map(Manifest, owners) if manifest.stored.get("unverified")]
        scorer.notes.extend(filter(None, doubts))
        lines = [{plan.number(line.get("record")): line for line in whole_lines(file)} for file in files]
        prompt = next(plan.tasks()).prompt

    kept = _answered(scorer, labelled, lines)
    answers = [
        Answers(
            own.name,
            own.role,
            [_answer(labelled[number], found[number]) for number in kept],
            own.controls,
            clocks[file].seconds_per_record(),
            {"methods": own.specs, "options": jsonable(own.options), "answers": str(file)},
        )
        for own, found, file in zip(chosen, lines, files, strict=True)
    ]
    answers = with_yes_bias(scorer, answers) if controls else answers
    curve = {}
    if isinstance(scorer, Chair) and (source := greedy(chosen)):
        cuts = Cuts(scorer, answers[chosen.index(source)], "greedy")
        answers += cuts.controls(answers) if controls else []
        curve = {"curve": cuts.curve()}
    result = {
        "version": VERSION,
        "benchmark": benchmark.lower(),
        **analyse(scorer, answers),
        **curve,
        "failed": len({number for found in lines for number, line in found.items() if "answer" not in line}),
        "protocol": _protocol(Manifest(files[0]).stored, scorer, prompt),
        "notes": scorer.notes,
        "report": str(page),
    }
    _save(folder / _RESULTS, json.dumps(result, indent=2))
    _save(page, report.render(result, scorer, answers, gallery))
    return result


def _questions(plan: Plan, fields: Fields) -> list[Entry]:
    """The run's records as it will write them, each with the image that it found."""
    questions = {}
    if fields.label is not None:
        fields = replace(fields, label=output_names((fields.label,))[0])
    for task in plan.tasks():
        head, origin = plan.head(task.number)
        entry = as_question(Record(head, origin["source"], origin["line"]), fields)
        image = task.photos[0] if task.photos else None
        questions[task.number] = replace(entry, image=image, photo=entry.photo or photo_key(image))
    return [questions[number] for number in range(plan.size)]


def _places(output: PathLike | None, benchmark: str, plan: Plan, methods: Sequence[str]) -> tuple[Path, Path]:
    """The folder of the answers, and the report. The default folder is named for all that decides the answers."""
    if output is None:
        settings: Any = plan.settings
        model = os.fspath(settings.model) if settings.named else settings.model.model.name_or_path
        made = (model, settings.revision, settings.dtype, describe(settings, methods))
        places = [os.path.abspath(path) for path in (*plan.sources, settings.images or ".")]
        records = [plan.head(number)[0] for number in range(plan.size)]
        output = f"compare-{benchmark}-{fingerprint(made, places, records)[:8]}"
    path = Path(output).expanduser()
    if path.suffix.lower() in (".html", ".htm"):
        return path.with_name(f"{path.stem}-answers"), path
    require(path.is_dir() or not path.exists(), f"The output {path} must be a folder, or end in .html.")
    return path, path / "report.html"


def _answered(
    scorer: scoring.Benchmark, questions: Mapping[int, Entry], lines: Sequence[Mapping[Any, Mapping[str, Any]]]
) -> list[int]:
    """The questions about those photos for which every set has all its answers, so that the sets stay paired."""
    gaps = [(number, found.get(number, {})) for found in lines for number in questions]
    gaps = [(number, line) for number, line in gaps if "answer" not in line]
    broken = {scorer.unit(questions[number]) for number, _ in gaps}
    kept = [number for number in sorted(questions) if scorer.unit(questions[number]) not in broken]
    cause = next((f" The first error: {line['error']}" for _, line in gaps if "error" in line), "")
    require(kept, f"No photo has its answers from every set yet.{cause}")
    if broken:
        left = len(questions) - len(kept)
        scorer.notes.append(
            f"{left:,} of {len(questions):,} records lack an answer in some set and are left out.{cause}"
        )
    return kept


def _answer(question: Entry, line: dict[str, Any]) -> Entry:
    return replace(question, record=replace(question.record, fields=line), answer=line["answer"])


def _protocol(manifest: Mapping[str, Any], scorer: scoring.Benchmark, prompt: str) -> dict[str, Any]:
    require(manifest, "The baseline's answers have no manifest beside them.")
    settings, start = manifest["settings"], manifest["starts"][-1]
    inputs = start["inputs"]
    return {
        "model": manifest["model"],
        "inputs": ", ".join(inputs) if 0 < len(inputs) <= 5 else f"{start['records']:,} records",
        "first_prompt": prompt,
        **{key: settings.get(key) for key in ("seed", "max_new_tokens", "temperature")},
        **({"max_side": settings["max_side"]} if settings.get("max_side") else {}),
        **({"parser": scorer.settings.parser or "default"} if "parser" in scorer.takes else {}),
        **{key: start[key] for key in ("device", "batch_size", "packages")},
    }


def _check_replaceable(path: Path, signature: bytes) -> None:
    if path.exists():
        require(path.is_file(), f"{path} must be a regular file.")
        with path.open("rb") as file:
            head = file.read(1024)
        require(not head or signature in head, f"{path} exists and is not a report. Choose another output.")


def _saved(chosen: Sequence[Contender], files: Sequence[Path], notes: list[str]) -> tuple[list[Contender], list[Path]]:
    """The sets and their files, for a comparison that runs nothing. A control that was never run is left out."""
    # Version 0.1 named files by outlines, and ran only the first of the sets that have the same ones.
    heirs: dict[Path, Path] = {}
    for own, file in zip(chosen, files, strict=True):
        heirs.setdefault(file.with_name(own.outlined().file_name(chosen[0].outlined())), file)
    older = {file: old for old, file in heirs.items() if old.exists() and not file.exists()}
    found = [(own, older.get(file, file)) for own, file in zip(chosen, files, strict=True)]
    absent = [own.name for own, file in found if own.role == "control" and not file.exists()]
    notes.extend(f"The control {name!r} has no saved answers and is left out." for name in absent)
    found = [(own, file) for own, file in found if own.name not in absent]
    for own, _ in found:
        own.controls = [name for name in own.controls if name not in absent]
    return [own for own, _ in found], [file for _, file in found]


def _check_saved(file: Path, contender: Contender, settings: Settings) -> str | None:
    """What a run checks before it resumes. Returns why that could not be verified, if so."""
    from mmdecode.jobs.keys import Recorded

    manifest, recorded = Manifest(file), Recorded.of(contender.methods)
    seed = manifest.stored.get("settings", {}).get("seed") if settings.seed is None else settings.seed
    manifest.adopt(recorded)
    manifest.check("settings", describe(replace(settings, seed=seed, options=contender.options), recorded.keys))
    return manifest.doubt


def _save(path: Path, text: str) -> None:
    with atomic_write(path, advice=RESUMABLE) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")

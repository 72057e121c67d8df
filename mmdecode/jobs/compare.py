"""Several sets of methods, or of answers made elsewhere, on the same questions, side by side."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mmdecode.errors import require, unknown
from mmdecode.jobs import compare_files
from mmdecode.jobs.compare_files import AnswerFiles, Imported
from mmdecode.jobs.compare_output import Places
from mmdecode.jobs.manifest import describe
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.jobs.tasks import fingerprint, output_names
from mmdecode.records import Fields, Record
from mmdecode.records.reading import Inputs, items_of
from mmdecode.scoring import benchmark as scoring
from mmdecode.scoring.chair import Chair
from mmdecode.scoring.comparison import analyse, with_yes_bias
from mmdecode.scoring.cutting import Cuts
from mmdecode.scoring.entries import Entry, Paths, as_question, photo_key
from mmdecode.scoring.scorers import lookup
from mmdecode.scoring.sets import Answers
from mmdecode.utils.files import refusing_long_names

if TYPE_CHECKING:
    from mmdecode.api.specs import Methods
    from mmdecode.jobs.compare_seeds import Seeds
    from mmdecode.jobs.set_specs import Sets

VERSION = 1
GALLERY = 60

_WITHOUT_A_MODEL = ("images", "id_field", "image_field", "prompt_field", "limit", "progress", "device")


@refusing_long_names()
def compare(
    benchmark: str,
    inputs: Inputs | None = None,
    sets: Sets | None = None,
    output: PathLike | None = None,
    *,
    answers: AnswerFiles = None,
    reference: str | None = None,
    seeds: Seeds = None,
    methods: Methods = None,
    controls: bool = True,
    saved_only: bool = False,
    gallery: int = GALLERY,
    labels: Paths = None,
    synonyms: PathLike | None = None,
    parser: str | None = None,
    clip_model: PathLike | None = None,
    label_field: str | None = None,
    answer_field: str | None = None,
    partial: bool = False,
    by_order: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Answer `inputs` with a baseline, with each of `sets` and with their controls; score them, and write a report.

    A set is a spec such as `"vcd:alpha=0.5+fastv+temperature=1"`, a method, or a list of specs, methods and
    dictionaries of options. A sweep such as `"vcd:alpha={0.5,1}"` stands for several. `sets` is a list of sets, or a
    dictionary that names them. `methods` go into all of them. `seeds`, a count or a list, repeats them.

    `answers` are files made elsewhere, in a list or a dictionary that names them. Each is one more set. Without
    `sets`, only they are compared, and no model is loaded. `reference` names the set that differences are taken from.

    `output` is the folder for the answers, the tables and the report. The same call resumes, and one with more sets
    runs only those; `saved_only` runs nothing. The other keywords are those of `run` and `score`.

    Returns what `mmdecode compare --json` prints. See `docs/scoring.md`.
    """
    given, kind = Settings.of(**settings), lookup(benchmark)
    require(given.draft_table is None, "A draft table would favour the sets that it has seen. Leave it out.")
    require(gallery >= 0, "gallery must be 0 or more.")
    require(answers or not by_order, "--by-order pairs the lines of --answers with the questions, and none are given.")
    inputs = None if inputs is None else list(items_of(inputs))  # they are read more than once
    fields = replace(given.fields, label=label_field)
    scorer = kind(
        scoring.Settings(
            labels,
            synonyms,
            parser,
            images=given.images if "images" in kind.takes and not sets else None,
            clip_model=clip_model,
            device=given.device if "device" in kind.takes else None,
            partial=partial or given.limit is not None,
            by_order=by_order and not inputs and "by_order" in kind.takes,
            fields=fields,
        )
    )
    fields = replace(fields, label=None) if labels else fields
    imported = compare_files.read_imported(answers, replace(fields, answer=answer_field), partial, scorer.notes)
    job = _Job(benchmark.lower(), scorer, given, fields, imported, output, reference, partial, by_order)
    gathered: _Gathered | None
    if imported and not sets:
        _refuse_model_settings(given, seeds=seeds, methods=methods)
        gathered = job.from_files(inputs)
    else:
        require(inputs is not None, "Give the photos or questions that the model is to answer.")
        assert inputs is not None
        with closing(Plan(inputs, given)) as plan:
            gathered = job.from_model(plan, inputs, sets, methods, seeds, controls, saved_only, settings)
    return {} if gathered is None else job.conclude(gathered, controls, gallery)


@dataclass
class _Gathered:
    sets: list[Answers]  # the baseline first
    places: Places
    protocol: dict[str, Any]
    to_cut: tuple[str, str] | None  # the set whose captions are cut short, and what they are called then
    failed: set[int | None] = field(default_factory=set)  # the questions that a run has yet to answer


@dataclass
class _Job:
    benchmark: str
    scorer: scoring.Benchmark
    settings: Settings
    fields: Fields
    imported: list[Imported]
    output: PathLike | None
    reference: str | None
    partial: bool  # as it was given, whereas the scorer's follows from a limit too
    by_order: bool

    def from_files(self, inputs: Inputs | None) -> _Gathered:
        """The reference, or else the first file, is the baseline."""
        require(
            len(self.imported) > 1,
            "Give two sets of --answers or more, or add --with baseline to compare one with the model's answers.",
        )
        self._check_names([])
        self.imported.sort(key=lambda own: own.name != self.reference)
        first, limit = self.imported[0], self.settings.limit
        files = [(own.name, [*map(os.path.abspath, own.files)]) for own in self.imported]
        places = Places.of(self.output or f"compare-{self.benchmark}-{fingerprint(files, limit)[:8]}")
        places.check()
        if inputs:
            questions = self._labelled(compare_files.listed_questions(inputs, self.fields, self.settings))
            paired = self._paired(self.imported, questions)
        else:
            questions = dict(enumerate(compare_files.answered_questions(first, self.scorer, limit)))
            closed = limit is None and len(questions) == len(first.entries)
            paired = [questions, *self._paired(self.imported[1:], questions, closed)]
        kept = _answered(self.scorer, questions, [], paired)
        kept = {number: compare_files.with_photo(entry, self.settings) for number, entry in kept.items()}
        sets = [own.answers(kept, found) for own, found in zip(self.imported, paired, strict=True)]
        sets[0].role = "baseline"
        return _Gathered(sets, places, {}, (first.name, first.name))

    def from_model(
        self,
        plan: Plan,
        inputs: Inputs,
        sets: Sets | None,
        methods: Methods,
        seeds: Seeds,
        controls: bool,
        saved_only: bool,
        settings: Mapping[str, Any],
    ) -> _Gathered | None:
        """`None` in all but the first process of a run."""
        questions = self._labelled(_questions(plan, self.fields))
        paired = self._paired(self.imported, questions)

        from mmdecode.api import specs
        from mmdecode.jobs.compare_runs import Runs
        from mmdecode.jobs.compare_seeds import listed
        from mmdecode.jobs.compare_sets import contenders, greedy

        chosen = contenders(sets or (), specs.resolve(methods), self.settings.options, controls, bool(self.imported))
        self._check_names([own.name for own in chosen])
        places = self._places(plan, chosen[0].keys)
        if saved_only and not places.folder.exists():
            places = self._places(plan, chosen[0].outlined().keys)
        places.check()
        runs = Runs(plan, chosen, places.folder, listed(seeds, self.settings.seed))
        if saved_only:
            runs.open_saved(self.reference)
        elif not runs.answer(inputs, settings):
            return None
        self.scorer.notes += runs.notes
        lines = runs.read()
        kept = _answered(self.scorer, questions, lines, paired)
        imported = [own.answers(kept, found) for own, found in zip(self.imported, paired, strict=True)]
        # Controls come last.
        rows = sorted([*runs.sets(kept), *imported], key=lambda own: own.role == "control")
        source = greedy(runs.chosen)
        failed = {number for found in lines for number, line in found.items() if "answer" not in line}
        return _Gathered(rows, places, runs.protocol(), (source.name, "greedy") if source else None, failed)

    def conclude(self, gathered: _Gathered, controls: bool, gallery: int) -> dict[str, Any]:
        scorer, curve = self.scorer, {}
        sets = with_yes_bias(scorer, gathered.sets) if controls else gathered.sets
        if isinstance(scorer, Chair) and gathered.to_cut:
            name, title = gathered.to_cut
            cuts = Cuts(scorer, next(own for own in sets if own.name == name), title)
            sets = [*sets, *cuts.controls(sets)] if controls else sets
            curve = {"curve": cuts.curve()}
        parser = {"parser": scorer.settings.parser or "default"} if "parser" in scorer.takes else {}
        result = {
            "version": VERSION,
            "benchmark": self.benchmark,
            **analyse(scorer, sets, self.reference),
            **curve,
            "failed": len(gathered.failed),
            "protocol": {**gathered.protocol, **parser},
            "notes": scorer.notes,
            "report": str(gathered.places.page),
        }
        gathered.places.save(result, scorer, sets, gallery)
        return result

    def _labelled(self, questions: Sequence[Entry]) -> dict[int, Entry]:
        """Those that have a label, by their places among `questions`."""
        numbers = {id(entry.record): number for number, entry in enumerate(questions)}
        labelled = {numbers[id(entry.record)]: entry for entry in self.scorer.label(questions)}
        return dict(sorted(labelled.items()))

    def _paired(
        self, imported: Sequence[Imported], questions: Mapping[int, Entry], closed: bool = False
    ) -> list[dict[int, Entry]]:
        rules = {"partial": self.partial, "by_order": self.by_order, "closed": closed}
        return [compare_files.paired(own, self.scorer, questions, **rules) for own in imported]

    def _check_names(self, run: Sequence[str]) -> None:
        files = [own.name for own in self.imported]
        for name in files:
            require(name not in run, f"Two sets are called {name!r}. Name the file's, as in --answers theirs=FILE.")
        if self.reference is not None and self.reference not in (*run, *files):
            raise unknown("reference set", self.reference, [*run, *files])

    def _places(self, plan: Plan, methods: Sequence[str]) -> Places:
        """The default folder is named for all that decides the answers."""
        if self.output is not None:
            return Places.of(self.output)
        settings: Any = plan.settings
        model = os.fspath(settings.model) if settings.named else settings.model.model.name_or_path
        made = (model, settings.revision, settings.dtype, describe(settings, methods))
        sources = [os.path.abspath(path) for path in (*plan.sources, settings.images or ".")]
        records = [plan.head(number)[0] for number in range(plan.size)]
        return Places.of(f"compare-{self.benchmark}-{fingerprint(made, sources, records)[:8]}")


def _refuse_model_settings(given: Settings, **others: object) -> None:
    usual = Settings.of()
    values = {**vars(given), **given.options, **others}
    defaults = {**vars(usual), **usual.options}
    names = [name for name in values if name not in (*_WITHOUT_A_MODEL, "options")]
    changed = [name for name in names if values[name] != defaults.get(name)]
    require(
        not changed,
        f"A comparison of files alone runs no model, so it has no use for: {', '.join(changed)}. "
        "Add --with baseline to compare the files with the model's answers.",
    )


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


def _answered(
    scorer: scoring.Benchmark,
    questions: Mapping[int, Entry],
    lines: Sequence[Mapping[Any, Mapping[str, Any]]],
    imported: Sequence[Mapping[int, Entry]],
) -> dict[int, Entry]:
    """The questions about those photos for which every set has all its answers, so that the sets stay paired."""
    gaps = [(number, found.get(number, {})) for found in lines for number in questions]
    gaps = [(number, line) for number, line in gaps if "answer" not in line]
    gaps += [(number, {}) for found in imported for number in questions if number not in found]
    broken = {scorer.unit(questions[number]) for number, _ in gaps}
    kept = {number: entry for number, entry in questions.items() if scorer.unit(entry) not in broken}
    cause = next((f" The first error: {line['error']}" for _, line in gaps if "error" in line), "")
    require(kept, f"No photo has its answers from every set yet.{cause}")
    if broken:
        left = len(questions) - len(kept)
        scorer.notes.append(
            f"{left:,} of {len(questions):,} records lack an answer in some set and are left out.{cause}"
        )
    return kept

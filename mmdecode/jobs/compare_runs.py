"""The model's part in a comparison: answering with each set, or opening the answers that it saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Drafter
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.compare_clock import Clock
from mmdecode.jobs.compare_seeds import MOST_RUNS, Repeat, repeats
from mmdecode.jobs.compare_sets import Contender, with_own_table
from mmdecode.jobs.keys import Recorded
from mmdecode.jobs.manifest import Manifest, describe
from mmdecode.jobs.output import whole_lines
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.running import Variant, run_sets
from mmdecode.jobs.settings import PathLike
from mmdecode.records.reading import Inputs
from mmdecode.scoring.entries import Entry
from mmdecode.scoring.sets import Answers
from mmdecode.utils.plain import jsonable
from mmdecode.utils.reasoning import without_reasoning

Lines = dict[int | None, dict[str, Any]]  # by the question's number


class Runs:
    """Each set's files, one for each seed that it needs. Equal sets share them."""

    def __init__(self, plan: Plan, chosen: Sequence[Contender], folder: Path, seeds: Sequence[int]) -> None:
        self.plan, self.chosen, self.seeds = plan, list(chosen), list(seeds)
        self.notes: list[str] = []
        self._files = {own.name: folder / own.file_name(chosen[0]) for own in chosen}
        self._lines: dict[Path, Lines] = {}
        self._shared = EncoderCache(plan.settings.cache_mb * 2**20)
        count = len(self._distinct())
        require(
            not seeds or count <= MOST_RUNS,
            f"These sets, controls and seeds make {count:,} runs, and the limit is {MOST_RUNS}. Give fewer.",
        )

    def _repeats(self, contender: Contender) -> list[Repeat]:
        return repeats(contender, self._files[contender.name], self.seeds, self.plan.settings.seed)

    def _distinct(self) -> list[Repeat]:
        by_file: dict[Path, Repeat] = {}
        for own in self.chosen:
            for repeat in self._repeats(own):
                by_file.setdefault(repeat.file, repeat)
        return list(by_file.values())

    def answer(self, inputs: Inputs, settings: Mapping[str, Any]) -> bool:
        """Run what is missing. Returns whether this is the process that speaks for all."""
        given = self.plan.settings
        if given.draft is None and any(isinstance(method, Drafter) for own in self.chosen for method in own.methods):
            settings = {**settings, "draft": False}  # or there would be nothing to compare that drafter with
        variants: dict[PathLike, Variant] = {}
        for repeat in self._distinct():
            file, own = repeat.file, repeat.contender
            if file.is_file() and file.stat().st_size:  # unlike a run's, its times depend on the drafter too
                Manifest(file).check_resumable(own.keys)
            options = {**dict.fromkeys(given.options), **own.options}
            clock = Clock(self._shared, file)
            methods = own.methods if repeat.seed == given.seed else with_own_table(own.methods)
            variants[file] = Variant(methods, options, clock, clock.end_turn, repeat.seed)
        if run_sets(inputs, variants, **settings)[0].spare:
            return False
        manifests = [Manifest(repeat.file) for repeat in self._distinct()]
        self.notes += [own.doubt for own in manifests if own.doubt and own.stored.get("unverified")]
        return True

    def open_saved(self, reference: str | None) -> None:
        """In place of `answer`. A control that was never run is left out, unless it is the reference."""
        self._find_older_files()
        unsaved = {own.name: [each for each in self._repeats(own) if not each.file.exists()] for own in self.chosen}
        optional = [own.name for own in self.chosen if own.role == "control" and own.name != reference]
        absent = [name for name in optional if unsaved[name]]
        self.notes += [f"The control {name!r} has no saved answers and is left out." for name in absent]
        self.chosen = [own for own in self.chosen if own.name not in absent]
        for own in self.chosen:
            own.controls = [name for name in own.controls if name not in absent]
            if self.seeds and (lacking := unsaved[own.name]):
                raise MMDecodeError(f"{own.name!r} has no saved answers for seed {lacking[0].seed}. Run it first.")
        self.notes += filter(None, map(self._check_saved, self._distinct()))

    def _find_older_files(self) -> None:
        """Version 0.1 named files by outlines, and ran only the first of the sets that have the same ones."""
        heirs: dict[Path, Path] = {}
        for own in self.chosen:
            file = self._files[own.name]
            heirs.setdefault(file.with_name(own.outlined().file_name(self.chosen[0].outlined())), file)
        older = {file: old for old, file in heirs.items() if old.exists() and not file.exists()}
        self._files = {name: older.get(file, file) for name, file in self._files.items()}

    def _check_saved(self, repeat: Repeat) -> str | None:
        """What a run checks before it resumes. Returns why that could not be verified, if so."""
        manifest, recorded = Manifest(repeat.file), Recorded.of(repeat.contender.methods)
        seed = manifest.stored.get("settings", {}).get("seed") if repeat.seed is None else repeat.seed
        settings = replace(self.plan.settings, seed=seed, options=repeat.contender.options)
        manifest.adopt(recorded)
        manifest.check("settings", describe(settings, recorded.keys))
        return manifest.doubt

    def read(self) -> list[Lines]:
        for file in (repeat.file for repeat in self._distinct()):
            self._lines[file] = {self.plan.number(line.get("record")): line for line in whole_lines(file)}
        return list(self._lines.values())

    def sets(self, questions: Mapping[int, Entry]) -> list[Answers]:
        """The answers to `questions`, which `read` has found in every file."""
        return [self._set(own, questions) for own in self.chosen]

    def _set(self, own: Contender, questions: Mapping[int, Entry]) -> Answers:
        files = [repeat.file for repeat in self._repeats(own)]
        first, *others = (
            [_answer(question, self._lines[file][number]) for number, question in questions.items()] for file in files
        )
        times = [seconds for file in files if (seconds := Clock(self._shared, file).seconds_per_record())]
        about: dict[str, Any] = {"methods": own.specs, "options": jsonable(own.options), "answers": str(files[0])}
        if others:
            about["seed_answers"] = [*map(str, files)]
        return Answers(own.name, own.role, first, own.controls, fmean(times) if times else None, about, others)

    def protocol(self) -> dict[str, Any]:
        manifest = Manifest(self._repeats(self.chosen[0])[0].file).stored
        require(manifest, "The baseline's answers have no manifest beside them.")
        settings, start = manifest["settings"], manifest["starts"][-1]
        inputs = start["inputs"]
        return {
            "model": manifest["model"],
            "inputs": ", ".join(inputs) if 0 < len(inputs) <= 5 else f"{start['records']:,} records",
            "first_prompt": next(self.plan.tasks()).prompt,
            **{key: settings.get(key) for key in ("seed", "max_new_tokens", "temperature")},
            **({"seed": self.seeds[0], "seeds": self.seeds} if self.seeds else {}),
            **({key: settings[key] for key in ("max_side", "frames", "fps") if settings.get(key)}),
            **{key: start[key] for key in ("device", "batch_size", "packages")},
        }


def _answer(question: Entry, line: dict[str, Any]) -> Entry:
    return replace(question, record=replace(question.record, fields=line), answer=without_reasoning(line["answer"]))

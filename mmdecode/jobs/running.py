"""A batch run from start to end. Inputs and outputs are checked before torch is imported or a model is loaded."""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mmdecode.errors import require, shorten
from mmdecode.jobs.manifest import DECISIVE, FRAME_BUDGET, Manifest, describe
from mmdecode.jobs.output import Journal, Output, parts_folder
from mmdecode.jobs.plan import Plan, chunks
from mmdecode.jobs.settings import PathLike, Settings
from mmdecode.jobs.tasks import Task
from mmdecode.jobs.team import Team, join
from mmdecode.records.reading import Inputs
from mmdecode.records.run_lines import manifest_path
from mmdecode.utils.files import refusing_long_names
from mmdecode.utils.video.sampling import frame_budget, overlaid

if TYPE_CHECKING:
    from mmdecode.api.specs import Methods
    from mmdecode.api.vlm import VLM
    from mmdecode.core.encoder_cache import EncoderCache
    from mmdecode.core.method import Method
    from mmdecode.jobs.worker import Worker


@dataclass(frozen=True)
class Summary:
    """What a run did. Iterating over it reads the output's lines."""

    output: Path
    records: int
    resumed: int  # had their answers already
    failed: int  # carry `error`, and are tried again by the same command
    seconds: float  # spent on answering, without loading the model
    spare: bool = False  # true in all but the first process of a run, which speaks for them
    cut_off: int = 0  # break off for lack of tokens
    trimmed: int = 0  # were shortened by `whole_sentences`
    notes: tuple[str, ...] = ()  # what was left out of the inputs, and how to include it

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.output.open("rb") as file:
            yield from map(json.loads, file)

    def __len__(self) -> int:
        return self.records


@dataclass(frozen=True)
class Variant:
    """One output's share of `run_sets`."""

    methods: Methods = None
    options: Mapping[str, Any] = field(default_factory=dict)  # of `VLM.ask`, over those of the whole run
    memory: EncoderCache | None = None  # by default one for all
    timed: Callable[[list[Task], float], None] | None = None  # told of each turn's tasks and seconds
    seed: int | None = None  # by default the run's


def run(inputs: Inputs, output: PathLike, *, methods: Methods = None, **settings: Any) -> Summary:
    """Answer every record of `inputs`, and write one JSON line each to `output`. The same call resumes.

    `inputs` are folders of images, files of questions, dictionaries, or a dataset. `model` is a name, a folder or a
    loaded model. The other keywords are the flags of `mmdecode run`, such as `images`, `prompt`, `seed` and
    `batch_size`, and the options of `VLM.ask`. See `docs/batch-runs.md`.
    """
    return run_sets(inputs, {output: methods}, **settings)[0]


@refusing_long_names()
def run_sets(inputs: Inputs, sets: Mapping[Any, Variant | Methods], **settings: Any) -> list[Summary]:
    """`run` for several outputs, each with its own methods. They take turns, so that each photo is encoded once."""
    given = Settings.of(**settings)
    if given.draft_table is not None:
        given = replace(given, draft_table=Path(given.draft_table).expanduser().absolute())
    with ExitStack() as stack:
        plan = stack.enter_context(closing(Plan(inputs, given)))
        team = stack.enter_context(closing(join(given)))
        variants = {path: own if isinstance(own, Variant) else Variant(own) for path, own in sets.items()}
        return _Run(plan, team, variants, stack).run()


def _started_in(output: Path) -> dict[str, str]:
    """Where relative paths start, as seen from the output, so that the two can be moved together."""
    with suppress(ValueError, OSError):  # another drive, or a folder that is gone
        return {"directory": os.path.relpath(Path.cwd(), output.parent)}
    return {}


@dataclass
class _Set:
    path: Path
    variant: Variant
    settings: Settings
    methods: list[Method]
    done: bytearray = field(default_factory=bytearray)
    journal: Journal | None = None
    seconds: float = 0.0


class _Run:
    def __init__(self, plan: Plan, team: Team, sets: Mapping[PathLike, Variant], stack: ExitStack) -> None:
        self.plan, self.team, self.stack, self.settings = plan, team, stack, plan.settings
        self.outputs: list[Output] = []  # in the first process only
        self.described: list[dict[str, Any]] = []
        self.table_error: OSError | None = None
        paths = [Path(path).expanduser().resolve() for path in sets]
        table = [] if self.settings.draft_table is None else [Path(self.settings.draft_table).resolve()]
        written = [*paths, *(manifest_path(path) for path in paths if path.name), *table]
        require(len(set(written)) == len(written), "The outputs, manifests and draft table need different names.")
        team.lead(lambda: self.outputs.extend(stack.enter_context(closing(Output(path, plan))) for path in paths))

        from mmdecode.api.specs import resolve
        from mmdecode.jobs.worker import with_table

        seed, self.sets = team.lead(self._seed), []
        for path, variant in zip(paths, sets.values(), strict=True):
            options = overlaid(self.settings.options, variant.options)
            own = replace(self.settings, seed=seed if variant.seed is None else variant.seed, options=options)
            self.sets.append(_Set(path, variant, own, resolve(variant.methods)))
        if self.settings.learn:
            self._check_learning()
        for each, done in zip(self.sets, team.lead(self._check), strict=True):
            each.done, each.methods = done, with_table(each.methods, each.settings)

    def _check_learning(self) -> None:
        from mmdecode.training.online import check_learning

        require(len(self.sets) == 1, "A drafter learns in a run with one set of methods.")
        check_learning(self.sets[0].methods, self.settings.drafter_folder)

    def _seed(self) -> int:
        from mmdecode.core.noise import row_seeds

        stored = (output.manifest.stored.get("settings", {}).get("seed") for output in self.outputs)
        return row_seeds(next((seed for seed in (self.settings.seed, *stored) if seed is not None), None), 1)[0]

    def _check(self) -> list[bytearray]:
        from mmdecode.jobs.keys import Recorded

        for output, own in zip(self.outputs, self.sets, strict=True):
            manifest, recorded = output.manifest, Recorded.of(own.methods)
            self.described.append(describe(own.settings, recorded.keys))
            manifest.check_resumable(recorded.keys)
            manifest.adopt(recorded)
            manifest.check("settings", self.described[-1])
            if manifest.doubt:
                warnings.warn(manifest.doubt, stacklevel=1)
        return [output.answered() for output in self.outputs]

    def run(self) -> list[Summary]:
        from mmdecode.core.identity import keeping_keys

        with keeping_keys(method for own in self.sets for method in own.methods):
            if self.settings.backend == "ray":
                self._on_ray()
            else:
                self._here()
        summaries = self.team.lead(self._finish)
        if error := self.table_error:
            raise OSError(error.errno, f"{error.strerror} Only the draft table is lost: the answers are written.")
        return [replace(summary, spare=self.team.rank > 0) for summary in summaries]

    def _begin(self, model: Mapping[str, Any], device: str, workers: int) -> None:
        settings = self.settings
        start = {
            "inputs": self.plan.sources,
            "images": settings.images and os.fspath(settings.images),
            "records": self.plan.size,
        }
        start |= {"device": device, "workers": workers, "batch_size": settings.batch_size}
        for output, described, own in zip(self.outputs, self.described, self.sets, strict=True):
            # With neither option, the device decides how many frames are shown, and so the answers.
            is_left_open = self.plan.has_video and described.keys().isdisjoint(("frames", "fps"))
            budget = {FRAME_BUDGET: frame_budget(device)} if is_left_open else {}
            own.journal = output.begin(described, {**budget, **model}, {**start, **_started_in(own.path)})

    def _mine(self) -> Iterator[Task]:
        """This process's share of what is left. A photo's questions stay together."""
        left = (task for task in self.plan.tasks() if not all(own.done[task.number] for own in self.sets))
        group, turn = None, -1
        for task in left:
            group, turn = task.group, turn + (task.group != group)
            if turn % self.team.size == self.team.rank:
                yield task

    def _progress(self) -> tqdm[Any]:
        total = self.plan.size * len(self.sets)
        left = sum(own.done.count(0) for own in self.sets)
        if self.team.size > 1:
            total = left = sum(not own.done[task.number] for task in self._mine() for own in self.sets)
        bar = tqdm(
            desc=f"Process 1 of {self.team.size}" if self.team.size > 1 else None,
            total=total,
            initial=total - left,
            unit="record",
            smoothing=0,  # answers arrive in bursts
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not self.settings.progress or self.team.rank > 0,
        )
        return self.stack.enter_context(closing(bar))

    def _reporter(self, own: _Set, bar: tqdm[Any]) -> Callable[[int, dict[str, Any]], None]:
        def report(number: int, result: dict[str, Any]) -> None:
            assert own.journal is not None
            if "error" in result:  # another library's message may quote the whole record
                result = {**result, "error": shorten(result["error"])}
            own.journal.append(number, result)
            bar.update()

        return report

    def _here(self) -> None:
        from mmdecode.jobs.identity import identify

        settings, team = self.settings, self.team
        vlm = settings.load(team.device)
        workers = self._workers(vlm)
        team.lead(lambda: self._begin(identify(vlm, settings), str(vlm.model.device), team.size))
        parts = [self._open_part(own, vlm) for own in self.sets] if team.rank else []
        if vlm.fast_options and settings.progress and not team.rank:
            print(f"Running as: {vlm.approximation}.", file=sys.stderr)
        bar = self._progress()
        for worker in workers:
            worker.notify = partial(bar.write, file=sys.stderr)
        try:
            self._take_turns(workers, bar)
        finally:
            workers[0].save_table()
            self._end_learning(workers[0], bar)
        self.table_error = workers[0].table_error
        for part in parts:
            part.sync()
            part.close()
        bar.close()

    def _workers(self, vlm: VLM) -> list[Worker]:
        """One for each set. Several share their encoded images."""
        from mmdecode.core.encoder_cache import EncoderCache
        from mmdecode.engine.config import bytes_per_cache
        from mmdecode.jobs.worker import Worker

        memory = EncoderCache(bytes_per_cache(self.settings.cache_mb)) if len(self.sets) > 1 else None
        return [Worker(vlm, own.methods, own.settings, own.variant.memory or memory) for own in self.sets]

    def _open_part(self, own: _Set, vlm: VLM) -> Journal:
        """Every process but the first writes its answers to a file of its own, which the first gathers."""
        from mmdecode.jobs.identity import identify

        folder = parts_folder(own.path)
        require(folder.is_dir(), f"Every machine must see the output's folder, {own.path.parent}.")
        if vlm.fast_options:  # each process chooses for its own machine
            Manifest(own.path).check("model", identify(vlm, self.settings), ["approximation"])
        path = folder / f"{self.team.rank}-{os.getpid()}-{time.time_ns()}.jsonl"
        journal = own.journal = self.stack.enter_context(closing(Journal(path, self.plan)))
        return journal

    def _end_learning(self, worker: Worker, bar: tqdm[Any]) -> None:
        if (learner := worker.learner) is None or self.team.rank:
            return
        if learner.lacked_memory:
            bar.write("The drafter stopped learning for lack of memory.", file=sys.stderr)
        if self.settings.progress:
            trials = learner.adopted + learner.rejected
            outcome = f"its new weights won {learner.adopted} of {trials} trials"
            bar.write(f"The drafter learnt for {learner.seconds:.1f} s, and {outcome}.", file=sys.stderr)
        learner.save()

    def _take_turns(self, workers: Sequence[Worker], bar: tqdm[Any]) -> None:
        if len(workers) == 1 and self.sets[0].variant.timed is None:
            return self._turn(self.sets[0], workers[0], self._mine(), bar)
        for chunk in chunks(self._mine(), 2 * self.settings.batch_size):
            for own, worker in zip(self.sets, workers, strict=True):
                if left := [task for task in chunk if not own.done[task.number]]:
                    before = own.seconds
                    self._turn(own, worker, left, bar)
                    if own.variant.timed:
                        own.variant.timed(left, own.seconds - before)

    def _turn(self, own: _Set, worker: Worker, tasks: Iterable[Task], bar: tqdm[Any]) -> None:
        began = time.perf_counter()
        worker.answer(tasks, self._reporter(own, bar))
        own.seconds += time.perf_counter() - began

    def _on_ray(self) -> None:
        from mmdecode.jobs.ray_data import Pool

        require(len(self.sets) == 1, "Ray runs one set of methods at a time.")
        (own,), began = self.sets, time.perf_counter()
        if all(own.done):
            return self._begin(self.outputs[0].manifest.stored["model"], "none", 0)
        pool = self.stack.enter_context(closing(Pool(own.methods, own.settings)))
        bar = self._progress()
        report = self._reporter(own, bar)
        for model, device, results in pool.answer(self._mine()):
            if own.journal is None:
                self._begin(model, device, pool.size)
            self.outputs[0].manifest.check("model", model, DECISIVE)
            for number, result in results:
                report(number, result)
        own.seconds = time.perf_counter() - began
        self.table_error = pool.table_error
        bar.close()

    def _finish(self) -> list[Summary]:
        size, notes = self.plan.size, tuple(self.plan.notes)
        return [
            Summary(own.path, size, own.done.count(1), seconds=own.seconds, notes=notes, **asdict(output.finish()))
            for own, output in zip(self.sets, self.outputs, strict=True)
        ]

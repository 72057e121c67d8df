"""Answering tasks on one model. Every way of running, in one process or many, goes through this class."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mmdecode.api.call import Call
from mmdecode.api.inputs import CUT_OFFS, InputProcessor
from mmdecode.api.vlm import VLM
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.method import Method
from mmdecode.core.noise import derive
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.engine.config import EngineConfig, bytes_per_cache
from mmdecode.errors import MMDecodeError, is_out_of_memory, require
from mmdecode.hallucination.margin import Margin
from mmdecode.jobs.prompts import Prompts
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.speculative import NGram
from mmdecode.utils.look_ahead import Prepared
from mmdecode.utils.plain import jsonable

if TYPE_CHECKING:
    from mmdecode.training.online import OnlineLearner

Report = Callable[[int, dict[str, Any]], None]  # takes a task's number and its result
PreparedTask = Prepared[Task, tuple[Prompt, bytes]]

_OPTION_SETS = 64  # of records that bring their own
_SAVE_SECONDS = 60.0  # between saves of the draft table


def own_memory(settings: Settings) -> EncoderCache:
    """Tasks come photo by photo, so only what the current batch has touched is ever asked for again."""
    return EncoderCache(bytes_per_cache(settings.cache_mb), entries=max(64, 8 * settings.batch_size))


def record_seed(settings: Settings, task: Task) -> int:
    own = (task.options or {}).get("seed")
    return derive(settings.seed or 0, "record", task.identity) if own is None else int(own)


def image_seed(settings: Settings, content: bytes) -> int:
    """From the photos' hash, so that all questions about them see the same distortion."""
    return derive(settings.seed or 0, "photo", content)


def with_table(methods: Sequence[Method], settings: Settings) -> list[Method]:
    """`methods` with an `NGram` that holds the saved draft table, if the run has one."""
    if settings.draft_table is None:
        return list(methods)
    ngram = next((method for method in methods if isinstance(method, NGram)), None) or NGram()
    if os.path.exists(settings.draft_table) and os.path.getsize(settings.draft_table):
        ngram.table.load(settings.draft_table)
    folder = os.path.dirname(os.path.abspath(settings.draft_table))
    require(os.access(folder, os.W_OK), f"Cannot write the draft table: {folder} is missing or read-only.")
    return list(methods) if ngram in methods else [*methods, ngram]


def _learner(vlm: VLM, methods: Sequence[Method], settings: Settings) -> "OnlineLearner":
    from mmdecode.training.online import OnlineLearner  # most runs need nothing of training

    return OnlineLearner(methods, vlm.adapter, settings.drafter_folder)


class Worker:
    """Workers on one model may share a `memory`, and with it the encoded images."""

    def __init__(
        self, vlm: VLM, methods: Sequence[Method], settings: Settings, memory: EncoderCache | None = None
    ) -> None:
        for name in ("explain", "show_kept"):
            require(not settings.options.get(name), f"A run's output has no place for {name}. Use ask or ask_many.")
        self.settings = settings
        self.memory = own_memory(settings) if memory is None else memory
        config = EngineConfig(
            prefix_cache_bytes=bytes_per_cache(settings.cache_mb),
            prefix_cache_entries=4 * settings.batch_size,
            cache_answers=False,
            detokenize=False,
        )
        self.learner = _learner(vlm, methods, settings) if settings.learn else None
        self.call = Call(
            vlm.adapter if settings.progress else vlm.adapter.without_progress(),
            True,
            config,
            methods=self.learner.methods if self.learner else methods,
            draft="auto" if settings.draft is None else settings.draft,
            batch_size=settings.batch_size,
            memory=self.memory,
            **settings.options,
        )
        self.engine = self.call.engine
        self.notify: Callable[[str], None] = lambda message: None
        self.table_error: OSError | None = None  # of the latest attempt to save the draft table
        self._prompts = Prompts(self.call, self.memory)
        self._varied = lru_cache(maxsize=_OPTION_SETS)(self._vary)
        self._running: dict[int, InputProcessor] = {}  # by the task's number
        self._margin = Margin(self.call.adapter)
        self._saved = time.monotonic()

    def answer(self, tasks: Iterable[Task], report: Report) -> None:
        """Report each task once, as it finishes: with an `answer`, or with an `error` of its own."""
        scheduler = self.engine.scheduler
        batch_size = scheduler.max_requests
        with self.call.preparing(self._prepare, tasks) as prepared:
            for output in self.engine.run(self._requests(prepared, report)):
                report(output.tag, self._result(output))
                if self.learner:
                    self.learner.learn()
                if scheduler.max_requests < batch_size:
                    self.notify(f"Out of memory; going on with batches of {scheduler.max_requests}.")
                batch_size = scheduler.max_requests
                if time.monotonic() - self._saved > _SAVE_SECONDS:
                    self.save_table()
        self.engine.executor.prefix_cache.clear()  # the next tasks are about other photos

    def save_table(self) -> None:
        """A table only saves time, so failing to write it costs no answers. The owner tells of it at the end."""
        self._saved = time.monotonic()
        self.table_error = None
        if self.settings.draft_table is not None:
            ngram = next(method for method in self.call.methods if isinstance(method, NGram))
            try:
                ngram.table.save(self.settings.draft_table)
            except OSError as error:
                self.table_error = error

    def _prepare(self, task: Task) -> tuple[Prompt, bytes]:
        """Its prompt and the hash of its photos. This runs on the look-ahead thread."""
        return self._prompts.make(task.photos, task.question), self._prompts.content(task.photos)

    def _requests(self, prepared: Iterable[PreparedTask], report: Report) -> Iterator[Request]:
        for entry in prepared:
            task = entry.item
            try:
                request = self._request(entry)
            except ValueError as error:  # processors refuse odd images with these
                report(task.number, {"error": str(error), "seed": self.seed(task)})
            except (MemoryError, RuntimeError) as error:
                report(task.number, _failure(error, self.seed(task)))
            else:
                yield request

    def seed(self, task: Task) -> int:
        return record_seed(self.settings, task)

    def _vary(self, as_json: str) -> InputProcessor:
        """As in the APIs that such records are written for, a cut-off beside greedy decoding is no mistake."""
        options = json.loads(as_json)
        is_greedy = not {**self.settings.options, **options}.get("temperature", True)
        unused = dict.fromkeys(CUT_OFFS) if is_greedy else {}
        return self.call.varied({**options, **unused, "methods": self.call.methods})

    def _request(self, entry: PreparedTask) -> Request:
        task = entry.item
        prompt, content = entry.result()
        fields: dict[str, Any] = {
            "seed": self.seed(task),
            "created": entry.start_time(),
            "tag": task.number,
            "image_seed": image_seed(self.settings, content),
        }
        options = {name: value for name, value in (task.options or {}).items() if name != "seed"}
        inputs = self._varied(json.dumps(options)) if options else self.call
        if task.caption is not None:
            request = inputs.audit(prompt, task.caption, **fields)
        else:
            opens_with_it = task.yes_no and inputs.schema is None and not prompt.continues
            request = inputs.request(prompt, annotate=self._margin if opens_with_it else None, **fields)
        self._running[task.number] = inputs
        return request

    def _result(self, output: RequestOutput) -> dict[str, Any]:
        request, inputs = output.row.request, self._running.pop(output.tag)
        if output.error is not None:
            return _failure(output.error, request.seed)
        margin = {"margin": Margin.read(output.notes[0])} if output.notes else {}
        answer = inputs.answer(output)
        stats = jsonable(dict(answer.stats))
        return {"answer": answer.text, **margin, **jsonable(answer.details()), "seed": answer.seed, "stats": stats}


def _failure(error: Exception, seed: int) -> dict[str, Any]:
    """A record's line. Any error but a refusal or a lack of memory is a fault in the code, and ends the run."""
    if is_out_of_memory(error):
        return {
            "error": f"Out of memory, even alone. Try a smaller --max-side, or fewer --frames. {error}",
            "seed": seed,
        }
    if isinstance(error, MMDecodeError):
        return {"error": str(error), "seed": seed}
    raise error

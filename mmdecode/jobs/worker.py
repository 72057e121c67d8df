"""Answering tasks on one model. Every way of running, in one process or many, goes through this class."""

import gc
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api import specs
from mmdecode.api.vlm import VLM, InputProcessor
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.host import send
from mmdecode.core.method import Method
from mmdecode.core.noise import derive
from mmdecode.core.request import Choice, Request, RequestState
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.prompts import Prompts
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task, jsonable
from mmdecode.speculative import NGram

Report = Callable[[int, dict[str, Any]], None]  # takes a task's number and its result

_SAVE_SECONDS = 60.0  # between saves of the draft table


def own_memory(settings: Settings) -> EncoderCache:
    """Tasks come photo by photo, so only what the current batch has touched is ever asked for again."""
    return EncoderCache(settings.cache_mb * 2**20, entries=max(64, 8 * settings.batch_size))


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


class Margin:
    """How far the first token favours yes over no, in nats."""

    def __init__(self, adapter: VisionAdapter) -> None:
        spelt = [
            [adapter.tokenize(space + form) for form in (word, word.title(), word.upper()) for space in ("", " ")]
            for word in ("yes", "no")
        ]
        yes, no = ({ids[0] for ids in forms if len(ids) == 1} or {ids[0] for ids in forms} for forms in spelt)
        self.tokens = [send(sorted(own), adapter.device).long() for own in (yes - no, no - yes)]

    def __call__(self, choice: Choice) -> Tensor | None:
        if choice.position:
            return None
        both = torch.stack([choice.guided, choice.logits])
        return both[:, self.tokens[0]].logsumexp(1) - both[:, self.tokens[1]].logsumexp(1)

    @staticmethod
    def read(note: Tensor) -> float | None:
        """After the guides; or the model's own where a guide has ruled a word out, since JSON has no infinity."""
        return next((round(value, 4) for value in note.tolist() if math.isfinite(value)), None)


class Worker:
    """Workers on one model may share a `memory`, and with it the encoded images."""

    def __init__(
        self, vlm: VLM, methods: Sequence[Method], settings: Settings, memory: EncoderCache | None = None
    ) -> None:
        self.settings = settings
        self.memory = own_memory(settings) if memory is None else memory
        if vlm.model.dtype == torch.float32 if settings.draft is None else settings.draft:
            methods = specs.with_drafter(methods, settings.options.get("num_beams"))
        self.asking = InputProcessor(
            vlm, methods, batch_size=settings.batch_size, memory=self.memory, **settings.options
        )
        self.engine = self.asking.engine
        self.notify: Callable[[str], None] = lambda message: None
        self._prompts = Prompts(self.asking, self.memory)
        self._margin = Margin(self.asking.adapter)
        self._pattern: Request | None = None
        self._saved = time.monotonic()

    def answer(self, tasks: Iterable[Task], report: Report) -> None:
        """Report each task once, as it finishes: with an `answer`, or with an `error` of its own."""
        source, again = iter(tasks), deque[Task]()
        while True:
            flying: dict[int, Task] = {}
            try:
                for row in self.engine.run(self._requests(again, source, flying, report)):
                    report(flying.pop(row.request.tag).number, self._result(row))
                    if time.monotonic() - self._saved > _SAVE_SECONDS:
                        self.save_table()
                return
            except (MMDecodeError, MemoryError, RuntimeError) as error:
                refused, cause = isinstance(error, MMDecodeError), str(error)
                if not flying or not (refused or _out_of_memory(error)):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            if not refused:
                self._release()
            if len(flying) == 1 and (refused or self.engine.batch_size == 1):
                (task,) = flying.values()
                advice = "" if refused else "Out of memory, even alone. Try a smaller --max-side. "
                report(task.number, {"error": advice + cause, "seed": self._seed(task)})
            elif refused:
                for task in flying.values():
                    self.answer([task], report)
            else:
                self.engine.batch_size = max(1, self.engine.batch_size // 2)
                self.notify(f"Out of memory; going on with batches of {self.engine.batch_size}.")
                again.extendleft(reversed(flying.values()))

    def _requests(
        self, again: deque[Task], source: Iterator[Task], flying: dict[int, Task], report: Report
    ) -> Iterator[Request]:
        while task := again.popleft() if again else next(source, None):
            flying[task.number] = task
            try:
                request = self._request(task)
            except ValueError as error:  # processors refuse odd images with these
                report(flying.pop(task.number).number, {"error": str(error), "seed": self._seed(task)})
            else:
                yield request

    def _seed(self, task: Task) -> int:
        return derive(self.settings.seed or 0, "record", task.identity)

    def _request(self, task: Task) -> Request:
        fields: dict[str, Any] = {"created": time.perf_counter(), "seed": self._seed(task), "tag": task.number}
        prompt = self._prompts.make(task.photos, task.prompt)
        fields["image_seed"] = derive(self.settings.seed or 0, "photo", self._prompts.content(task.photos))
        # Rules that read neither prompt nor history serve every request, and are then applied to all rows at once.
        pattern = self._pattern or self.asking.request(prompt, 0)
        if pattern.rules.pure and "max_length" not in self.asking.options:
            self._pattern = pattern
        return replace(pattern, prompt=prompt, annotate=self._margin if task.yes_no else None, **fields)

    def _result(self, row: RequestState) -> dict[str, Any]:
        answer = self.asking.answer(row)
        margin = {"margin": Margin.read(row.notes[0])} if row.request.annotate else {}
        return {"answer": answer.text, **margin, "seed": answer.seed, "stats": jsonable(dict(answer.stats))}

    def _release(self) -> None:
        self.memory.clear()
        gc.collect()
        if self.asking.adapter.device.type != "cpu":
            torch.get_device_module(self.asking.adapter.device).empty_cache()

    def save_table(self) -> None:
        self._saved = time.monotonic()
        if self.settings.draft_table is not None:
            ngram = next(method for method in self.engine.methods if isinstance(method, NGram))
            ngram.table.save(self.settings.draft_table)


def _out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(part in str(error) for part in phrases)

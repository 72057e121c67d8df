"""The one thread that steps an engine. Handlers reach it only through queues, so no client can make it wait."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from mmdecode.core.outputs import RequestOutput
from mmdecode.core.request import Request, RequestId
from mmdecode.engine.engine import Engine
from mmdecode.server.errors import ApiError, logger, stopping
from mmdecode.server.metrics import Metrics
from mmdecode.utils.openmp import release_team

T = TypeVar("T")

_IDLE_SECONDS = 5.0


class Job(Generic[T]):
    """The engine's requests for one HTTP request. Each has its number among them as its `tag`.

    `watch` runs on the engine's thread, and turns an output into news for the handler, or into `None`.
    """

    def __init__(self, requests: Sequence[Request], watch: Callable[[RequestOutput], T | None]) -> None:
        self.requests = [replace(request, tag=number) for number, request in enumerate(requests)]
        self.watch = watch
        self.unfinished = len(requests)
        self.on_end: Callable[[], None] = lambda: None  # called in the handler's loop, even if it has stopped reading
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[T | ApiError | None] = asyncio.Queue()  # `max_new_tokens` bounds it

    def post(self, event: T | ApiError | None) -> None:
        """From any thread. A first `None` says that the requests are accepted."""
        self._call(partial(self._events.put_nowait, event))

    def end(self, error: ApiError | None = None) -> None:
        self.unfinished = 0
        self.post(error)
        self._call(self.on_end)

    def _call(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    async def next(self) -> T | None:
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event

    async def news(self) -> AsyncIterator[T]:
        while (event := await self.next()) is not None:
            yield event


class EngineThread:
    def __init__(self, make_engine: Callable[[], Engine], metrics: Metrics) -> None:
        self.engine = make_engine()
        self._make_engine = make_engine
        self._metrics = metrics
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._waiting: deque[tuple[Job[Any], Request]] = deque()
        self._running: dict[RequestId, Job[Any]] = {}
        self._reported = (0, 0)
        self._thread = threading.Thread(target=self._run, name="mmdecode-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    async def submit(self, job: Job[T]) -> None:
        """Returns once the engine has checked the requests, and raises what it refuses."""
        self._inbox.put(partial(self._accept, job))
        await job.next()

    def cancel(self, job: Job[T]) -> None:
        """Free whatever is left of a job, before the next pass."""
        if job.unfinished:
            self._inbox.put(partial(self._drop, job))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    # From here on, all runs on the engine's thread.

    def _run(self) -> None:
        try:
            while self._take_commands():
                self._admit()
                self._report()
                self._step()
        except Exception:
            logger.exception("The engine has failed, and could not be made anew.")
        finally:
            self._fail_all(stopping())

    def _take_commands(self) -> bool:
        """Waits while there is no work. False once it is told to end."""
        while not (self._waiting or self._running) or not self._inbox.empty():
            self._report()
            if (command := self._next_command()) is None:
                return False
            command()
        return True

    def _next_command(self) -> Callable[[], None] | None:
        with suppress(Empty):
            return self._inbox.get(timeout=_IDLE_SECONDS)
        release_team()  # a model that answers and draws has a second engine, which this one's team would slow down
        return self._inbox.get()

    def _accept(self, job: Job[Any]) -> None:
        try:
            self.engine.check(job.requests[0])  # the others differ only in their seeds
        except Exception as error:
            job.end(ApiError.of(error))
            return
        self._waiting.extend((job, request) for request in job.requests)
        job.requests = []  # their images are freed as each one ends, however slowly the reply is read
        job.post(None)

    def _admit(self) -> None:
        """An image takes a CPU a second or so. With one a step, a burst's first answers begin at once."""
        most = 1 if self.engine.adapter.device.type == "cpu" else len(self._waiting)
        room = self.engine.config.max_requests - len(self._running)
        for _ in range(min(most, room)):
            if not self._waiting:
                return
            job, request = self._waiting.popleft()
            self._metrics.queue_time.observe(time.perf_counter() - request.created)
            try:
                self._running[self.engine.add(request)] = job
            except Exception as error:
                self._fail(job, ApiError.of(error))

    def _step(self) -> None:
        try:
            outputs = self.engine.step()
        except Exception as error:
            self._replace_engine(ApiError.of(error))
            return
        for output in outputs:
            if job := self._running.get(output.id):
                self._deliver(job, output)

    def _replace_engine(self, error: ApiError) -> None:
        """A request's own error never comes out of a step, so this one has left the batch in no known state."""
        failed, self._running = set(self._running.values()), {}
        for job in failed:
            self._fail(job, error)
        self.engine = self._make_engine()

    def _deliver(self, job: Job[Any], output: RequestOutput) -> None:
        self._metrics.observe(output)
        if output.finished:
            del self._running[output.id]
            job.unfinished -= 1
        if output.error is not None:
            self._fail(job, ApiError.of(output.error))
            return
        try:
            news = job.watch(output)
        except Exception as error:
            self._fail(job, ApiError.of(error))
            return
        if news is not None:
            job.post(news)
        if not job.unfinished:
            job.end()

    def _fail(self, job: Job[Any], error: ApiError) -> None:
        self._drop(job)
        job.end(error)

    def _fail_all(self, error: ApiError) -> None:
        for job in {*self._running.values(), *(job for job, _ in self._waiting)}:
            job.end(error)

    def _drop(self, job: Job[Any]) -> None:
        running = [id for id, own in self._running.items() if own is job]
        waiting = deque(entry for entry in self._waiting if entry[0] is not job)
        for _ in range(len(running) + len(self._waiting) - len(waiting)):
            self._metrics.count_end("abort")
        for id in running:
            del self._running[id]
            self.engine.abort(id)
        self._waiting = waiting

    def _report(self) -> None:
        """By differences, since a model that answers and draws has two engines."""
        running, waiting = self._reported
        self._reported = len(self._running), len(self._waiting)
        self._metrics.running.inc(len(self._running) - running)
        self._metrics.waiting.inc(len(self._waiting) - waiting)

"""A served model: its engines, its queue, and its way of stopping."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmdecode.api.painter import Painter
from mmdecode.api.vlm import VLM
from mmdecode.errors import MMDecodeError, require
from mmdecode.server.backend import Backend
from mmdecode.server.chat import ChatBackend
from mmdecode.server.config import ServerConfig
from mmdecode.server.errors import ApiError, stopping
from mmdecode.server.metrics import Metrics
from mmdecode.server.pictures import PictureBackend
from mmdecode.server.policy import MethodPolicy
from mmdecode.utils.openmp import release_team


class Service:
    def __init__(self, model: Any, config: ServerConfig) -> None:
        require(isinstance(model, VLM | Painter), "A server takes what mm.load or mm.wrap has returned.")
        name = config.name or getattr(model.model, "name_or_path", "") or type(model.model).__name__
        self.config = config
        self.policy = MethodPolicy(name, config)
        self.metrics = Metrics(name)
        self.chats: ChatBackend | None = None
        self.pictures: PictureBackend | None = None
        self.is_stopping = False
        self._open = 0  # HTTP requests that hold a place
        self._expired = asyncio.Event()
        try:  # each backend starts a thread
            if isinstance(model, VLM):
                self.chats = ChatBackend(model, config, self.policy, self.metrics)
            if isinstance(model, Painter):
                self.pictures = PictureBackend(model, config, self.policy, self.metrics)
            for listed in self.policy.model_names:
                self._check(listed)
            if self.chats is not None:
                self.chats.warm_up()
        except BaseException:
            self.close()
            raise
        release_team()  # this thread has loaded the model, and will not run it again

    @property
    def _backends(self) -> list[Backend]:
        return [backend for backend in (self.chats, self.pictures) if backend is not None]

    def _check(self, model: str) -> None:
        """On a model that both answers and draws, a preset need only suit one of the two."""
        first, *others = self._backends
        try:
            first.check(model)
        except MMDecodeError:
            if not others or model not in self.policy.presets:
                raise
            others[0].check(model)

    def check_health(self) -> None:
        if self.is_stopping:
            raise stopping()
        if not all(backend.is_alive for backend in self._backends):
            raise ApiError(503, "The engine has failed. The server must be started again.", code="engine_dead")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the queue also bounds the memory."""
        self.check_health()
        if self._open >= self.config.batch_size + self.config.max_queue:
            raise ApiError(503, "The queue is full. Try again shortly.", code="queue_full")
        self._open += 1
        try:
            with self.metrics.open.track_inprogress():
                yield
        finally:
            self._open -= 1

    async def expiry(self) -> None:
        """Returns once the running requests have had their time to drain."""
        await self._expired.wait()

    async def drain(self) -> None:
        """Refuse new requests, and let the others finish. Those that take too long get an error."""
        self.is_stopping = True
        asyncio.get_running_loop().call_later(self.config.drain_seconds, self.expire)
        while self._open and not self._expired.is_set():
            await asyncio.sleep(0.05)

    def expire(self) -> None:
        self._expired.set()

    def close(self) -> None:
        self.is_stopping = True
        for backend in self._backends:
            backend.close()

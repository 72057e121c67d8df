"""What serving chats and serving pictures have in common."""

import asyncio
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from mmdecode.core.model import Adapter
from mmdecode.core.noise import row_seeds
from mmdecode.engine.config import EngineConfig, bytes_per_cache
from mmdecode.engine.engine import Engine
from mmdecode.server.config import ServerConfig
from mmdecode.server.engine_thread import EngineThread, Job
from mmdecode.server.metrics import Metrics
from mmdecode.server.policy import MethodPolicy
from mmdecode.server.protocol import Generation
from mmdecode.utils.openmp import release_team

T = TypeVar("T")

HELPERS = min(4, max(2, (os.cpu_count() or 1) // 2))  # threads that check bodies and prepare images


class Backend(ABC):
    def __init__(self, adapter: Adapter | None, config: ServerConfig, policy: MethodPolicy, metrics: Metrics) -> None:
        """`adapter` is `None` for a model that has a loop of its own."""
        self.config = config
        self.policy = policy
        self.metrics = metrics
        cache_bytes = bytes_per_cache(config.cache_mb)
        budgets = EngineConfig(
            max_requests=config.batch_size,
            encoder_cache_bytes=cache_bytes,
            prefix_cache_bytes=cache_bytes,
            compile=config.compile,
        )
        self.thread = None if adapter is None else EngineThread(partial(Engine, adapter, budgets), metrics)
        self._helpers = ThreadPoolExecutor(HELPERS, "mmdecode-prepare")

    @abstractmethod
    def check(self, model: str) -> None:
        """Before serving: refuse the operator's settings and methods, if a request for `model` would fail on them."""

    @property
    def is_alive(self) -> bool:
        return self.thread is None or self.thread.is_alive

    def close(self) -> None:
        self._helpers.shutdown(cancel_futures=True)
        if self.thread is not None:
            self.thread.close()

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run what would hold up the other clients, or the engine, on a thread of neither."""

        def run() -> T:
            try:
                return work(*arguments)
            finally:
                release_team()

        return await asyncio.get_running_loop().run_in_executor(self._helpers, run)

    async def submit(self, job: Job[T], holdings: AsyncExitStack) -> None:
        assert self.thread is not None
        holdings.callback(self.thread.cancel, job)
        await self.thread.submit(job)

    def seeds(self, body: Generation) -> list[int]:
        """The first is the one that `ask` and `draw` would use."""
        seed = self.config.options.get("seed") if body.seed is None else body.seed
        return row_seeds(secrets.randbits(53) if seed is None else seed, body.n)

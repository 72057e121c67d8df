"""Running the server on uvicorn, until it is told to stop."""

from __future__ import annotations

import asyncio
import socket
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from mmdecode.errors import MMDecodeError, require
from mmdecode.server.config import ServerConfig, is_loopback

if TYPE_CHECKING:
    from mmdecode.server.service import Service

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first
_LAST_WORDS_SECONDS = 3  # for the errors of requests that have not drained in time


def bind(host: str, port: int, config: ServerConfig) -> socket.socket:
    """Done before the model is loaded, so that a bad address is refused at once. It does not listen yet."""
    require(
        is_loopback(host) or config.api_key,
        f"Other machines could reach {host!r}, so the server needs a key. Set MMDECODE_API_KEY, or give --api-key.",
    )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise MMDecodeError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """The first SIGTERM or Ctrl-C drains the running requests, and a second ends them."""

    def __init__(self, service: Service) -> None:
        from mmdecode.server.app import build_app

        settings = uvicorn.Config(
            build_app(service),
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(settings)
        self.service = service
        self._signals = 0
        self._draining: asyncio.Task[None] | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1

    async def on_tick(self, counter: int) -> bool:
        """uvicorn would stop listening at once. This goes on answering, with 503, so that a balancer learns why."""
        if self._signals and self._draining is None:
            self._draining = asyncio.create_task(self.service.drain())
        if self._signals > 1:
            self.service.expire()
        return await super().on_tick(counter) or (self._draining is not None and self._draining.done())

"""What every HTTP request passes through: the key, the limits, and its end when the client or the server goes."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import json
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmdecode.server.config import is_loopback
from mmdecode.server.errors import ApiError, stopping
from mmdecode.server.service import Service

_PUBLIC = ("/", "/health")  # they say nothing of the model, and a browser cannot send a key for a page


class _ClientLeft(Exception):
    pass


class _Reply:
    """`send`, with a deadline, and with a way to report an error whether or not the reply has begun."""

    def __init__(self, send: Send, seconds: float) -> None:
        self._send = send
        self._seconds = seconds
        self._has_begun = False
        self._is_over = False

    async def __call__(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._seconds):
                await self._send(message)
        except (TimeoutError, OSError):
            raise _ClientLeft from None
        self._has_begun = True
        self._is_over = message["type"] == "http.response.body" and not message.get("more_body")

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        if not self._has_begun:
            await error.response()(scope, receive, self)
        elif not self._is_over:  # a stream that merely ended would look like a success
            await self({"type": "http.response.body", "body": f"data: {json.dumps(error.body())}\n\n".encode()})


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app = app
        self.service = service
        self.config = service.config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        reply = _Reply(send, self.config.stall_seconds)
        with suppress(_ClientLeft):
            try:
                await self._serve(scope, receive, reply)
            except _ClientLeft:
                raise
            except Exception as cause:
                error = ApiError.of(cause)
                self.service.metrics.count_error(error.status)
                await reply.fail(error, scope, receive)

    async def _serve(self, scope: Scope, receive: Receive, reply: _Reply) -> None:
        headers = Headers(scope=scope)
        if scope["path"].removeprefix(scope.get("root_path", "")) not in _PUBLIC:
            self._check_caller(headers, scope)
        if scope["method"] != "POST":
            await self.app(scope, receive, reply)
            return
        self._check_body(headers)
        with self.service.place():
            async with AsyncExitStack() as holdings:  # what the handler takes, until its reply is over
                scope["state"] = {**scope.get("state", {}), "holdings": holdings}
                await self._until_gone(scope, receive, reply)

    def _check_caller(self, headers: Headers, scope: Scope) -> None:
        key = self.config.api_key
        if key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
                raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        elif _comes_from_afar(scope) or not _names_this_machine(headers.get("host", "")):
            raise ApiError(
                403, "Without an API key, this server answers only its own machine, as localhost.", code="invalid_host"
            )

    def _check_body(self, headers: Headers) -> None:
        # A page from elsewhere can post any other type without asking first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "The body must be JSON, with Content-Type: application/json.")
        length = headers.get("content-length", "")
        self._check_size(int(length) if length.isdecimal() and len(length) < 20 else 0)

    def _check_size(self, size: int) -> None:
        if size > self.config.max_body_mb * 2**20:
            raise ApiError(413, f"The body is over the limit of {self.config.max_body_mb} MB.", code="body_too_large")

    async def _read_body(self, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self.config.stall_seconds):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body took over {self.config.stall_seconds:g} seconds to arrive.") from None
        raise _ClientLeft

    async def _until_gone(self, scope: Scope, receive: Receive, reply: _Reply) -> None:
        """Run the handler, and cancel it if the client leaves or the time for draining is up."""
        has_body = asyncio.Event()

        async def handle() -> None:
            messages: asyncio.Queue[Message] = asyncio.Queue()
            messages.put_nowait({"type": "http.request", "body": await self._read_body(receive)})
            has_body.set()
            await self.app(scope, messages.get, reply)

        async def await_leaving() -> None:
            await has_body.wait()
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(work) for work in (handle(), await_leaving(), self.service.expiry())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        handler, leaving, _ = tasks
        if handler in done:
            handler.result()
        elif leaving not in done:
            raise stopping()


def _comes_from_afar(scope: Scope) -> bool:
    """Another ASGI server may listen on any address. A local socket or a test client gives none."""
    try:
        address = ipaddress.ip_address((scope.get("client") or ("",))[0].removeprefix("::ffff:"))
    except ValueError:
        return False
    return not address.is_loopback


def _names_this_machine(host: str) -> bool:
    """A web page can point a name of its own at this machine."""
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False

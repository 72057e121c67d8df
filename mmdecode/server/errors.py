"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.responses import JSONResponse

from mmdecode.errors import MMDecodeError, is_out_of_memory

_LONGEST = 400  # characters of a message

logger = logging.getLogger("mmdecode.server")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """What the client is told. Of a fault in the code, only the log learns the details."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, MMDecodeError):
            return cls(400, str(error))
        logger.error("A request failed.", exc_info=error)
        if is_out_of_memory(error):
            return cls(500, "The server ran out of memory. Send fewer or smaller images.", code="out_of_memory")
        return cls(500, "The server failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        param = self.param and _brief(self.param, 100)
        return {"error": {"message": _brief(str(self), _LONGEST), "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 500: {"x-should-retry": "false"}, 503: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def stopping() -> ApiError:
    return ApiError(503, "The server is stopping.", code="stopping")


def _brief(text: str, limit: int) -> str:
    """A message may quote a client's text, of any size. Its ends say what is wrong and what to do."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= limit else f"{text[: limit // 2]}[...]{text[-(limit // 2 - 5) :]}"

"""An OpenAI-compatible server. It needs the `serve` extra, which is imported only when one is made."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mmdecode.errors import require
from mmdecode.server.config import ServerConfig

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["ServerConfig", "create_app"]


def check_installed() -> None:
    missing = [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]
    require(not missing, f"The server needs {', '.join(missing)}. Run: pip install 'mmdecode[serve]'")


def create_app(model: Any, config: ServerConfig | None = None) -> "FastAPI":
    """The server as an ASGI application, for what `mm.load` or `mm.wrap` has returned. Its engine starts at once."""
    check_installed()
    from mmdecode.server.app import build_app
    from mmdecode.server.service import Service

    return build_app(Service(model, config or ServerConfig()))

"""What the operator decides."""

from __future__ import annotations

import ipaddress
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mmdecode.errors import require

if TYPE_CHECKING:
    from mmdecode.api.specs import Methods

_COUNTS = ("batch_size", "cache_mb", "max_new_tokens", "max_body_mb", "max_images", "max_pixels", "max_frames")


@dataclass(frozen=True)
class ServerConfig:
    """A server's name, methods, defaults and limits."""

    name: str | None = None  # by which clients ask for the model; by default the one that it was loaded by
    api_key: str | None = field(default=None, repr=False)  # without one, only requests to this machine are served

    methods: Methods = None  # for requests that name none
    presets: Mapping[str, Methods] = field(default_factory=dict)  # also listed as models; they may load files
    # That clients may name; by default all built-in ones that load no file.
    allowed_methods: Sequence[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # of `ask`, for what a request leaves open
    draft: bool | str = "auto"
    compile: bool = False

    batch_size: int = 8
    cache_mb: int = 1024  # for encoded images and cached prompts
    max_new_tokens: int = 4096
    max_side: int | None = None
    max_queue: int = 64  # requests that wait, besides the batch
    max_body_mb: int = 32
    max_images: int = 8  # videos included
    max_pixels: int = 52_000_000  # of all of a request's images; a phone's largest photos have 50 million
    stall_seconds: float = 60.0  # for a client to send its body, or to read a piece of the reply
    drain_seconds: float = 30.0  # for running requests, once the server is told to stop
    max_frames: int = 128  # that are shown of all of a request's videos

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            require(isinstance(value, int) and value > 0, f"{name} must be a whole number, 1 or more.")
        require(isinstance(self.max_queue, int) and self.max_queue >= 0, "max_queue must be a whole number, 0 or more.")
        require(0 <= self.drain_seconds < math.inf, "drain_seconds must be 0 or more.")
        require(0 < self.stall_seconds < math.inf, "stall_seconds must be above 0.")
        require(
            self.api_key is None or re.fullmatch(r"[!-~]+", self.api_key),
            "The API key must be of ASCII letters, digits and signs, with no space, and cannot be empty.",
        )
        for name in ("methods", "draft", "max_side", "max_new_tokens"):
            require(name not in self.options, f"Give {name} to ServerConfig itself, and not among its options.")
        for name in ("min_new_tokens", "top_logprobs", "explain", "show_kept"):
            require(name not in self.options, f"{name} cannot be one of a server's defaults.")
        for name in self.presets:
            require(
                re.fullmatch(r"[\w./-]{1,100}", name), f"A preset's name is letters, digits and ./-_, not {name!r}."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

"""From the engine's outputs to a chat completion, whole or as server-sent events."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi.encoders import jsonable_encoder

from mmdecode.core.claims import Claim
from mmdecode.core.detokenizer import Detokenizer, detokenizer_after
from mmdecode.core.logprobs import Logprob, read_logprobs
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.results import Stats
from mmdecode.errors import require
from mmdecode.server.engine_thread import Job
from mmdecode.server.metrics import openai_reason
from mmdecode.server.protocol import ChatRequest
from mmdecode.utils.plain import jsonable

# Each piece wakes two threads, which on a CPU stalls the model's own. So after the first few, tokens go in groups.
_PROMPT_PIECES, _PIECE_SECONDS = 4, 0.05
_PING_SECONDS = 15.0  # proxies close a connection that is silent for a minute
# What an output knows, and OpenAI's own fields do not hold.
_DETAILS = ("confidence", "unforced_confidence", "probabilities", "claims")
_NEVER = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks

Decode = Callable[[Sequence[int]], str]
Spell = Callable[[int], list[int] | None]  # a token's bytes, which may be only part of a character


@dataclass
class _Delta:
    """What one choice has added. It is made on the engine's thread, and shares nothing with that once it is posted."""

    index: int
    text: str = ""
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    claims: list[Claim] | None = None  # all so far, if they have changed
    stats: Stats | None = None  # once it is finished
    details: dict[str, Any] = field(default_factory=dict)


class _Watcher:
    """Follows one choice on the engine's thread."""

    def __init__(self, index: int, body: ChatRequest, decode: Decode, prompt: Prompt, spell: Spell) -> None:
        self._spell = spell
        self._streams = body.stream
        self._detokenizer = detokenizer_after(prompt, decode) if body.logprobs else None
        self._seen = 0  # tokens
        self._pieces = 0
        self._last_piece = 0.0
        self._claims: list[Claim] = []
        self._delta = _Delta(index)

    def __call__(self, output: RequestOutput) -> _Delta | None:
        delta = self._delta
        delta.text += output.new_text
        if self._detokenizer is not None:
            delta.logprobs += self._logprobs(output, self._detokenizer)
        if output.finished:
            details = {name: value for name in _DETAILS if (value := getattr(output, name)) is not None}
            delta.stats = output.stats
            delta.details = _plain({"seed": output.row.request.seed, **details, "stats": output.stats})
        elif not self._streams or not delta.text or not self._is_due():
            return None
        elif output.claims and output.claims != self._claims:
            delta.claims = self._claims = list(output.claims)
        self._delta = _Delta(delta.index)
        return delta

    def _is_due(self) -> bool:
        now = time.perf_counter()
        if self._pieces >= _PROMPT_PIECES and now - self._last_piece < _PIECE_SECONDS:
            return False
        self._pieces += 1
        self._last_piece = now
        return True

    def _logprobs(self, output: RequestOutput, detokenizer: Detokenizer) -> list[dict[str, Any]]:
        row, tokens = output.row, output.new_tokens
        notes = row.notes[self._seen : self._seen + len(tokens)]
        self._seen += len(tokens)
        require(len(notes) == len(tokens), "One of these methods records no log-probabilities. Leave logprobs out.")
        return [
            {**self._entry(own), "top_logprobs": [*map(self._entry, own.top)]}
            for own in read_logprobs(tokens, notes, detokenizer, output.finished)
            if own.token not in row.request.end_tokens
        ]

    def _entry(self, token: Logprob) -> dict[str, Any]:
        return {"token": token.text, "logprob": max(token.logprob, _NEVER), "bytes": self._spell(token.token)}


class Completion:
    def __init__(
        self, body: ChatRequest, model: str, decode: Decode, requests: Sequence[Request], spell: Spell
    ) -> None:
        watchers = [_Watcher(index, body, decode, requests[0].prompt, spell) for index in range(len(requests))]
        self.job = Job(requests, lambda output: watchers[output.tag](output))
        self.streams = body.stream
        self._count = len(requests)
        self._has_logprobs = body.logprobs
        self._streams_usage = body.stream_options.include_usage
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens = len(requests[0].prompt.ids)

    async def whole(self) -> dict[str, Any]:
        deltas = sorted([delta async for delta in self.job.news()], key=lambda delta: delta.index)
        choices = [
            {
                "index": delta.index,
                "message": {"role": "assistant", "content": delta.text, "refusal": None},
                "logprobs": self._logprobs(delta),
                **_ending(delta),
            }
            for delta in deltas
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(deltas)}

    async def events(self) -> AsyncIterator[str]:
        for index in range(self._count):
            yield self._chunk(index, {"role": "assistant", "content": ""})
        finished = []
        while True:
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    delta = await self.job.next()
            except TimeoutError:
                yield ": ping\n\n"
                continue
            if delta is None:
                break
            if delta.text or delta.logprobs:
                claims = {} if delta.claims is None else {"claims": _plain(delta.claims)}
                yield self._chunk(delta.index, {"content": delta.text}, logprobs=self._logprobs(delta), **claims)
            if delta.stats is not None:
                finished.append(delta)
                yield self._chunk(delta.index, {}, **_ending(delta))
        if self._streams_usage:
            yield self._event([], usage=self._usage(finished))
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, delta: dict[str, str], **fields: Any) -> str:
        return self._event([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields}])

    def _event(self, choices: list[dict[str, Any]], **fields: Any) -> str:
        chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices, **fields}
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"

    def _logprobs(self, delta: _Delta) -> dict[str, Any] | None:
        return {"content": delta.logprobs, "refusal": None} if self._has_logprobs else None

    def _usage(self, finished: Sequence[_Delta]) -> dict[str, Any]:
        stats = [delta.stats for delta in finished if delta.stats is not None]
        written = sum(own.new_tokens for own in stats)
        cached = min(self._prompt_tokens, *(own.cached_tokens for own in stats))
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _plain(value: Any) -> Any:
    """Dataclasses as dicts, in strict JSON."""
    return jsonable(jsonable_encoder(value))


def _ending(delta: _Delta) -> dict[str, Any]:
    assert delta.stats is not None
    return {"finish_reason": openai_reason(delta.stats.finish_reason), **delta.details}

"""From the body of a chat completion to the engine's requests."""

from __future__ import annotations

import asyncio
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

from jinja2 import TemplateError
from PIL import Image

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.drafting import check_draft, default_drafter, takes_drafter
from mmdecode.api.inputs import CUT_OFFS, InputProcessor, chat_prompt
from mmdecode.api.vlm import VLM
from mmdecode.core.guard import Guard
from mmdecode.core.method import Method
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.defaults import DEFAULT_PROMPT
from mmdecode.errors import UnsupportedError
from mmdecode.search.grammar import vocabulary_of
from mmdecode.server import content
from mmdecode.server.backend import HELPERS, Backend
from mmdecode.server.completions import Completion
from mmdecode.server.config import ServerConfig
from mmdecode.server.errors import ApiError
from mmdecode.server.metrics import Metrics
from mmdecode.server.policy import MethodPolicy
from mmdecode.server.protocol import ChatRequest
from mmdecode.speculative import NGram
from mmdecode.utils.video.sampling import overlaid

_LOW_DETAIL = 512  # pixels a side
_CONTEXTS_PER_MB = 64  # of `cache_mb`, for the draft table, which then takes a further 3%
_AS_IN_ASK = {
    *CUT_OFFS,
    "temperature",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "stop",
    "regex",
    "choices",
    "num_beams",
    "whole_sentences",
    "frames",
    "fps",
}


@dataclass(frozen=True)
class _Checked:
    """A request that lacks only the heavy part: decoding its images and making its prompt."""

    body: ChatRequest
    messages: list[dict[str, Any]]
    inputs: InputProcessor
    arrived: float


class ChatBackend(Backend):
    def __init__(self, vlm: VLM, config: ServerConfig, policy: MethodPolicy, metrics: Metrics) -> None:
        check_draft(config.draft)
        self.adapter = vlm.adapter.without_progress()
        self._check_text = content.TextCheck(self.adapter.processor.tokenizer, self.adapter.context)
        self._vocabulary = None
        with suppress(UnsupportedError):  # a request with a schema will be told
            self._vocabulary = vocabulary_of(self.adapter.processor.tokenizer)
        super().__init__(self.adapter, config, policy, metrics)
        assert self.thread is not None
        drafts = default_drafter(self.thread.engine, [], 1, config.draft)
        self._drafter = [NGram(capacity=_CONTEXTS_PER_MB * config.cache_mb)] if drafts else []  # one for all requests
        self._preparers: SimpleQueue[VisionAdapter] = SimpleQueue()
        for _ in range(HELPERS):
            self._preparers.put(self.adapter.for_another_thread())
        # Decoded images are large, so only a batch's worth waits for the engine in that form.
        self._prepared = asyncio.Semaphore(2 * config.batch_size)

    def check(self, model: str) -> None:
        assert self.thread is not None
        question = {"role": "user", "content": DEFAULT_PROMPT}
        inputs = self._inputs(ChatRequest.model_validate({"model": model, "messages": [question]}))
        self.thread.engine.check(inputs.request(Prompt((0,)), 0))

    def warm_up(self) -> None:
        """Build the kernels, and refuse a model that has no chat template."""
        assert self.thread is not None
        engine = self.thread.engine  # its thread is asleep until the first request
        plain = InputProcessor(self.adapter, max_new_tokens=2, max_side=_LOW_DETAIL, num_beams=1)
        for output in engine.run([plain.ask(Image.new("RGB", (64, 64)), DEFAULT_PROMPT, 0)]):
            if output.error is not None:
                raise output.error

    async def complete(self, body: bytes, holdings: AsyncExitStack) -> Completion:
        """Returns once nothing is left to refuse."""
        checked = await self.aside(self._check, body, time.perf_counter())
        place = holdings.enter_context(ExitStack())
        with self.metrics.waiting.track_inprogress():
            await self._prepared.acquire()
        place.callback(self._prepared.release)
        requests = await self.aside(self._requests, checked)
        name = checked.body.model or self.policy.name
        completion = Completion(checked.body, name, self.adapter.detokenize, requests, self._spell)
        completion.job.on_end = place.close  # a slow reader must not keep it
        await self.submit(completion.job, holdings)
        return completion

    def _spell(self, token: int) -> list[int] | None:
        vocabulary = self._vocabulary
        if vocabulary is None or token >= vocabulary.vocab_size or vocabulary.is_special_token(token):
            return None
        return list(vocabulary.decode_bytes([token]))

    def _check(self, raw: bytes, arrived: float) -> _Checked:
        body = ChatRequest.read(raw)
        self._check_text(content.texts_of(body.messages), "messages")
        self._check_text(body.methods or (), "methods")
        inputs = self._inputs(body)
        return _Checked(body, content.read_messages(body.messages, self.config), inputs, arrived)

    def _inputs(self, body: ChatRequest) -> InputProcessor:
        methods = self.policy.methods(body.model, body.methods)
        if body.logprobs and (writer := next((own for own in methods if _rewrites(own)), None)):
            raise ApiError(400, f"{writer.name} edits the answer, so logprobs would not match it.", "logprobs")
        inputs = InputProcessor(self.adapter, methods, **self._options(body))
        if takes_drafter(inputs.methods, inputs.pattern.params.num_beams):
            inputs.methods += self._drafter
        return inputs

    def _options(self, body: ChatRequest) -> dict[str, Any]:
        """Those of `ask`."""
        defaults = {name: value for name, value in self.config.options.items() if value is not None}
        options = overlaid({"temperature": 1.0, **defaults}, body.model_dump(include=_AS_IN_ASK, exclude_none=True))
        options.pop("seed", None)
        if not options["temperature"]:  # clients send them regardless, and they cannot change a greedy answer
            options = {name: value for name, value in options.items() if name not in CUT_OFFS}
        if any(message.role in ("system", "developer") for message in body.messages):
            options.pop("system", None)
        if (schema := body.response_format.wanted_schema()) is not None:
            options["schema"] = schema
        return {
            **options,
            "max_new_tokens": self._max_new_tokens(body),
            "min_new_tokens": body.min_tokens or None,
            "max_side": self._max_side(body),
            "top_logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }

    def _max_new_tokens(self, body: ChatRequest) -> int:
        most = self.config.max_new_tokens
        asked = body.max_completion_tokens or body.max_tokens or most
        if asked > most:
            raise ApiError(400, f"An answer may have at most {most:,} tokens here.", "max_tokens")
        if body.min_tokens > asked:
            raise ApiError(400, f"min_tokens is above the greatest length, {asked:,}.", "min_tokens")
        return asked

    def _max_side(self, body: ChatRequest) -> int | None:
        """A client can only lower it. All of a prompt's images share one."""
        details = {part.image_url.detail for part in content.images_of(body.messages)}
        sides = (self.config.max_side, body.max_side, _LOW_DETAIL if details == {"low"} else None)
        return min(filter(None, sides), default=None)

    def _requests(self, checked: _Checked) -> list[Request]:
        body, inputs = checked.body, checked.inputs
        prompt = self._prompt(checked)
        context = self.adapter.context
        if context is not None and len(prompt.ids) >= context:
            raise content.too_long(context)
        changes: dict[str, Any] = {"end_tokens": frozenset()} if body.ignore_eos else {}
        if context is not None:
            changes["max_new_tokens"] = min(inputs.pattern.max_new_tokens, context - len(prompt.ids))
        requests = [inputs.request(prompt, seed, created=checked.arrived) for seed in self.seeds(body)]
        return [replace(request, params=replace(request.params, **changes)) for request in requests]

    def _prompt(self, checked: _Checked) -> Prompt:
        inputs, videos = checked.inputs, content.videos_of(checked.body.messages)
        reader = inputs.reader.at_most(max(1, self.config.max_frames // max(1, len(videos))))
        adapter = self._preparers.get()
        try:
            return chat_prompt(adapter, None, checked.messages, inputs.system, inputs.max_side, reader)
        except (ValueError, TemplateError) as error:  # templates and processors refuse odd input with these
            raise ApiError(400, str(error), "messages") from None
        finally:
            self._preparers.put(adapter)


def _rewrites(method: Method) -> bool:
    return isinstance(method, Guard) and method.rewrites

"""Serving an image generator."""

from __future__ import annotations

import asyncio
import base64
import io
import math
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import lru_cache
from typing import Any

from mmdecode.adapters.generators.base import Condition, TokenGenerator
from mmdecode.api.drawing import CausalDrawing, Drawing, Picture, drawing_of
from mmdecode.api.painter import Painter
from mmdecode.api.vlm import VLM
from mmdecode.core.outputs import RequestOutput
from mmdecode.errors import UnsupportedError
from mmdecode.server.backend import Backend
from mmdecode.server.config import ServerConfig
from mmdecode.server.content import TextCheck
from mmdecode.server.engine_thread import Job
from mmdecode.server.errors import ApiError
from mmdecode.server.metrics import Metrics
from mmdecode.server.policy import MethodPolicy
from mmdecode.server.protocol import ImageRequest
from mmdecode.utils.pictures import png_bytes

_AS_IN_DRAW = {"temperature", "top_k", "top_p", "guidance", "negative_prompt", "size"}
_LARGEST = 4  # times the area of the model's own size


class _Abandoned(Exception):
    pass


class PictureBackend(Backend):
    def __init__(self, painter: Painter, config: ServerConfig, policy: MethodPolicy, metrics: Metrics) -> None:
        self.generator = generator = painter.generator
        tokenizer = getattr(generator.processor, "tokenizer", None)
        self._check_text = None if tokenizer is None else TextCheck(tokenizer, None)
        super().__init__(generator if isinstance(generator, TokenGenerator) else None, config, policy, metrics)
        self._drawing = lru_cache(maxsize=16)(self._new_drawing)  # so that equal requests are guided together
        self._also_answers = isinstance(painter, VLM)
        self._own_loop = asyncio.Lock()
        self._last_pass = threading.Lock()  # an abandoned request's thread outlives its hold on the other

    def check(self, model: str) -> None:
        given = {name for name, value in self.config.options.items() if value is not None}
        if not self._also_answers and (strange := given - _AS_IN_DRAW - {"seed"}):
            raise UnsupportedError(f"{min(strange)} is for answers, and this model only draws. Leave it out.")
        self._drawing_for(ImageRequest.model_validate({"model": model}))

    async def generate(self, raw: bytes, holdings: AsyncExitStack) -> dict[str, Any]:
        body, condition, drawing = await self.aside(self._check, raw)
        has_one_engine = isinstance(drawing, CausalDrawing) and drawing.handover is None
        draw = self._in_engine if has_one_engine else self._in_own_loop
        pictures = await draw(drawing, condition, self.seeds(body), holdings)
        encoded = [await self.aside(_encoded, picture, body.output_format) for picture in pictures]
        return {"created": int(time.time()), "output_format": body.output_format, "data": encoded}

    def _check(self, raw: bytes) -> tuple[ImageRequest, Condition, Drawing]:
        body = ImageRequest.read(raw)
        if self._check_text is not None:
            self._check_text([body.prompt], "prompt")
            self._check_text([body.negative_prompt or ""], "negative_prompt")
            self._check_text(body.methods or (), "methods")
        if body.size and math.prod(map(int, body.size.split("x"))) > _LARGEST * math.prod(self.generator.size):
            width, height = self.generator.size
            raise ApiError(400, f"That size is too large for this model, whose own is {width}x{height}.", "size")
        return body, self.generator.condition(body.prompt or None), self._drawing_for(body)

    def _drawing_for(self, body: ImageRequest) -> Drawing:
        defaults = {name: value for name, value in self.config.options.items() if name in _AS_IN_DRAW}
        options = defaults | body.model_dump(include=_AS_IN_DRAW, exclude_none=True)
        takes_default = body.methods is None and not self._also_answers  # or else the default is for its answers
        asked = None if takes_default else tuple(body.methods or ())
        return self._drawing(body.model, asked, tuple(sorted(options.items())))

    def _new_drawing(self, model: str | None, asked: Sequence[str] | None, options: tuple[Any, ...]) -> Drawing:
        config = self.config
        methods = self.policy.methods(model, asked)
        fixed = {"draft": config.draft, "compile": config.compile, "batch_size": config.batch_size}
        return drawing_of(self.generator, {**dict(options), **fixed, "methods": methods})

    async def _in_engine(
        self, drawing: Drawing, condition: Condition, seeds: Sequence[int], holdings: AsyncExitStack
    ) -> list[Picture]:
        assert isinstance(drawing, CausalDrawing)

        def watch(output: RequestOutput) -> tuple[int, Picture] | None:
            return (output.tag, drawing.picture(output, condition)) if output.finished else None

        prompt = await self.aside(drawing.prompt, condition)
        job = Job([drawing.request(prompt, seed) for seed in seeds], watch)
        await self.submit(job, holdings)
        pictures = dict([pair async for pair in job.news()])
        return [pictures[index] for index in range(len(seeds))]

    async def _in_own_loop(
        self, drawing: Drawing, condition: Condition, seeds: Sequence[int], holdings: AsyncExitStack
    ) -> list[Picture]:
        """What does not run on our engine takes one request at a time. One that is abandoned ends at its next pass."""
        is_over = threading.Event()
        holdings.callback(is_over.set)

        def progress(tokens: int) -> None:
            if is_over.is_set():
                raise _Abandoned

        def draw() -> dict[int, Picture]:
            with self._last_pass:
                return dict(drawing.run([condition] * len(seeds), seeds, progress))

        async with self._own_loop:
            with self.metrics.running.track_inprogress():
                pictures = await self.aside(draw)
        for _ in seeds:
            self.metrics.count_end("length")
        return [pictures[index] for index in range(len(seeds))]


def _encoded(picture: Picture, kind: str) -> dict[str, Any]:
    """A PNG holds all that is needed to draw it again, as those of `Picture.save` do."""
    if kind == "png":
        content = png_bytes(picture.image, picture.record())
    else:
        buffer = io.BytesIO()
        picture.image.save(buffer, kind, quality=95)
        content = buffer.getvalue()
    return {"b64_json": base64.b64encode(content).decode(), "seed": picture.seed}

"""One set of methods and options on one image generator, checked once and then used for any number of pictures."""

from __future__ import annotations

import inspect
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmdecode.adapters.generators.base import Condition, Generator, MaskedGenerator, Size, TokenGenerator
from mmdecode.adapters.generators.denoiser import TIMESTEPS
from mmdecode.api.call import ONE_CALL, one_call
from mmdecode.api.drafting import check_draft, default_drafter
from mmdecode.api.specs import Methods, resolve, spec
from mmdecode.core.host import send
from mmdecode.core.method import Method
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.results import Stats
from mmdecode.engine.engine import Engine
from mmdecode.errors import MMDecodeError, UnsupportedError, require, unknown
from mmdecode.image_ar.guidance import CFG, Framing
from mmdecode.image_ar.masked import Canvas, Filler, Sampler, Sampling, plan
from mmdecode.utils.pictures import png_bytes, save_png

Progress = Callable[[int], object]  # called with the number of tokens that a pass settled


@dataclass(frozen=True, eq=False)
class Picture:
    """What a generator drew, what that cost, and all that is needed to draw it again."""

    image: Image.Image
    tokens: list[Any] = field(repr=False)  # in raster order, markers included; a continuous token is a list of floats
    stats: Stats
    seed: int
    prompt: Condition
    settings: dict[str, Any]  # the model, the methods as specs, and the options with their defaults filled in

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a PNG that holds the prompt, seed and settings. An existing file is an error unless `overwrite`."""
        save_png(self.image, Path(path).expanduser(), self.record(), overwrite)

    def record(self) -> dict[str, Any]:
        """The prompt, the seed and the settings together."""
        return {"prompt": self.prompt, "seed": self.seed, **self.settings}

    def _repr_png_(self) -> bytes:
        """How a notebook shows it."""
        return png_bytes(self.image, self.record())


def _whole(value: Any, name: str, least: int, most: float = math.inf) -> int:
    bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    require(isinstance(value, int) and least <= value <= most, f"{name} must be a whole number, {bounds}.")
    return int(value)


def read_size(size: Any) -> Size:
    sides = re.fullmatch(r"(\d{1,9})(?:\s*[x*,]\s*(\d{1,9}))?", size.strip().lower()) if isinstance(size, str) else None
    pair = (int(sides[1]), int(sides[2] or sides[1])) if sides else (size, size) if isinstance(size, int) else size
    require(
        isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(side, int) and side > 0 for side in pair),
        f"A size is a side in pixels, or a width and a height such as '512x384'; not {size!r}.",
    )
    return pair[0], pair[1]


class Drawing(ABC):
    length: int  # tokens in a picture

    def __init__(
        self,
        generator: Generator,
        *,
        methods: Methods = None,
        guidance: float | None = None,
        negative_prompt: Condition = None,
        temperature: float = 1.0,
        size: int | str | Size | None = None,
        batch_size: int = 4,
        compile: bool = False,
        draft: bool | str = False,
    ) -> None:
        check_draft(draft)
        self.draft = draft
        given = resolve(methods)
        guides = [method for method in given if isinstance(method, CFG)]
        require(
            len(guides) + (guidance is not None or negative_prompt is not None) <= 1,
            "Guidance is set twice. Give either guidance and negative_prompt, or one CFG method.",
        )
        valid = isinstance(temperature, int | float) and 0 <= temperature < math.inf
        require(valid, "temperature must be a number, 0 or more.")
        self.guidance = (guides[0] if guides else CFG(guidance, negative_prompt)).settled(generator)
        self.methods = [method for method in given if not isinstance(method, CFG)]
        self.temperature, self.batch_size = float(temperature), _whole(batch_size, "batch_size", 1)
        self.size, self.compile = generator.size if size is None else read_size(size), compile
        generator.check_size(self.size)
        self.settings: dict[str, Any] = {
            "model": generator.source,
            "methods": [spec(method) for method in self.methods],
            "approximate": any(getattr(method, "approximate", False) for method in self.methods),
            "guidance": self.guidance.scale,
            "negative_prompt": self.guidance.negative,
            "temperature": self.temperature,
            "size": list(self.size),
        }

    @staticmethod
    def of(generator: Generator, options: dict[str, Any]) -> Drawing:
        kind: Any = _Masked if isinstance(generator, MaskedGenerator) else CausalDrawing
        options = {name: value for name, value in options.items() if value is not None}
        known = {*_options(Drawing), *_options(kind)}
        if strange := options.keys() - known:
            name = min(strange)
            if name in [*_options(_Masked), *_options(CausalDrawing)]:
                raise UnsupportedError(f"{name} does not apply to {type(generator).__name__}. Leave it out.")
            raise unknown("option", name, {*known, "seed", "progress"})
        drawing: Drawing = kind(generator, **options)
        return drawing

    @abstractmethod
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress
    ) -> Iterator[tuple[int, Picture]]:
        """Each picture with its index, as it is finished."""

    def _picture(
        self, paint: Callable[[], Tensor], tokens: list[Any], stats: Stats, seed: int, condition: Condition
    ) -> Picture:
        began = time.perf_counter()
        pixels = (paint().float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
        stats.seconds += time.perf_counter() - began
        return Picture(image, tokens, stats, seed, condition, dict(self.settings))


def _options(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


class CausalDrawing(Drawing):
    def __init__(
        self,
        generator: TokenGenerator,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        runtime: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(generator, **options)
        top_k = _whole(generator.top_k if top_k is None else top_k, "top_k", 0)
        require(isinstance(top_p, int | float) and 0 < top_p <= 1, "top_p must be above 0, and at most 1.")
        self.settings |= {"top_k": top_k, "top_p": top_p}
        self.generator, self.frame = generator, generator.frame(self.size)
        self.length = self.frame.length
        self.params = SamplingParams(self.length)
        if self.temperature:
            cut_off = top_k if top_k < generator.vocabulary else 0
            self.params = SamplingParams(self.length, self.temperature, cut_off, top_p)

        config = replace(ONE_CALL, max_requests=self.batch_size, runtime=runtime, compile=self.compile)
        self.engine = Engine(generator, one_call(self.methods, several=False, base=config))
        drafter = default_drafter(self.engine, self.methods, 1, self.draft)
        self.settings["methods"] += map(spec, drafter)
        guidance = [self.guidance] if self.guidance.scale != 1 else []
        framing = [Framing(self.frame, generator)] if len(self.frame.codes) < generator.vocabulary else []
        self.all_methods: list[Method] = [*guidance, *self.methods, *drafter, *framing]
        self.engine.check(Request(Prompt((0,)), self.params, self.all_methods))

    def prompt(self, condition: Condition) -> Prompt:
        return self.generator.prompt(condition, self.frame)

    def request(self, prompt: Prompt, seed: int, tag: Any = None) -> Request:
        return Request(prompt, replace(self.params, seed=seed), self.all_methods, tag=tag)

    @torch.no_grad()
    def picture(self, output: RequestOutput, condition: Condition) -> Picture:
        """Of a finished request, whichever engine has run it."""
        paint = partial(self.generator.paint, send(output.tokens, self.generator.device), self.frame)
        return self._picture(paint, output.tokens, output.stats, output.row.request.seed, condition)

    @torch.no_grad()
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress
    ) -> Iterator[tuple[int, Picture]]:
        prompts = {condition: self.prompt(condition) for condition in conditions}
        requests = (
            self.request(prompts[condition], seed, tag=index)
            for index, (condition, seed) in enumerate(zip(conditions, seeds, strict=True))
        )
        for output in chain.from_iterable(self.engine.steps(requests)):
            progress(len(output.new_tokens))
            if output.finished:
                yield output.tag, self.picture(output, conditions[output.tag])


class _Masked(Drawing):
    def __init__(
        self, generator: MaskedGenerator, *, iterations: int | None = None, steps: int = 100, **options: Any
    ) -> None:
        super().__init__(generator, **options)
        self.length = math.prod(generator.grid)
        iterations = _whole(min(64, self.length) if iterations is None else iterations, "iterations", 1, self.length)
        self.settings |= {"iterations": iterations, "steps": _whole(steps, "steps", 2, TIMESTEPS)}
        for method in self.methods:
            if not isinstance(method, Filler | Sampler):
                raise UnsupportedError(
                    f"{method.name} does not run on continuous tokens. CSpD, ReCAP and SpeculativeDenoising do."
                )
        fillers = [method for method in self.methods if isinstance(method, Filler)]
        samplers = [method for method in self.methods if isinstance(method, Sampler)]
        for rivals in (fillers, samplers):
            if len(rivals) > 1:
                raise UnsupportedError(f"{rivals[0].name} and {rivals[1].name} replace the same loop. Use one of them.")
        if samplers and not self.temperature:
            raise MMDecodeError(f"{samplers[0].name} needs a temperature above 0.")
        scale, negative = self.guidance.scale, self.guidance.negative
        assert scale is not None and not isinstance(negative, str)
        self.sampling = Sampling(
            generator,
            generator.denoiser(self.compile),
            plan(self.length, iterations, scale),
            steps,
            self.temperature,
            None if scale == 1 else generator.classes if negative is None else negative,
            samplers[0] if samplers else None,
        )
        self.filler = fillers[0] if fillers else None
        if self.filler:
            self.filler.accept(self.sampling)

    @torch.no_grad()
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress
    ) -> Iterator[tuple[int, Picture]]:
        for first in range(0, len(seeds), self.batch_size):
            began, batch = time.perf_counter(), slice(first, first + self.batch_size)
            canvas = Canvas(self.sampling, [int(label or 0) for label in conditions[batch]], seeds[batch])
            shown, first_seconds = 0, 0.0
            for settled in self.filler.fill(canvas) if self.filler else canvas.fill(self.sampling.iterations):
                progress((settled - shown) * len(canvas.seeds))
                shown, first_seconds = settled, first_seconds or time.perf_counter() - began
            for row, seed in enumerate(canvas.seeds):
                tokens, stats, index = canvas.raster(row), canvas.stats(row), first + row
                listed, paint = tokens.tolist(), partial(self.sampling.generator.paint, tokens)
                stats.seconds, stats.first_token_seconds = time.perf_counter() - began, first_seconds
                yield index, self._picture(paint, listed, stats, seed, conditions[index])

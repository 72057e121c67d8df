"""Drawing discrete tokens, on the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdecode.adapters.generators.base import Condition, PicturePrompt, ScaleGenerator, TokenGenerator
from mmdecode.api.call import ONE_CALL, one_call
from mmdecode.api.drafting import default_drafter, takes_drafter
from mmdecode.api.drawing.base import Drawing, Preview, Progress, whole
from mmdecode.api.drawing.pictures import Picture
from mmdecode.api.specs import spec
from mmdecode.core.host import send
from mmdecode.core.method import Method
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.params import SamplingParams
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.core.results import Choice, Stats
from mmdecode.core.waves import UNKNOWN, Numbers, Waves
from mmdecode.engine.engine import Engine
from mmdecode.errors import require
from mmdecode.image_ar.guidance import Framing, InWaves
from mmdecode.image_ar.relay import Relay


def _canvas(output: RequestOutput) -> Numbers:
    """A request's tokens so far in their places, and `UNKNOWN` in the others."""
    row = output.row
    if isinstance(row.tree, Waves):
        return row.tree.canvas.copy()
    assert isinstance(row.prompt, PicturePrompt)
    canvas = np.full(row.prompt.frame.length, UNKNOWN) if row.prompt.given is None else row.prompt.given.copy()
    tokens = output.tokens
    canvas[: len(tokens)] = tokens
    return canvas


class CausalDrawing(Drawing):
    def __init__(
        self,
        generator: TokenGenerator,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        runtime: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(generator, **options)
        self.generator, self.frame = generator, generator.frame(self.size)
        self.length = self.frame.length
        self.params = self._sampling(top_k, top_p)

        relay = next((method for method in self.methods if isinstance(method, Relay)), None)
        if isinstance(generator, ScaleGenerator) and generator.tuned_as is not None:
            require(relay, f"This model is a fine-tuned {generator.tuned_as[0]}, and draws only as part of VARCoDe.")
        self.handover = None if relay is None else relay.handover(generator)
        models = [generator, self.handover.successor] if self.handover else [generator]
        for precision in filter(None, (model.approximation.decoder_precision for model in models)):
            self.settings |= {"approximate": True, "decoder_precision": precision}
        own = [method for method in self.methods if method is not relay]
        own += self.handover.methods if self.handover else ()

        config = replace(ONE_CALL, max_requests=self.batch_size, runtime=runtime, compile=self.compile)
        config = one_call(own, several=False, base=config)
        self.engine = Engine(generator, config)
        self.second_engine = Engine(self.handover.successor, config) if self.handover else None
        drafter = default_drafter(self.engine, own, 1, self.draft)
        self.settings["methods"] += map(spec, drafter)
        self.given = self._given()
        self.all_methods = self._around([*own, *drafter], self.given)
        self.engine.check(Request(Prompt((0,)), self.params, self.all_methods))

    def _sampling(self, top_k: int | None, top_p: float | None) -> SamplingParams:
        top_k = whole(self.generator.top_k if top_k is None else top_k, "top_k", 0)
        top_p = self.generator.top_p if top_p is None else top_p
        require(isinstance(top_p, int | float) and 0 < top_p <= 1, "top_p must be above 0, and at most 1.")
        self.settings |= {"top_k": top_k, "top_p": top_p}
        if not self.temperature:
            return SamplingParams(self.length)
        return SamplingParams(self.length, self.temperature, top_k if top_k < self.generator.vocabulary else 0, top_p)

    def _given(self) -> Numbers | None:
        if self.start is None:
            return None
        return self.frame.with_markers(self.start.grid(self.generator).masked_fill(self.start.redrawn, UNKNOWN)).numpy()

    @property
    def _guides(self) -> list[Method]:
        return [self.guidance] if self.guidance.scale != 1 else []

    def _framing(self, forced: Numbers | None) -> list[Method]:
        is_needed = len(self.frame.codes) < self.generator.vocabulary or forced is not None
        return [Framing(self.frame, self.generator, forced)] if is_needed else []

    def _around(self, methods: Sequence[Method], given: Numbers | None) -> list[Method]:
        """Guidance before the methods, and what the frame and the given tokens need after them."""
        if given is not None and takes_drafter(methods):
            return [*self._guides, *methods, InWaves(), *self._framing(None)]
        return [*self._guides, *methods, *self._framing(given)]

    def prompt(self, condition: Condition) -> PicturePrompt:
        prompt = self.generator.prompt(condition, self.frame)
        return prompt if self.given is None else replace(prompt, given=self.given)

    def request(self, prompt: Prompt, seed: int, tag: Any = None) -> Request:
        length = self.handover.tokens if self.handover else self.length
        return Request(prompt, replace(self.params, seed=seed, max_new_tokens=length), self.all_methods, tag=tag)

    def _paint(self, canvas: Numbers) -> Tensor:
        paint = self.generator.sketch if UNKNOWN in canvas else self.generator.paint
        return paint(send(canvas, self.generator.device), self.frame)

    @torch.no_grad()
    def picture(self, output: RequestOutput, condition: Condition) -> Picture:
        """Of a finished request, whichever engine has run it."""
        canvas, seed = _canvas(output), output.row.request.seed
        return self._picture(partial(self._paint, canvas), canvas.tolist(), output.stats, seed, condition)

    @torch.no_grad()
    def run(
        self, conditions: Sequence[Condition], seeds: Sequence[int], progress: Progress, preview: Preview | None = None
    ) -> Iterator[tuple[int, Picture]]:
        prompts = {condition: self.prompt(condition) for condition in conditions}
        requests = (
            self.request(prompts[condition], seed, tag=index)
            for index, (condition, seed) in enumerate(zip(conditions, seeds, strict=True))
        )
        shown = [0] * len(seeds)

        def finished(engine: Engine, requests: Iterable[Request]) -> Iterator[RequestOutput]:
            for output in chain.from_iterable(engine.steps(requests)):
                index, drawn = output.tag, len(output.row.tokens)
                if drawn > shown[index]:  # a second model goes through the first one's tokens again
                    progress(drawn - shown[index])
                    shown[index] = drawn
                    if preview:
                        preview(self._sketch(index, drawn / self.length, partial(self._paint, _canvas(output))))
                if output.finished:
                    yield output

        outputs = finished(self.engine, requests)
        earlier: dict[int, Stats] = {}
        if self.second_engine is not None:
            outputs = finished(self.second_engine, (self._rest(output, earlier) for output in outputs))
        for output in outputs:
            if first := earlier.pop(output.tag, None):
                output.stats.count("refiner_passes", output.stats.passes)
                output.stats.passes += first.passes
                output.stats.first_token_seconds = first.first_token_seconds
            yield output.tag, self.picture(output, conditions[output.tag])

    def _rest(self, output: RequestOutput, earlier: dict[int, Stats]) -> Request:
        """The second model's request. It is given the first one's tokens, and takes them in with one pass."""
        first = output.row.request
        assert isinstance(first.prompt, PicturePrompt)
        earlier[first.tag] = output.stats
        prompt, params = replace(first.prompt, given=_canvas(output)), replace(self.params, seed=first.seed)
        return Request(prompt, params, self.all_methods, tag=first.tag, created=first.created)

    @torch.no_grad()
    def log_likelihoods(self, pictures: Sequence[Picture]) -> list[float]:
        """Each one's mean over its drawn tokens, with this guidance and temperature, but no method or cut-off."""

        def log_probability(choice: Choice) -> tuple[int, Tensor]:
            return choice.position, (choice.guided / (self.temperature or 1.0)).log_softmax(-1)[choice.token].clone()

        methods = [*self._guides, InWaves(), *self._framing(None)]  # each request brings its own given tokens
        requests = (
            Request(
                replace(self.prompt(picture.prompt), given=np.array(picture.tokens)),
                SamplingParams(self.length, seed=0),
                methods,
                tag=index,
                annotate=log_probability,
            )
            for index, picture in enumerate(pictures)
        )
        given = np.full(self.length, UNKNOWN) if self.given is None else self.given
        drawn = [token == UNKNOWN and self.frame.marker(cell) is None for cell, token in enumerate(given.tolist())]
        means = {
            output.tag: float(torch.stack([value for cell, value in output.notes if drawn[cell]]).mean())
            for output in self.engine.run(requests)
        }
        return [means[index] for index in range(len(pictures))]

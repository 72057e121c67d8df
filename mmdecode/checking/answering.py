"""The checks of a vision-language model and its adapter."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, replace
from functools import cached_property
from string import ascii_uppercase
from types import SimpleNamespace
from typing import Any

import torch
from PIL.Image import Image, Transpose
from torch import Tensor

from mmdecode.adapters.video import video_arguments
from mmdecode.api import VLM, generate, registry, specs
from mmdecode.api.drafting import takes_drafter
from mmdecode.api.media import MediaReader
from mmdecode.api.messages import DESCRIBE, conversation
from mmdecode.checking.measure import Contender, Stopwatch
from mmdecode.checking.report import Mismatch, expect
from mmdecode.core import notation
from mmdecode.core.context import MethodContext
from mmdecode.core.drafts import Guess, Proposer
from mmdecode.core.guard import Guard
from mmdecode.core.method import Drafter, Guide, Method
from mmdecode.core.results import Stats
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError
from mmdecode.hallucination import AGLA, CNTP, MVP, CLIPGuided
from mmdecode.speculative import MSD, NGram
from mmdecode.utils.video import Video

_PROMPT = "Describe this image in detail."
_ENOUGH_TO_JUDGE, _POOR_RATE = 16, 1.2  # tokens, and tokens per pass
_SIDE_ANSWER = 8  # tokens of a description that a method asks for first


def every_method() -> dict[str, Method]:
    """The built-in methods for images that need no second model, with settings that keep a check short."""
    methods = {}
    for name, kind in registry.builtin().items():
        defaults = {item.name: item.default for item in notation.settings(kind)}
        if "text" in kind.runs_on and not kind.for_video and MISSING not in defaults.values():
            methods[name] = specs.parse(f"{name}:length={_SIDE_ANSWER}" if "length" in defaults else name)
    return {
        **methods,
        "agla": AGLA(saliency=lambda image, question: [[0, 1], [2, 3]]),
        "clipguided": CLIPGuided(lambda _, sentences: [len(text) for text in sentences]),
        "cntp": CNTP(trials=3),
        "mvp": MVP(tuple(ascii_uppercase), length=2, paths=2, path_length=1),
    }


def video_methods() -> dict[str, Method]:
    return {name: kind() for name, kind in registry.builtin().items() if kind.for_video}


def _search_for(methods: Sequence[Method]) -> dict[str, Any]:
    """The checks are greedy, unless a method refuses that."""
    return {"do_sample": True} if any(isinstance(method, CNTP) for method in methods) else {}


class _TreeSize(Drafter, Proposer):
    """Fixes the size of the tree that the drafters share, so that they never rest and their figures can be compared."""

    size = 16

    def drafting(self, engine: MethodContext) -> Proposer:
        return self

    def draft(self, rows: Sequence[RequestState], limit: int) -> list[list[Guess]]:
        return [[] for _ in rows]


def _yield(stats: Stats, is_trained: bool) -> str:
    rate = (stats.new_tokens - 1) / max(1, stats.passes - 1)  # the first token comes from the prefill
    is_poor = is_trained and stats.new_tokens >= _ENOUGH_TO_JUDGE and rate < _POOR_RATE
    return f"{rate:.2f} tokens per pass" + ": the drafter is hardly ever right, and may not suit this model" * is_poor


class Answering:
    def __init__(self, vlm: VLM, image: Image, max_side: int | None, tokens: int, **options: Any) -> None:
        self.vlm, self.adapter = vlm, vlm.adapter
        self.image, self.max_side, self.options = image, max_side, options
        self.other = image.transpose(Transpose.ROTATE_90).crop((0, 0, image.height, max(1, image.width * 3 // 4)))
        # Every run makes the same number of tokens, whatever it says.
        self.common: dict[str, Any] = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}

    def inputs(self, *questions: tuple[Sequence[Image], str]) -> Any:
        chats = [conversation(list(images), text, None)[0] for images, text in questions]
        fitted = [[self.adapter.fit(image, self.max_side) for image in images] for images, _ in questions]
        batch = self.adapter.process(chats, [[image for image, _ in own] for own in fitted], **fitted[0][0][1])
        return batch.to(self.adapter.device, dtype=self.vlm.model.dtype)

    @cached_property
    def single(self) -> Any:
        return self.inputs(([self.image], _PROMPT))

    @cached_property
    def video(self) -> Any:
        """Two scenes of two frames each."""
        adapter, flipped = self.adapter, self.image.transpose(Transpose.FLIP_TOP_BOTTOM)
        clip = Video([self.image, self.image, flipped, flipped], fps=1)
        messages, media = conversation(clip, DESCRIBE, None, MediaReader.of(adapter))
        (fitted,), options = adapter.fitted(media, self.max_side)
        assert isinstance(fitted, Video)
        batch = adapter.process([messages], [[]], **options, **video_arguments([fitted]))
        return batch.to(adapter.device, dtype=self.vlm.model.dtype)

    def about(self, methods: Sequence[Method]) -> Any:
        """Inputs on which these methods act."""
        for_video = [method for method in methods if method.for_video]
        for method in for_video:
            method.check(self.adapter)
        return self.video if for_video else self.single

    @cached_property
    def questions(self) -> list[tuple[Sequence[Image], str]]:
        takes_several = self.adapter.embeds_prompts and self.adapter.most_images > 1
        several = [self.other, self.image] if takes_several else [self.image]
        return [([self.other], "What is this?"), (several, "What are the colours, and how do they differ?")]

    def ours(self, inputs: Any, methods: Sequence[Method] = (), **options: Any) -> Any:
        given = {**self.common, **_search_for(methods), **self.options, "seed": 0, "return_dict_in_generate": True}
        return generate(self.adapter, **inputs, methods=methods, **{**given, **options})

    def contender(self, methods: Callable[[], Sequence[Method]] | None) -> Contender:
        """`None` stands for the model's own `generate`."""

        def run() -> tuple[float, float]:
            if methods is None:
                self.vlm.model.generate(**self.single, **self.common, streamer=(watch := Stopwatch()))
                return watch.seconds
            stats = self.ours(self.single, methods()).stats[0]
            later = (stats.seconds - stats.first_token_seconds) / max(1, stats.new_tokens - 1)
            return stats.first_token_seconds, later

        return run

    def _tolerance(self, logits: Tensor) -> float:
        """How far rounding may move a logit."""
        return max(8 * torch.finfo(self.vlm.model.dtype).eps, 1e-4) * float(logits[logits.isfinite()].abs().max())

    def _agreement(self, expected: Any, found: Any, scores: Sequence[Tensor], slack: float = 1.0) -> str:
        """Two outputs may part only where the first one's `scores` are tied within rounding."""
        first, second = (output.sequences[:, -len(scores) :].tolist() for output in (expected, found))
        equal = 0
        for row, pair in enumerate(zip(first, second, strict=True)):
            at = next((at for at, (a, b) in enumerate(zip(*pair, strict=True)) if a != b), len(scores))
            equal += at
            if at < len(scores):
                own = scores[at][row].float()
                gap = float(own[pair[0][at]] - own[pair[1][at]])
                # A guide's cut-off is a tie too, whose width the scores no longer show.
                cut = gap == torch.inf and self.vlm.model.dtype != torch.float32
                expect(cut or gap <= slack * self._tolerance(own), f"token {at} differs, by {gap:.3g} in its score")
        total = len(first) * len(scores)
        return f"{equal} of {total} tokens equal" + ("" if equal == total else "; the rest follow a near-tie")

    def _stock(self, inputs: Any) -> Any:
        return self.vlm.model.generate(**inputs, **self.common, return_dict_in_generate=True, output_scores=True)

    def _compared(self, stock: Any, ours: Any) -> str:
        distance = float((ours.scores[0] - stock.scores[0]).nan_to_num(0).abs().max())
        expect(distance <= self._tolerance(stock.scores[0]), f"the first logits differ by up to {distance:.3g}")
        return f"{self._agreement(stock, ours, stock.scores)}; first logits within {distance:.1g}"

    def alone(self) -> str:
        return self._compared(self._stock(self.single), self.ours(self.single, output_scores=True))

    def of_a_video(self) -> str:
        return self._compared(self._stock(self.video), self.ours(self.video, output_scores=True))

    def in_a_batch(self) -> str:
        """Padding changes some models' own results. A request must then give what stock gives for it alone."""
        try:
            batch = self.inputs(*self.questions)
        except ValueError as error:
            raise UnsupportedError(f"The processor makes no batch of unequal images: {error}") from error
        ours = self.ours(batch, output_scores=True)
        with suppress(Mismatch):
            return self._compared(self._stock(batch), ours)
        for row, question in enumerate(self.questions):
            scores = [own[row : row + 1] for own in ours.scores]
            own = SimpleNamespace(sequences=ours.sequences[row : row + 1], scores=scores)
            self._compared(self._stock(self.inputs(question)), own)
        return "each row equals stock's answer to it alone, which stock's own batch does not"

    def drafting(self, methods: Sequence[Method], drafters: Sequence[Method] = ()) -> str:
        """By default with a table that has seen this very answer, so that long drafts are accepted."""
        inputs = self.about(methods)
        plain = self.ours(inputs, methods, output_scores=True, output_logits=True)
        if not drafters:
            self.ours(inputs, [*methods, *(drafters := [NGram(nodes=8)])])
        sizing = [] if any(isinstance(own, Drafter) and own.size for own in drafters) else [_TreeSize()]
        drafted = self.ours(inputs, [*methods, *drafters, *sizing], output_logits=True)
        agreement = self._agreement(plain, drafted, plain.scores, slack=1 + 3 * len(methods))
        same = int((plain.sequences == drafted.sequences)[0, -len(plain.logits) :].cumprod(0).sum())
        for at, (first, second) in enumerate(zip(plain.logits[:same], drafted.logits, strict=False)):
            distance = float((first - second).abs().max())
            expect(distance <= self._tolerance(first), f"the logits of token {at} differ by up to {distance:.3g}")
        return f"{agreement}, {_yield(drafted.stats[0], is_trained=any(isinstance(own, MSD) for own in drafters))}"

    def together(self, methods: Sequence[Method]) -> str:
        """`drafting`, with their own drafters if they have any; or a plain run, if their search takes none."""
        try:
            return self._together(methods)
        except UnsupportedError:
            if self.adapter.embeds_prompts:
                raise
        # With no adapter, only a question has the raw image that some methods need.
        options = {"max_side": self.max_side, "max_new_tokens": self.common["max_new_tokens"], **self.options}
        answer = self.vlm.ask(self.image, _PROMPT, methods=methods, seed=0, **options, **_search_for(methods))
        return f"{len(answer.tokens)} tokens, by ask"

    def _together(self, methods: Sequence[Method]) -> str:
        drafters = [method for method in methods if isinstance(method, Drafter) and not isinstance(method, Guide)]
        has_guard = any(isinstance(method, Guard) for method in methods)  # so there are no scores to judge a tie by
        if has_guard or (not drafters and not takes_drafter(methods)):
            return f"{self.ours(self.about(methods), methods).stats[0].new_tokens} tokens"
        return self.drafting([method for method in methods if method not in drafters], drafters)

    @torch.no_grad()
    def picture(self) -> str:
        """What methods rely on: pixels that can be read and replaced, and tokens that know their place."""
        adapter = self.adapter
        if not adapter.embeds_prompts:
            raise UnsupportedError("This model has no adapter, so no method takes its images apart.")
        (visual,) = adapter.chat(*conversation(self.image, _PROMPT, None), self.max_side).images
        visual = replace(visual, source=None)
        canvas = adapter.canvas(visual)
        expect(canvas.ndim == 3 and len(canvas) == 3, f"the canvas has the shape {tuple(canvas.shape)}")
        mirrored = adapter.with_canvas(visual, canvas.flip(2))
        expect(mirrored.pixels.shape == visual.pixels.shape, "with_canvas changes the shape of the pixels")
        expect(torch.equal(adapter.canvas(mirrored), canvas.flip(2)), "canvas does not undo with_canvas")
        features = adapter.features(visual)
        expect(not torch.equal(adapter.features(mirrored).embeds, features.embeds), "encode ignores the new pixels")
        boxes = features.boxes[features.boxes.any(1)]
        expect(features.boxes.shape == (visual.tokens, 4) and len(boxes), "encode must give one box per token")
        hull = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)])
        expect(torch.allclose(hull, torch.tensor([0.0, 0, 1, 1])), "the tokens' boxes do not span the picture")
        return f"{visual.tokens} tokens for {canvas.shape[2]} by {canvas.shape[1]} pixels"

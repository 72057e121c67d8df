"""Asking a vision-language model about images."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL.Image import Image

from mmdecode.adapters import adapt
from mmdecode.api.chat import Images, Question, conversation
from mmdecode.api.explain import ExplainedToken, TokenRecorder, explain
from mmdecode.api.setup import HFGenerationSetup
from mmdecode.api.specs import Methods, resolve
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request, RequestState, Stats
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_PROMPT
from mmdecode.dropping.picture import draw_kept
from mmdecode.engine.engine import Engine, check_length
from mmdecode.errors import MMDecodeError, require
from mmdecode.search.sampler import TreeSampler


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # the end token included
    stats: Stats
    seed: int
    explanation: list[ExplainedToken] | None = None  # one per token, with `explain=True`
    kept: Image | None = None  # with `show_kept=True`: the patches that survived dropping, stage by stage

    def __str__(self) -> str:
        return self.text


class InputProcessor:
    """One set of methods and options on one model, checked once and then used for any number of questions."""

    def __init__(
        self,
        vlm: VLM,
        methods: Methods = None,
        *,
        max_side: int | None = None,
        system: str | None = None,
        explain: bool = False,
        show_kept: bool = False,
        batch_size: int = 8,
        memory: EncoderCache | None = None,
        runtime: str = "auto",
        compile: bool = False,
        **options: Any,
    ) -> None:
        require(max_side is None or (isinstance(max_side, int) and max_side > 0), "max_side must be 1 pixel or more.")
        require(isinstance(batch_size, int) and batch_size > 0, "batch_size must be 1 or more.")
        self.adapter = adapt(vlm.model, vlm.processor)
        self.methods, self.max_side, self.system = resolve(methods), max_side, system
        self.explain, self.show_kept = explain, show_kept
        self.options = _generation_options(options)
        beams = self._setup(Prompt((0,))).beams
        self.engine = Engine(
            self.adapter,
            self.methods,
            beams=beams,
            batch_size=batch_size,
            memory=memory,
            runtime=runtime,
            compile=compile,
        )

    def _setup(self, prompt: Prompt) -> HFGenerationSetup:
        ids = torch.tensor([prompt.ids], device=self.adapter.device)
        return HFGenerationSetup.make(self.adapter, ids, torch.ones_like(ids), self.methods, self.options)

    def prompt(self, images: Images, question: Question) -> Prompt:
        prompt = self.adapter.chat(*conversation(images, question, self.system), self.max_side)
        check_length(self.adapter, prompt)
        return prompt

    def request(self, prompt: Prompt, seed: int, **fields: Any) -> Request:
        (request,) = self._setup(prompt).requests([prompt], [seed], **fields)
        if self.explain and request.annotate is None:
            return replace(request, annotate=TokenRecorder(request, isinstance(self.engine.search, TreeSampler)))
        return request

    def ask(self, images: Images, question: Question, seed: int, **fields: Any) -> Request:
        """A request whose clock includes reading and preparing its images."""
        created = time.perf_counter()
        return self.request(self.prompt(images, question), seed, created=created, **fields)

    def answer(self, row: RequestState) -> Answer:
        explanation = None
        if isinstance(row.request.annotate, TokenRecorder):
            explanation = explain(row.tokens, row.notes, self.adapter.text)
            row.stats.counts["overridden"] = sum(token.overridden for token in explanation)
        kept = draw_kept(row) if self.show_kept else None
        return Answer(self.adapter.text(row.tokens).strip(), row.tokens, row.stats, row.request.seed, explanation, kept)


def _generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy unless a temperature is given, and then with no cut-off that the caller did not ask for."""
    options = {name: value for name, value in given.items() if value is not None}
    for name in ("num_return_sequences", "return_dict_in_generate", "output_scores", "output_logits"):
        require(name not in options, f"{name} is an option of mm.generate. For several answers, use ask_many.")
    temperature = options.pop("temperature", 1.0 if options.get("do_sample") else 0.0)
    require(isinstance(temperature, int | float) and 0 <= temperature < torch.inf, "temperature must be 0 or more.")
    options["do_sample"] = bool(temperature and options.get("do_sample", True))
    if options["do_sample"]:
        options = {"temperature": float(temperature), "top_k": 0, "top_p": 1.0, **options}
    else:
        for name in options.keys() & {"top_k", "top_p", "min_p"}:
            raise MMDecodeError(f"{name} only affects sampling. Give a temperature above 0, or leave it out.")
    if "repetition_penalty" in options:
        options["repetition_penalty"] = float(options["repetition_penalty"])
    if "max_length" not in options:
        options.setdefault("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
    return options


class Stream:
    """Iterates over an answer's text as it is made. Once it is exhausted, `answer` holds the whole."""

    def __init__(self, asking: InputProcessor, request: Request) -> None:
        self.answer: Answer | None = None
        self._asking, self._sent = asking, ""
        self._passes = asking.engine.passes([request])

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        for (row,) in self._passes:
            if row.finished:
                self.answer = self._asking.answer(row)
            # A character can span several tokens, and shows as U+FFFD until its last one arrives.
            text = self.answer.text if self.answer else self._asking.adapter.text(row.tokens).rstrip("\ufffd").strip()
            if len(text) > len(self._sent) and (self.answer or text.startswith(self._sent)):
                piece, self._sent = text[len(self._sent) :], text
                return piece
        raise StopIteration

    def close(self) -> None:
        """Stop decoding and free the cache. Dropping the stream does the same."""
        self._passes = iter(())


class VLM:
    """A vision-language model and its processor. `mm.load` and `mm.wrap` make one; threads may share it.

    Its methods take these options:

    - `methods`: method objects or specs, such as `["vcd:alpha=0.5", "ngram"]`.
    - `max_side`: the longest image side that the model sees.
    - `system`: a system message.
    - `explain`: fill in `Answer.explanation`, which says per token what the guides did.
    - `show_kept`: fill in `Answer.kept`, a picture of the patches that a dropper kept.
    - `temperature`: 0, the default, is greedy.
    - `runtime`, `compile`: see `docs/runtimes.md`.
    - transformers' generation options, such as `max_new_tokens`, `top_p`, `num_beams` and `stop_strings`.
    """

    def __init__(self, model: Any, processor: Any = None) -> None:
        self.model = model
        self.processor = adapt(model, processor).processor

    def ask(
        self, image: Images = None, prompt: Question = DEFAULT_PROMPT, *, seed: Seed = None, **options: Any
    ) -> Answer:
        """Answer one question, or continue a conversation, about one image, several or none."""
        asking = InputProcessor(self, **options)
        (row,) = asking.engine.run([asking.ask(image, prompt, row_seeds(seed, 1)[0])])
        return asking.answer(row)

    def stream(
        self, image: Images = None, prompt: Question = DEFAULT_PROMPT, *, seed: Seed = None, **options: Any
    ) -> Stream:
        """`ask`, in pieces of text. Nothing runs in the background: each piece is decoded when it is asked for."""
        asking = InputProcessor(self, **options)
        return Stream(asking, asking.ask(image, prompt, row_seeds(seed, 1)[0]))

    def ask_many(
        self,
        images: Sequence[Any] | Images,
        prompts: str | Sequence[Question] | None = None,
        *,
        seed: Seed = None,
        batch_size: int = 8,
        **options: Any,
    ) -> list[Answer]:
        """Answer many questions, `batch_size` at a time, in order. An image that recurs is encoded once.

        Give a list of images and a list of prompts, either of which may be a single one for all; or give one list
        of `(image, prompt)` tuples.
        """
        pairs = _pairs(images, prompts)
        asking = InputProcessor(self, batch_size=batch_size, memory=EncoderCache(), **options)
        seeds = row_seeds(seed, len(pairs))
        requests = (asking.ask(*pair, seeds[index], tag=index) for index, pair in enumerate(pairs))
        answers = {row.request.tag: asking.answer(row) for row in asking.engine.run(requests)}
        return [answers[index] for index in range(len(pairs))]


def _pairs(images: Any, prompts: str | Sequence[Question] | None) -> list[tuple[Images, Question]]:
    many = isinstance(images, list | tuple | Iterator)
    listed = list(images) if many else [images]
    if prompts is None:
        return [item if isinstance(item, tuple) and len(item) == 2 else (item, DEFAULT_PROMPT) for item in listed]
    questions = [prompts] * len(listed) if isinstance(prompts, str) else list(prompts)
    listed = listed if many else listed * len(questions)
    require(
        len(listed) == len(questions), f"Got {len(listed)} images and {len(questions)} prompts; the counts must match."
    )
    return list(zip(listed, questions, strict=True))

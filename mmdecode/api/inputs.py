"""From images, text and keywords to the engine's requests, and from its outputs to answers."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from mmdecode.adapters.chat_template import continues
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.answer import Answer
from mmdecode.api.constraints import constraint_for
from mmdecode.api.explain import TokenRecorder, explain
from mmdecode.api.foreign import own_copies
from mmdecode.api.media import MediaReader
from mmdecode.api.messages import Images, Question, conversation
from mmdecode.api.setup import OPENAI_OPTIONS, HFGenerationSetup
from mmdecode.api.specs import Methods, resolve
from mmdecode.core.claims import Claim
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.defaults import DEFAULT_MAX_NEW_TOKENS
from mmdecode.dropping.picture import draw_kept
from mmdecode.engine.methods import check_methods
from mmdecode.engine.tasks import check_length
from mmdecode.errors import UnsupportedError, require
from mmdecode.search.processors import own_rules
from mmdecode.verification.whole_sentences import WholeSentences

MAX_CAPTION = 20_000  # characters, of one that is audited
_WHOLE_SENTENCES = WholeSentences()
CUT_OFFS = {"top_k": 0, "top_p": 1, "min_p": 0}  # with the value at which each cuts nothing


def check_max_side(max_side: object) -> None:
    require(max_side is None or (isinstance(max_side, int) and max_side > 0), "max_side must be 1 pixel or more.")


def chat_prompt(
    adapter: VisionAdapter,
    images: Images,
    question: Question,
    system: str | None,
    max_side: int | None,
    reader: MediaReader,
) -> Prompt:
    messages, opened = conversation(images, question, system, reader)
    return replace(adapter.chat(messages, opened, max_side), continues=continues(messages))


class InputProcessor:
    """One set of methods and options on one model, checked once and then used for any number of questions.

    With `several`, each request gets its own copy of the caller's logits processors and stopping criteria.
    """

    def __init__(
        self,
        adapter: VisionAdapter,
        methods: Methods = None,
        several: bool = True,
        /,
        *,
        max_side: int | None = None,
        frames: int | None = None,
        fps: float | None = None,
        system: str | None = None,
        explain: bool = False,
        show_kept: bool = False,
        schema: Any = None,
        regex: str | re.Pattern[str] | None = None,
        choices: Sequence[str] | None = None,
        top_logprobs: int | None = None,
        whole_sentences: bool | None = False,
        **options: Any,
    ) -> None:
        check_max_side(max_side)
        require(whole_sentences in (True, False, None), "whole_sentences must be True or False.")
        if show_kept and not adapter.embeds_prompts:
            raise UnsupportedError("show_kept needs an adapter that knows each token's place, and this model has none.")
        self.adapter = adapter
        self.methods = resolve(methods)
        self.several = several
        self.max_side = max_side
        self.reader = MediaReader.of(adapter, frames, fps, self.methods)
        self.system = system
        self.explain = explain
        self.show_kept = show_kept
        self.schema = schema
        self.top_logprobs = top_logprobs
        self._own_params: dict[str, Any] = {
            **{name: value for name in OPENAI_OPTIONS if (value := options.pop(name, None)) is not None},
            "logprobs": 0 if top_logprobs is None else top_logprobs,
            "constraint": constraint_for(adapter, schema, regex, choices),
            "trimmer": _WHOLE_SENTENCES if whole_sentences else None,
        }
        self.options = _generation_options(options)
        self.pattern = self._build(Prompt((0,)))  # a request with all but its prompt and seed
        check_methods(self.methods, adapter)

    def prompt(self, images: Images, question: Question) -> Prompt:
        prompt = chat_prompt(self.adapter, images, question, self.system, self.max_side, self.reader)
        check_length(self.adapter, prompt, self.methods)
        return prompt

    def request(self, prompt: Prompt, seed: int, **fields: Any) -> Request:
        """`fields` are those of `Request`."""
        # Processors that read no prompt serve every request, and are then applied to all of them at once.
        reusable = self.pattern.rules.shareable and "max_length" not in self.options
        request = self.pattern if reusable else self._build(prompt)
        fields.setdefault("created", time.perf_counter())
        request = replace(
            request, prompt=prompt, params=replace(request.params, seed=seed), methods=self.methods, **fields
        )
        if self.explain and request.annotate is None:
            return replace(request, annotate=TokenRecorder(request))
        return request

    def ask(self, images: Images, question: Question, seed: int, **fields: Any) -> Request:
        """A request whose clock includes reading and preparing its images."""
        created = time.perf_counter()
        return self.request(self.prompt(images, question), seed, created=created, **fields)

    def audit(self, prompt: Prompt, caption: str, **fields: Any) -> Request:
        """A request in which the guards judge `caption`, and nothing is decoded."""
        require(isinstance(caption, str), f"A caption is text, not {caption!r:.40}.")
        require(
            len(caption) <= MAX_CAPTION, f"A caption has {len(caption):,} characters; at most {MAX_CAPTION:,} work."
        )
        return self.request(prompt, answer=self.adapter.tokenize(caption), **{"seed": 0, **fields})

    def answer(self, output: RequestOutput) -> Answer:
        row, explanation = output.row, None
        if self.explain and row.request.answer is None:
            explanation = explain(output, self.adapter.text)
            row.stats.counts["overridden"] = sum(token.overridden for token in explanation)
        text, trimmed = output.text, output.trimmed
        return Answer(
            text,
            output.tokens,
            row.stats,
            row.request.seed,
            explanation,
            kept=draw_kept(row) if self.show_kept else None,
            claims=_within(output.claims, text) if trimmed else output.claims,
            confidence=output.confidence,
            unforced_confidence=output.unforced_confidence,
            logprobs=None if self.top_logprobs is None else output.logprobs,
            probabilities=output.probabilities,
            schema=self.schema,
            trimmed=trimmed,
        )

    def _build(self, prompt: Prompt) -> Request:
        ids = torch.tensor([prompt.ids], device=self.adapter.device)
        options = own_copies(self.options) if self.several else self.options
        setup = HFGenerationSetup.make(self.adapter, ids, torch.ones_like(ids), self.methods, options)
        (request,) = setup.requests([prompt], [0], self.methods)
        params = replace(request.params, **self._own_params)
        return replace(
            request, params=params, processors=request.rules.extended(*own_rules(params, prompt, self.adapter))
        )


def _within(claims: list[Claim] | None, text: str) -> list[Claim] | None:
    return claims and [claim for claim in claims if claim.end <= len(text) or claim.start == claim.end]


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
        for name, neutral in CUT_OFFS.items():
            is_neutral = options.pop(name, neutral) == neutral
            require(is_neutral, f"{name} only affects sampling. Give a temperature above 0, or leave it out.")
    if "repetition_penalty" in options:
        options["repetition_penalty"] = float(options["repetition_penalty"])
    if "max_length" not in options:
        options.setdefault("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
    return options

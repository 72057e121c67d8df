"""Asking a vision-language model about images and videos."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mmdecode import compat
from mmdecode.adapters import adapt
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.answer import Answer, Stream
from mmdecode.api.calibration import Calibration, calibrate
from mmdecode.api.call import ONE_CALL, Call
from mmdecode.api.chat import Chat
from mmdecode.api.fast import choose
from mmdecode.api.inputs import InputProcessor, chat_prompt, check_max_side
from mmdecode.api.media import MediaReader
from mmdecode.api.messages import DESCRIBE, Images, Question
from mmdecode.api.specs import Methods
from mmdecode.core.approximation import EXACT, Approximation, FastOptions
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.core.prompt import Prompt
from mmdecode.core.request import Request
from mmdecode.defaults import DETAILED_PROMPT, MARK
from mmdecode.errors import MMDecodeError, require
from mmdecode.utils.look_ahead import Prepared
from mmdecode.verification import Verify


class VLM:
    """A vision-language model and its processor. `mm.load` and `mm.wrap` make one; threads may share it.

    Its methods take these options:

    - `methods`: method objects or specs, such as `["vcd:alpha=0.5", "ngram"]`.
    - `max_side`: the longest image side that the model sees.
    - `frames`, `fps`: how many frames of a video it sees, in all or per second. See `docs/video.md`.
    - `system`: a system message.
    - `explain`: fill in `Answer.explanation`, which says per token what the guides did.
    - `show_kept`: fill in `Answer.kept`, a picture of the frames and patches that a dropper kept.
    - `schema`, `regex`, `choices`: the form that the answer must have. See `Answer.parsed` and `probabilities`.
    - `top_logprobs`: fill in `Answer.logprobs`, with this many alternatives for each token.
    - `whole_sentences`: end on a whole sentence within `max_new_tokens`, and stop at a loop. See `Answer.trimmed`.
    - `temperature`: 0, the default, is greedy.
    - `stop`, `logit_bias`, `frequency_penalty`, `presence_penalty`: as in OpenAI's API.
    - `draft`: add `NGram` unless there is a drafter or beam search. "auto" does so in float32 only.
    - `runtime`, `compile`: see `docs/runtimes.md`.
    - transformers' generation options, such as `max_new_tokens`, `top_p`, `num_beams` and `stop_strings`.
    """

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        fast: bool = False,
        encoder_precision: str | None = None,
        decoder_precision: str | None = None,
    ) -> None:
        adapter = adapt(model, processor)
        self._given = model if isinstance(model, VisionAdapter) else None
        self.model = model if self._given is None else adapter.model
        self.processor = adapter.processor
        self.fast_options = FastOptions(fast, encoder_precision, decoder_precision)
        self._choice: tuple[object, Approximation] = (None, EXACT)  # and the build of the model that it was made for
        if self.fast_options:
            logging.getLogger(__name__).info("mmdecode runs this model as: %s", self.approximation)

    @property
    def adapter(self) -> VisionAdapter:
        """The one that was wrapped, or else a new one for the model as it is now."""
        adapter = self._given or adapt(self.model, self.processor)
        if self.fast_options == FastOptions():
            return adapter
        parts = [(type(module), compat.user_hooks(module)) for module in self.model.modules()]
        build, (chosen_for, chosen) = (adapter.device, self.model.dtype, parts), self._choice
        if build != chosen_for:
            chosen = choose(self.fast_options, adapter)
            self._choice = build, chosen
        return adapter.approximated(chosen)

    @property
    def approximation(self) -> Approximation:
        """What `fast` and the precisions have come to on this model and device. Print it to see."""
        return self.adapter.approximation

    def ask(self, image: Images = None, prompt: Question = DESCRIBE, *, seed: Seed = None, **options: Any) -> Answer:
        """Answer one question, or continue a conversation, about images, videos or neither.

        Without a `prompt`, the model is asked to describe the image or the video.
        """
        call = Call(self.adapter, False, **options)
        (output,) = call.run([call.ask(image, prompt, row_seeds(seed, 1)[0])])
        return call.answer(output)

    def stream(self, image: Images = None, prompt: Question = DESCRIBE, *, seed: Seed = None, **options: Any) -> Stream:
        """`ask`, in pieces of text. Nothing runs in the background: each piece is decoded when it is asked for."""
        call = Call(self.adapter, False, replace(ONE_CALL, detokenize=True), **options)
        return Stream(call.engine.steps([call.ask(image, prompt, row_seeds(seed, 1)[0])]), call.answer)

    def audit(self, image: Images, caption: str, *, methods: Methods = MARK, **options: Any) -> Answer:
        """Check a caption that was written elsewhere. With `methods="verify"`, what is denied is also taken out."""
        call = Call(self.adapter, False, methods=methods, **options)
        prompt = call.prompt(image, DESCRIBE)
        require(prompt.images, "An audit needs the image that the caption is about.")
        (output,) = call.run([call.audit(prompt, caption)])
        return call.answer(output)

    def calibrate(
        self, images: Sequence[Any], prompt: str = DETAILED_PROMPT, *, method: Verify | str = "verify", **options: Any
    ) -> Calibration:
        """Find `Verify`'s threshold for this model from some varied photos, which need no labels."""
        return calibrate(self.adapter, images, prompt, method, options)

    def chat(self, *, seed: Seed = None, **options: Any) -> Chat:
        """Begin a conversation that keeps its cache. It takes the options of `ask`."""
        return Chat(self.adapter, seed, options)

    def prompt(
        self,
        image: Images = None,
        prompt: Question = DESCRIBE,
        *,
        max_side: int | None = None,
        frames: int | None = None,
        fps: float | None = None,
        system: str | None = None,
    ) -> Prompt:
        """A question as the processor prepares it, for a `Request` of your own."""
        check_max_side(max_side)
        adapter = self.adapter
        return chat_prompt(adapter, image, prompt, system, max_side, MediaReader.of(adapter, frames, fps))

    def request(
        self,
        image: Images = None,
        prompt: Question = DESCRIBE,
        *,
        methods: Methods = None,
        seed: Seed = None,
        tag: Any = None,
        **options: Any,
    ) -> Request:
        """What `ask` would decode, for an `Engine`. Like `ask`, it follows the model's generation config."""
        for name in ("explain", "show_kept"):
            require(not options.get(name), f"{name} is part of an `Answer`, which an engine does not make. Use ask.")
        request = InputProcessor(self.adapter, methods, **options).ask(image, prompt, row_seeds(seed, 1)[0], tag=tag)
        return replace(request, made_for=(request.prompt, request.params))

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
        call = Call(self.adapter, len(pairs) > 1, batch_size=batch_size, **options)
        seeds = row_seeds(seed, len(pairs))
        with call.preparing(lambda pair: call.prompt(*pair), pairs) as prepared:
            requests = (
                call.request(_prompt_at(index, entry), seeds[index], created=entry.start_time(), tag=index)
                for index, entry in enumerate(prepared)
            )
            answers = {output.tag: call.answer(output) for output in call.run(requests)}
        return [answers[index] for index in range(len(pairs))]


def _prompt_at(index: int, entry: Prepared[Any, Prompt]) -> Prompt:
    try:
        return entry.result()
    except MMDecodeError as error:
        raise type(error)(f"The item at index {index}: {error}") from None


def _pairs(images: Any, prompts: str | Sequence[Question] | None) -> list[tuple[Images, Question]]:
    many = isinstance(images, list | tuple | Iterator) and not hasattr(images, "read")  # a file iterates over lines
    listed = list(images) if many else [images]
    if prompts is None:
        return [item if isinstance(item, tuple) and len(item) == 2 else (item, DESCRIBE) for item in listed]
    questions = [prompts] * len(listed) if isinstance(prompts, str) else list(prompts)
    listed = listed if many else listed * len(questions)
    require(
        len(listed) == len(questions), f"Got {len(listed)} images and {len(questions)} prompts; the counts must match."
    )
    return list(zip(listed, questions, strict=True))

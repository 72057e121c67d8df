"""An adapter that knows nothing of its model's encoder, and leaves the prompt's embedding to the model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig

from mmdecode import compat
from mmdecode.adapters.chat_template import Messages, plain_text
from mmdecode.adapters.features import Features
from mmdecode.adapters.generic import stepping
from mmdecode.adapters.generic.batches import split_images
from mmdecode.adapters.generic.inputs import (
    OF_VIDEO,
    PIXELS,
    is_per_token,
    parameters,
    realigned,
    refuse_other_media,
    runs,
)
from mmdecode.adapters.generic.visual import Images, image_inputs, is_one_picture
from mmdecode.adapters.video import Medium, video_arguments
from mmdecode.adapters.vision import VisionAdapter, unpadded
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.model import Runtime
from mmdecode.core.past import Past
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt, Visual
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.runner.layer_spec import NeedsOwnForward
from mmdecode.runner.stack import home
from mmdecode.utils.video import Video

# Names of the tokens that stand for an image, and of those that a processor puts around and between its parts.
_PLACEHOLDER = re.compile(r"(image|image_patch|image_placeholder|img_context|media_placeholder)(_token)?_(id|index)")
_VIDEO_PLACEHOLDER = re.compile(r"video_token_(id|index)")
_DELIMITER = re.compile(r"(\w*(image|video|vision|patch)\w*|[be]oi)_token_(id|index)")
_DELIMITER_TEXT = re.compile(
    r"ima?ge?|video|vision|media|patch|tile|slice|row_\d|^<?\|?[be]oi|^\|NEWLINE|^<im_", re.IGNORECASE
)
_PLACES = "image_embeds_position_mask"  # Kosmos fills its images' places with ordinary ids
_GAP = re.compile(r"[\W\d]{0,8}")  # what may stand between two parts of an image: line breaks and numbers
# Their processors put the images' markers before the text themselves.
_ADDS_MARKERS = frozenset({"blip-2", "instructblip", "fuyu", "kosmos-2", "kosmos-2.5"})
_NOT_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids", "inputs_embeds", "labels", "use_cache"})
_NOT_INPUTS |= {"logits_to_keep", "output_attentions", "output_hidden_states", "return_dict", "mm_encoder_outputs"}
_NOT_INPUTS |= {"cache_position", "is_first_iteration", "next_sequence_length", *compat.CACHE_KEYWORDS}


def _counts(rows: Sequence[Sequence[int]], placeholders: frozenset[int]) -> list[int]:
    return [sum(token in placeholders for token in row) for row in rows]


class GenericAdapter(VisionAdapter):
    embeds_prompts = False
    reads_video = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        self.model = model
        config = model.config.get_text_config(decoder=True)
        self.device = home(self.generator.get_input_embeddings())
        self.depth = config.num_hidden_layers
        self.vocabulary = min(config.vocab_size, getattr(self.head, "out_features", config.vocab_size))
        self.context = getattr(config, "max_position_embeddings", None)
        self._of_images = self._configured(_PLACEHOLDER)
        self.placeholders = self._of_images | self._configured(_VIDEO_PLACEHOLDER)
        self._marks = self.placeholders | self._configured(_DELIMITER)
        self.image_token = min(self._of_images, default=-1)
        if processor is not None:
            self.processor = processor

    def _configured(self, names: re.Pattern[str]) -> frozenset[int]:
        configs = (self.model.config, getattr(self.model.config, "vision_config", None))
        settings = [(own, name) for own in configs if isinstance(own, PreTrainedConfig) for name in vars(own)]
        values = [getattr(own, name) for own, name in settings if names.fullmatch(name)]
        return frozenset(value for value in values if isinstance(value, int))

    @cached_property
    def generator(self) -> Any:
        """Some models only encode the image, and then call the `generate` of a language model inside them."""
        if type(self.model).generate is GenerationMixin.generate:
            return self.model
        return next((own for own in self.model.children() if isinstance(own, GenerationMixin)), self.model)

    @property
    def decoder(self) -> Any:
        """The innermost of the modules that pass for it."""
        outer, inner = None, self.generator
        while inner is not outer and hasattr(inner, "get_decoder"):
            outer, inner = inner, inner.get_decoder()
        return getattr(inner, "model", inner)

    @property
    def head(self) -> Any:
        """It may belong to a language model inside."""
        holders = (own for own in (self.generator, *self.generator.children()) if hasattr(own, "get_output_embeddings"))
        return next((head for own in holders if (head := own.get_output_embeddings()) is not None), None)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(sorted(parameters(type(self.model)) - _NOT_INPUTS))

    # The engine's side.

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        raise NeedsOwnForward(f"mmdecode has no adapter for this {self.model.config.model_type} model")

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        ids = torch.tensor(prompt.ids)
        inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None], **self._per_token(prompt)}
        for visual in prompt.images:
            inputs |= image_inputs(visual)
        layout = Layout.text(ids)
        if prompt.images:
            layout = replace(layout, image=torch.isin(ids, torch.tensor([*self.placeholders])).long() - 1)
        return EmbeddedPrompt(layout, torch.empty(len(ids), 0), inputs=inputs)

    def _per_token(self, prompt: Prompt) -> dict[str, Tensor]:
        """Token types and the like, for the prompt as it is now. Those that point at images go with the images."""
        before = prompt.extras.get("ids", prompt.ids)
        given: Mapping[str, Tensor] = prompt.extras.get("per_token", {})
        kept = {name: values for name, values in given.items() if prompt.images or name.endswith("token_type_ids")}
        if before != prompt.ids:
            kept = {name: realigned(values, before, prompt.ids, self._marks) for name, values in kept.items()}
        return {name: values[None] for name, values in kept.items()}

    def empty_past(self) -> Past:
        return Past()

    def forward(self, piece: EmbeddedPrompt, past: Past, hidden_states: bool) -> Any:
        if piece.inputs is None:
            self._refuse("A branch that is built from embeddings")
        inputs = {name: own.to(self.device) if isinstance(own, Tensor) else own for name, own in piece.inputs.items()}
        if hidden_states:
            compat.keep_capturing_hooks_single(self.decoder)
        if any(map(PIXELS.fullmatch, inputs)):
            output = stepping.first_pass(self.model, inputs, past, hidden_states)
        else:
            output = self._without_images(inputs, past, hidden_states)
        # Llama 4 scales its queries by their place in the cache, which padding would move.
        past.rigid |= bool(getattr(self.decoder.config, "attn_temperature_tuning", False))
        return output

    def _without_images(self, inputs: Mapping[str, Any], past: Past, hidden_states: bool) -> Any:
        """A model that wraps its language model's `generate` insists on an image, so the inner one is called."""
        try:
            return stepping.first_pass(self.generator, inputs, past, hidden_states)
        except ValueError as error:
            raise UnsupportedError(
                f"{type(self.model).__name__} cannot run without an image, as M3ID or a question without one would "
                f"have it: {error} VCD, RITUAL and ICD keep the image."
            ) from error

    def extend(self, tokens: Tensor, positions: Tensor, past: Past, hidden_states: bool) -> Any:
        return stepping.next_pass(self.generator, tokens, past, hidden_states)

    # From the processor's output to prompts.

    def split(self, ids: Tensor, mask: Tensor | None, inputs: Mapping[str, Any]) -> list[Prompt]:
        names = self.input_names
        given = {name: value for name, value in inputs.items() if name in names and value is not None}
        refuse_other_media(given)
        rows = unpadded(ids, mask)
        shown = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        per_token = {name: given.pop(name) for name in [*given] if is_per_token(name, given[name], ids)}
        if _PLACES in per_token and per_token[_PLACES].to(shown.device)[~shown].any():
            raise UnsupportedError(
                f"{_PLACES} puts an image on padding. Give one row at a time, with its attention_mask."
            )

        tokens = _counts(rows, self.placeholders)
        prompts = []
        for number, (row, share) in enumerate(zip(rows, self._shares(rows, given), strict=True)):
            own = {name: values[number][shown[number].to(values.device)] for name, values in per_token.items()}
            images = Images.of(share, tokens[number])
            require(images or not tokens[number], "The prompt has image placeholders, and no image came with it.")
            extras = {"ids": tuple(row), "per_token": own}
            prompts.append(Prompt(tuple(row), (images,) if images else (), extras))
        return prompts

    def _shares(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each row's part of the images, and of the videos. Some models give frames the placeholder of images."""
        videos = {name: value for name, value in inputs.items() if OF_VIDEO.fullmatch(name)}
        images = {name: value for name, value in inputs.items() if name not in videos}
        of_videos = self.placeholders - self._of_images
        of_videos = of_videos if any(_counts(rows, of_videos)) else self._of_images

        def split(own: Mapping[str, Any], placeholders: frozenset[int]) -> list[dict[str, Any]]:
            # Between two images, or only between two parts of one, may stand a delimiter.
            marks = (placeholders, self._marks)
            guesses = [[len(runs([token in kind for token in row])) for row in rows] for kind in marks]
            return split_images(own, _counts(rows, placeholders), guesses)

        shares = zip(split(images, self._of_images), split(videos, of_videos), strict=True)
        return [own_images | own_videos for own_images, own_videos in shares]

    @cached_property
    def markers(self) -> set[str]:
        named = [getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video")]
        spelt = self.processor.tokenizer.convert_ids_to_tokens([*self.placeholders])
        return {str(text) for text in (*named, *spelt) if text}

    def render(self, messages: Messages) -> str:
        """A model with no chat template is given the words as they are, after its images' markers."""
        if getattr(self.processor, "chat_template", None):
            return super().render(messages)
        kinds = [part["type"] for message in messages for part in message["content"] if part["type"] != "text"]
        markers = [str(getattr(self.processor, f"{kind}_token", "")) for kind in kinds]
        return "".join(() if self.model.config.model_type in _ADDS_MARKERS else markers) + plain_text(messages)

    def processor_inputs(self, texts: list[str], images: Sequence[Sequence[Image]]) -> dict[str, Any]:
        kind = self.model.config.model_type
        if kind == "idefics":  # it would put separate images after the question, whose tokens could not see them
            return {"text": [[*own, text] for own, text in zip(images, texts, strict=True)]}
        inputs = super().processor_inputs(texts, images)
        if kind == "got_ocr2" and any(images):  # it takes a nested list for the pages of one document
            inputs["images"] = [image for own in images for image in own]
        return inputs

    def chat(self, messages: Messages, images: Sequence[Medium], max_side: int | None = None) -> Prompt:
        self.check_text(messages)
        sources, _ = self.fitted(images, max_side)
        videos = [own for own in sources if isinstance(own, Video)]
        stills = [own for own in sources if not isinstance(own, Video)]
        try:
            inputs = self.process([messages], [stills], **video_arguments(videos)).to(dtype=self.model.dtype)
        except ValueError as error:
            raise UnsupportedError(
                f"The processor of {type(self.model).__name__} takes no question with {len(stills)} images"
                f"{f' and {len(videos)} videos' if videos else ''}: {error}"
            ) from error
        (prompt,) = self.split(inputs["input_ids"], inputs.get("attention_mask"), inputs)
        takes_places = self.placeholders or hasattr(self.model.config, "video_token_id")
        has_place = not (self.placeholders if videos else self._of_images).isdisjoint(prompt.ids)
        if sources and not (prompt.images and (has_place or not takes_places)):
            raise UnsupportedError(
                f"The processor of {type(self.model).__name__} puts no {'video' if videos else 'image'} into a "
                "question. Prepare the inputs as its model card shows, and call mm.generate."
            )
        return replace(prompt, images=tuple(Images.showing(visual, sources) for visual in prompt.images))

    # For methods that rewrite a prompt.

    @cached_property
    def _delimiters(self) -> frozenset[int]:
        try:
            added = self.processor.tokenizer.get_added_vocab()
        except MMDecodeError:  # M3ID needs no processor
            added = {}
        return frozenset(token for text, token in added.items() if _DELIMITER_TEXT.search(text))

    def spans(self, prompt: Prompt) -> list[slice]:
        """Of each image, or of several that follow each other."""
        if not prompt.images:
            return []
        if self.model.config.model_type == "git":  # its image has no tokens, and stands before the text
            return [slice(0, 0)]
        marked = torch.isin(torch.tensor(prompt.ids), torch.tensor([*self._marks, *self._delimiters]))
        if (places := self._per_token(prompt).get(_PLACES)) is not None:
            marked |= places[0].cpu() != 0
        parts = runs(marked.tolist())
        if not parts:
            self._refuse("Finding the image among tokens that neither the config nor the tokenizer names")
        spans = parts[:1]
        for earlier, part in pairwise(parts):
            gap = prompt.ids[earlier.stop : part.start]
            is_inside = self._delimiters and _GAP.fullmatch(self.text(gap))
            spans.append(slice(spans.pop().start, part.stop) if is_inside else part)
        return spans

    def transformed(self, visual: Visual, transform: Callable[[Image], Image]) -> Visual:
        if not isinstance(visual, Images) or not visual.sources:
            return super().transformed(visual, transform)
        sources = [own.map(transform) if isinstance(own, Video) else transform(own) for own in visual.sources]
        parts = [{"type": "video" if isinstance(own, Video) else "image"} for own in sources]
        message = {"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}
        (other,) = self.chat([message], sources).images
        require(other.pixels.shape == visual.pixels.shape, "The transformed image gives pixels of another shape.")
        return Images.showing(replace(visual, pixels=other.pixels), sources)

    def canvas(self, visual: Visual) -> Tensor:
        """Only where the pixels are plainly one picture."""
        if not is_one_picture(visual):
            raise UnsupportedError(
                f"This method needs the picture itself. {type(self.model).__name__} has no adapter that could put it "
                "together from tiles, patches or several images. RITUAL and CLIP-guided decoding work through "
                "vlm.ask, which has the raw image; VCD, ICD, M3ID, DeCo and DoLa work here too."
            )
        return visual.pixels.reshape(visual.pixels.shape[-3:])

    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        return replace(visual, pixels=canvas.reshape(visual.pixels.shape), source=None)

    # What only an adapter of the family can do.

    @property
    def encoder_obstacle(self) -> str:
        return f"it needs an adapter, and this {self.model.config.model_type} model has none"

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        self._refuse("Taking a prompt's images one by one")

    @property
    def takes_video(self) -> bool:
        """InstructBLIP-Video's processor takes frames in the place of images, so only prepared inputs work."""
        return super().takes_video and "videos" in inspect.signature(self.processor.__call__).parameters

    def check_frames(self, method: str) -> None:
        self._refuse(f"{method} takes a video's frames one by one, which")

    def encode(self, visual: Visual) -> Features:
        self._refuse("Encoding an image apart from its prompt")

    def _refuse(self, work: str) -> NoReturn:
        raise UnsupportedError(
            f"{work} needs an adapter, and this {self.model.config.model_type} model has none. "
            "VCD, RITUAL, DeCo and DoLa work without one."
        )

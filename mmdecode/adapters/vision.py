"""What the adapters of vision-language models share. Methods see models only through this class."""

from __future__ import annotations

import copy
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image, to_tensor
from transformers import AutoProcessor, DynamicCache, StopStringCriteria

from mmdecode import compat
from mmdecode.adapters import chat_template
from mmdecode.adapters.chat_template import Messages
from mmdecode.adapters.features import Features
from mmdecode.adapters.video import HasVideo, Medium, video_arguments
from mmdecode.core.encoder_cache import EncoderCache, recall
from mmdecode.core.host import send
from mmdecode.core.model import Adapter, Runtime
from mmdecode.core.past import Past
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt, Visual
from mmdecode.errors import MMDecodeError, UnsupportedError, require
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.stack import Stack, float_dtype, home
from mmdecode.utils.video import Video

_MAX_ASPECT = 200  # past this, processors refuse an image or blow it up to gigabytes
_LONGEST_STRETCHED = 20_000  # pixels


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    ids = ids.cpu()
    rows = [row.tolist() for row in (ids if mask is None else map(torch.masked_select, ids, mask.cpu().bool()))]
    require(all(rows), "A prompt is empty.")
    return rows


def _normalisation(source: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    mean, deviation = (source.image_mean, source.image_std) if source.do_normalize else (0.0, 1.0)
    return like.new_tensor(mean).view(-1, 1, 1), like.new_tensor(deviation).view(-1, 1, 1)


class VisionAdapter(HasVideo):
    """All that is particular to one family of vision-language models. A subclass is found by its `model_types`."""

    registry: ClassVar[dict[str, type[VisionAdapter]]] = {}

    model_types: ClassVar[tuple[str, ...]] = ()
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)  # what the processor gives besides ids and mask
    margins: ClassVar[tuple[int, int]] = (0, 0)  # delimiter tokens before and after an image's placeholders
    marks_tiles: ClassVar[bool] = False  # whether the prompt says where each tile lies, so that it has `with_tiles`
    most_images: ClassVar[float] = math.inf  # in one prompt
    generation_defaults: ClassVar[Mapping[str, Any]] = {}  # what the model's own `generate` sets before the usual one
    # A fast tokenizer is reconfigured by every call, so two threads must not use one at once.
    processing: ClassVar[threading.RLock] = threading.RLock()

    def __init_subclass__(cls) -> None:
        cls.registry.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(self, model: Any, processor: Any = None) -> None:
        if not hasattr(model, "generate"):
            raise UnsupportedError(
                f"{type(model).__name__} has no language head. Load it with AutoModelForImageTextToText."
            )
        self.model = model
        if not hasattr(self.decoder, "layers"):
            raise UnsupportedError(f"The adapter {type(self).__name__} needs a decoder that has `layers`.")
        self.image_token: int = model.config.image_token_id
        self.placeholders = frozenset({self.image_token})
        self.device = home(self.decoder.get_input_embeddings())
        self.depth = min(len(self.decoder.layers), self.decoder.config.num_hidden_layers)
        self.vocabulary = self.decoder.config.vocab_size
        self.context = self.decoder.config.max_position_embeddings
        if processor is not None:
            self.processor = processor

    @staticmethod
    def of(adapter: Adapter) -> VisionAdapter:
        if not isinstance(adapter, VisionAdapter):
            raise UnsupportedError("This method needs a vision-language model.")
        return adapter

    # What a family must provide.

    @abstractmethod
    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        """The images of a processor's batch, in order. `rows` are its token ids, without padding."""

    @abstractmethod
    def canvas(self, visual: Visual) -> Tensor:
        """The whole picture [3, height, width], normalised, as well as the prepared pixels show it."""

    @abstractmethod
    def with_canvas(self, visual: Visual, canvas: Tensor) -> Visual:
        """The inverse: another picture of that size, filling the same placeholders."""

    # What a family may change.

    @classmethod
    def variant(cls, config: Any) -> type[VisionAdapter]:
        """The class for this very model, where one model type has several layouts."""
        return cls

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.inputs

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def generator(self) -> Any:
        """The module that has the language head and the generation config."""
        return self.model

    def arrange(self, layout: Layout, prompt: Prompt) -> Layout:
        """Set the family's positions and two-way blocks."""
        return layout

    def forward_inputs(self, piece: EmbeddedPrompt) -> dict[str, Any]:
        """What the model's own forward pass must be told of some tokens whose images are encoded already."""
        positions = send(piece.layout.positions.T, self.device)  # [axes, T]
        # A layer may write into its input, and the prompt may be needed again.
        return {
            "inputs_embeds": piece.embeds[None].clone(),
            "position_ids": positions if len(positions) == 1 else positions[:, None],
        }

    def fit(self, image: Image.Image, max_side: int | None) -> tuple[Image.Image, dict[str, Any]]:
        """The image and the processor arguments under which the model sees at most `max_side` pixels a side."""
        longest = min(max_side or math.inf, max(image.size))
        # Stretching a sliver's short side must not make a huge picture of it.
        if min(image.size) * _MAX_ASPECT < max(image.size):
            longest = min(longest, max(_LONGEST_STRETCHED, min(image.size) * _MAX_ASPECT))
        scale = longest / max(image.size)
        shortest = -(-round(longest) // _MAX_ASPECT)
        size = (max(round(image.width * scale), shortest), max(round(image.height * scale), shortest))
        return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC), {}

    def render(self, messages: Messages) -> str:
        return chat_template.render(self.processor, messages)

    def processor_inputs(self, texts: list[str], images: Sequence[Sequence[Image.Image]]) -> dict[str, Any]:
        """Each prompt's text and images, as the processor takes them."""
        bos = self.processor.tokenizer.bos_token
        return {
            "text": texts,
            "images": [list(own) for own in images] if any(images) else None,
            "add_special_tokens": not (bos and texts[0].startswith(bos)),
        }

    def pieces(self, visual: Visual) -> list[Visual]:
        """The parts of an image that are best encoded, and remembered, one at a time."""
        return [visual]

    def join(self, visual: Visual, pieces: Sequence[Features]) -> Features:
        return pieces[0]

    def tiling(self, visual: Visual) -> tuple[int, int]:
        """The rows and columns of tiles that the canvas is cut into, besides an overview. Both may be 0."""
        return 0, 0

    def with_tiles(self, prompt: Prompt, image: int, tiles: Collection[int]) -> Prompt:
        """A prompt in which that image has its overview and only these tiles, numbered in raster order."""
        raise NotImplementedError

    def reworded(self, prompt: Prompt) -> Prompt:
        """A prompt whose text a method has changed, for a family whose encoding reads the text."""
        return prompt

    def prepared(self, visual: Visual, image: Image.Image) -> Tensor:
        """The pixels that the processor makes of `image` in the place of `visual`."""
        inputs = self.processor.image_processor([[image]], return_tensors="pt", **visual.options)
        pixels: Tensor = inputs["pixel_values"]
        return pixels

    # The engine's side.

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        return choose_runtime(self._stack(), name, compile, self.approximation.decoder_precision)

    def _stack(self) -> Stack:
        return Stack.of(self.decoder, self.head)

    def empty_past(self) -> Past:
        return Past(DynamicCache(config=self.decoder.config))

    def forward(self, piece: EmbeddedPrompt, past: Past, hidden_states: bool) -> Any:
        mask = past.attention_mask(len(piece), self.device)
        return self._own_pass(self.forward_inputs(piece), mask, past, 1, hidden_states)

    def extend(self, tokens: Tensor, positions: Tensor, past: Past, hidden_states: bool) -> Any:
        inputs = {"inputs_embeds": self.decoder.get_input_embeddings()(tokens), "position_ids": positions}
        mask = past.attention_mask(tokens.shape[1], self.device) if past.is_padded else None
        return self._own_pass(inputs, mask, past, tokens.shape[1], hidden_states)

    def _own_pass(self, inputs: Mapping[str, Any], mask: Tensor | None, past: Past, logits: int, states: bool) -> Any:
        cache = {compat.cache_keyword(): past.cache}
        options = {"use_cache": True, "logits_to_keep": logits, "output_hidden_states": states}
        output = self.generator(**inputs, **cache, attention_mask=mask, **options)
        past.cache = output.get(compat.cache_keyword(), past.cache)
        return output

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.text(tokens)

    def default_end_tokens(self) -> frozenset[int]:
        ends = self.generator.generation_config.eos_token_id
        return frozenset(() if ends is None else torch.as_tensor(ends).flatten().tolist())

    def stop_criterion(self, strings: Sequence[str]) -> Callable[..., Any]:
        with self.processing:
            return StopStringCriteria(self.processor.tokenizer, list(strings))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds: Tensor = self.decoder.get_input_embeddings()(tokens[None])[0]
        return embeds

    def features(self, visual: Visual, memory: EncoderCache | None = None) -> Features:
        features = recall(memory, lambda: ("features", visual.key), partial(self.assemble, visual, memory))
        if len(features.embeds) != visual.tokens:
            raise MMDecodeError(
                f"The encoder made {len(features.embeds)} tokens of an image that has {visual.tokens} placeholders "
                "in the prompt. Was the prompt prepared by this model's processor?"
            )
        return features

    def assemble(self, visual: Visual, memory: EncoderCache | None) -> Features:
        """`encode`, from whatever parts of the work `memory` holds."""
        if (pieces := self.pieces(visual)) != [visual]:
            return self.join(visual, [self.features(piece, memory) for piece in pieces])
        with self.encoding(visual) as (twin, _):
            return twin.encode(visual)

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        return self.merge(prompt, [self.features(visual, memory) for visual in self.with_progress(prompt)])

    def merge(self, prompt: Prompt, features: Sequence[Features]) -> EmbeddedPrompt:
        """Put encoded images in their placeholders. Placeholders that an image leaves unfilled are removed."""
        ids = torch.tensor(prompt.ids)
        layout = Layout.text(ids)
        is_slot = self.is_placeholder(ids)
        slots = is_slot.nonzero()[:, 0]
        # The placeholder's id can lie outside the embedding table.
        embeds = self.embed(send(ids.index_fill(0, slots, 0), self.device), layout.origin)
        if not features:
            return EmbeddedPrompt(self.arrange(layout, prompt), embeds)
        image, tile = layout.image.clone(), layout.tile.clone()
        additions = None
        filled = ~is_slot
        places = slots.split([visual.tokens for visual in prompt.images])
        for number, own in enumerate(features):
            where, unfilled = places[number].tensor_split([len(own.embeds)])
            filled[where] = True
            image[unfilled] = number  # `arrange` expects the whole image
            embeds[where] = own.embeds.to(embeds)
            layout.boxes[where] = own.boxes
            image[where[own.boxes.any(1)]] = number
            tile[where] = 0 if own.tile is None else own.tile
            if own.additions is not None:
                if additions is None:
                    additions = embeds.new_zeros(len(ids), *own.additions.shape[1:])
                additions[where] = own.additions.to(embeds)
        prefix = EmbeddedPrompt(self.arrange(replace(layout, image=image, tile=tile), prompt), embeds, additions)
        return prefix if filled.all() else prefix.select(filled.nonzero()[:, 0], renumber=True)

    @property
    def _slot_tokens(self) -> list[int]:
        """Those whose embeddings an image or a frame replaces."""
        return [own for own in (self.image_token, self.video_token) if own is not None]

    def is_placeholder(self, ids: Tensor) -> Tensor:
        """Whether each of `ids` is filled by an image or a frame."""
        return torch.isin(ids, torch.tensor(self._slot_tokens))

    def without_progress(self) -> Self:
        """An adapter that shows no progress bars."""
        other = copy.copy(self)
        other.shows_progress = False
        return other

    def for_another_thread(self) -> Self:
        """An adapter with its own processor and lock. The prompts that it prepares never make decoding wait."""
        other = copy.copy(self)
        with self.processing:
            vars(other).update(processor=copy.deepcopy(self.processor), processing=threading.RLock())
        return other

    # From the processor's output to prompts.

    @cached_property
    def processor(self) -> Any:
        try:
            return AutoProcessor.from_pretrained(self.model.name_or_path)
        except (OSError, ValueError) as error:
            raise MMDecodeError(
                f"This needs the model's processor, and none could be loaded from {self.model.name_or_path!r}. "
                "Pass processor=."
            ) from error

    def split(self, ids: Tensor, mask: Tensor | None, inputs: Mapping[str, Any]) -> list[Prompt]:
        """One prompt per row of a batch, whichever side it is padded on."""
        rows = unpadded(ids, mask)
        require(
            all(0 <= token < self.vocabulary or token in self.placeholders for row in rows for token in row),
            "input_ids holds ids outside this model's vocabulary. Was it prepared by this model's processor?",
        )
        visuals = list(self.visuals(rows, inputs))[::-1] if inputs.get("pixel_values") is not None else []
        frames = list(self.frames(inputs))[::-1]
        prompts = [Prompt(tuple(row), tuple(self._take(row, visuals, frames))) for row in rows]
        require(not visuals, "There are more images than the prompts have placeholders for.")
        require(not frames, "There are more frames than the prompts have placeholders for.")
        return prompts

    def _take(self, row: Sequence[int], images: list[Visual], frames: list[Visual]) -> Iterator[Visual]:
        """Those that fill a row's placeholders, from the ends of the two lists."""
        kinds = zip(row, self.frame_slots(row), strict=True)
        slots = [is_frame for token, is_frame in kinds if token in self._slot_tokens]
        used = 0
        while used < len(slots):
            kind, waiting = ("video", frames) if slots[used] else ("image", images)
            fits = waiting and slots[used : used + waiting[-1].tokens] == [slots[used]] * waiting[-1].tokens
            require(fits, f"The prompt's {kind} placeholders do not match the {kind}s that came with it.")
            used += waiting[-1].tokens
            yield waiting.pop()

    @cached_property
    def markers(self) -> set[str]:
        """The texts that stand for an image or a video in a prompt."""
        named = [getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video")]
        spelt = self.processor.tokenizer.convert_ids_to_tokens(self.image_token)
        return {str(text) for text in (*named, spelt) if text}

    def process(self, chats: Sequence[Messages], images: Sequence[Sequence[Image.Image]], **options: Any) -> Any:
        """The processor's batch, as the model's own `generate` takes it."""
        with self.processing:
            texts = [self.render(messages) for messages in chats]
            return self.processor(
                **self.processor_inputs(texts, images),
                return_tensors="pt",
                **({"padding": True, "padding_side": "left"} if len(texts) > 1 else {}),
                **options,
            )

    def check_text(self, messages: Messages) -> None:
        texts = [part["text"] for message in messages for part in message["content"] if part["type"] == "text"]
        if spelt := [marker for marker in self.markers if any(marker in text for text in texts)]:
            raise MMDecodeError(f"The prompt contains the placeholder {spelt[0]}. Remove it: it is added for you.")

    def chat(self, messages: Messages, images: Sequence[Medium], max_side: int | None = None) -> Prompt:
        """A conversation in transformers' format, with one `{"type": "image"}` or `{"type": "video"}` part for each."""
        self.check_text(messages)
        require(len(images) <= self.most_images, f"This model takes {self.most_images} image, not {len(images)}.")
        media, options = self.fitted(images, max_side)
        stills = [own for own in media if not isinstance(own, Video)]
        arguments = dict(options)
        if videos := [own for own in media if isinstance(own, Video)]:
            media = self.in_order(self.render(messages), media)
            arguments |= video_arguments(self.filled_up(videos))
        inputs = self.process([messages], [stills], **arguments)
        (prompt,) = self.split(inputs["input_ids"], None, inputs)
        return self.described(prompt, media, options)

    def fitted(self, media: Sequence[Medium], max_side: int | None) -> tuple[list[Medium], dict[str, Any]]:
        """`fit` for all of a prompt's images and videos."""

        def fit(medium: Medium) -> tuple[Medium, dict[str, Any]]:
            if not isinstance(medium, Video):
                return self.fit(medium, max_side)
            side = max_side or self.video_side(medium)
            return medium.map(lambda frame: self.fit(frame, side)[0]), self.fit(medium.frames[0], side)[1]

        fitted = [*map(fit, media)]
        return [medium for medium, _ in fitted], fitted[0][1] if fitted else {}

    # For methods that rewrite a prompt.

    def tokenize(self, text: str) -> tuple[int, ...]:
        with self.processing:
            return tuple(self.processor.tokenizer(text, add_special_tokens=False)["input_ids"])

    def text(self, tokens: Sequence[int]) -> str:
        with self.processing:
            return str(self.processor.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def places(self, prompt: Prompt) -> list[slice]:
        slots = [index for index, token in enumerate(prompt.ids) if token in self._slot_tokens]
        counts = accumulate((visual.tokens for visual in prompt.images), initial=0)
        return [slice(slots[first], slots[stop - 1] + 1) for first, stop in pairwise(counts)]

    def spans(self, prompt: Prompt) -> list[slice]:
        """Where each image stands in `prompt.ids`, delimiters included. Frames that touch have none between them."""
        places, (before, after) = self.places(prompt), self.margins
        ends, starts = [0, *(own.stop for own in places)], [*(own.start for own in places), len(prompt.ids)]
        return [
            slice(max(own.start - before, ends[image]), min(own.stop + after, starts[image + 1]))
            for image, own in enumerate(places)
        ]

    def normalisation(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation [3, 1, 1] that turn colours in [0, 1] into a canvas."""
        return _normalisation(self.processor.image_processor, like)

    def normalisation_of(self, visual: Visual, like: Tensor) -> tuple[Tensor, Tensor]:
        """The same for this image or frame."""
        return _normalisation(self.processor.video_processor, like) if visual.frame else self.normalisation(like)

    def image(self, visual: Visual) -> Image.Image:
        """The raw image if it is known, or else the one recovered from its pixels."""
        if visual.source is not None:
            return visual.source
        canvas = self.canvas(visual).float().cpu()
        mean, deviation = self.normalisation_of(visual, canvas)
        image: Image.Image = to_pil_image(((canvas * deviation + mean) * 255).round().clamp(0, 255).byte())
        return image

    def with_image(self, visual: Visual, image: Image.Image) -> Visual:
        """Another image of the size of `image(visual)`, prepared the same way."""
        if visual.source is not None:
            pixels = self.prepared(visual, image)
            if pixels.numel() == visual.pixels.numel():
                return replace(visual, pixels=pixels.reshape(visual.pixels.shape), source=image)
        height, width = self.canvas(visual).shape[1:]
        colours = to_tensor(image.resize((width, height), Image.Resampling.BICUBIC))
        mean, deviation = self.normalisation_of(visual, colours)
        return self.with_canvas(visual, ((colours - mean) / deviation).to(visual.pixels))

    def transformed(self, visual: Visual, transform: Callable[[Image.Image], Image.Image]) -> Visual:
        """With a change to the raw image that keeps its size."""
        return self.each_still(visual, lambda still: self.with_image(still, transform(self.image(still))))

    def pixels(self, visual: Visual, encoder: nn.Module) -> Tensor:
        """`visual.pixels` on the encoder's device, in its dtype."""
        return visual.pixels.to(home(encoder), float_dtype(encoder))

"""InstructBLIP with a Vicuna decoder. A Q-Former reads the image and the question, and gives tokens with no place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmdecode.adapters.chat_template import plain_text
from mmdecode.adapters.features import Features
from mmdecode.adapters.square import SquareAdapter
from mmdecode.core.encoder_cache import EncoderCache, recall
from mmdecode.core.prompt import Prompt, Visual, cache_key
from mmdecode.errors import UnsupportedError, require
from mmdecode.runner.kernels.operators import FastOperators
from mmdecode.runner.stack import home


class InstructBlip(SquareAdapter):
    model_types = ("instructblip",)
    inputs = ("pixel_values", "qformer_input_ids", "qformer_attention_mask")
    most_images = 1

    def __init__(self, model: Any, processor: Any = None) -> None:
        if model.config.text_config.model_type != "llama":
            raise UnsupportedError(
                f"InstructBLIP with a {model.config.text_config.model_type} language model is not supported. "
                "The Vicuna versions are."
            )
        require(model.config.image_token_id is not None, "This checkpoint names no image token. Use a newer revision.")
        super().__init__(model, processor)

    @property
    def generator(self) -> Any:
        return self.model.language_model

    @property
    def decoder(self) -> Any:
        return self.generator.model

    @property
    def encoder(self) -> Any:
        return self.model.vision_model

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        return plain_text(messages)

    def visuals(self, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> Iterator[Visual]:
        ids, mask = inputs.get("qformer_input_ids"), inputs.get("qformer_attention_mask")
        require(
            ids is not None and len(ids) == len(inputs["pixel_values"]) == len(rows),
            "InstructBLIP takes one image and one row of qformer_input_ids per prompt.",
        )
        masks = [None] * len(rows) if mask is None else mask.cpu()
        for visual, own, shown in zip(super().visuals(rows, inputs), torch.as_tensor(ids).cpu(), masks, strict=True):
            yield self._asked(visual, own, shown)

    def _asked(self, visual: Visual, ids: Tensor, mask: Tensor | None = None) -> Visual:
        """Padding on the left stays, because it moves the Q-Former's positions in transformers too."""
        mask = torch.ones_like(ids) if mask is None else mask
        length = int(mask.cumsum(0).argmax()) + 1
        length = min(length, self.model.config.qformer_config.max_position_embeddings)  # the decoder reads the rest
        return replace(visual, extras={"question": ids[:length], "mask": mask[:length]})

    def reworded(self, prompt: Prompt) -> Prompt:
        with self.processing:
            ids = torch.tensor(self.processor.qformer_tokenizer(self.text(prompt.ids))["input_ids"])
        return replace(prompt, images=tuple(self._asked(visual, ids) for visual in prompt.images))

    def _patches(self, visual: Visual) -> Tensor:
        with self.encoding(visual) as (twin, _):
            states: Tensor = twin.encoder(pixel_values=self.pixels(visual, self.encoder)[None]).last_hidden_state
        return states

    def encode(self, visual: Visual) -> Features:
        return self.assemble(visual, None)

    def assemble(self, visual: Visual, memory: EncoderCache | None) -> Features:
        """Only the Q-Former depends on the question, so questions about one image share the encoder's work."""
        model, device = self.model, home(self.model.qformer)
        patches = recall(
            memory, lambda: ("patches", cache_key(visual.pixels, visual.patch_keep)), lambda: self._patches(visual)
        )
        with FastOperators():
            count = model.query_tokens.shape[1]
            states = model.qformer(
                input_ids=visual.extras["question"][None].to(device),
                attention_mask=F.pad(visual.extras["mask"][None], (count, 0), value=1).to(device),
                query_embeds=model.query_tokens,
                encoder_hidden_states=patches,
            ).last_hidden_state
            embeds = model.language_projection(states[:, :count])[0]
        return Features(embeds, torch.tensor([0.0, 0, 1, 1]).repeat(count, 1))

"""Where in an image BLIP's image-text matcher finds a text, for AGLA."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from mmdecode.errors import MMDecodeError

_LONGEST_TEXT = 35  # tokens, as it was trained
_ADDED_TOKENS = 2  # [DEC] and [ENC], which have embeddings but are unknown to the published tokenizer


@dataclass(frozen=True, eq=False)
class Matcher:
    model: Any
    processor: Any
    _lock: threading.Lock = field(default_factory=threading.Lock)  # around the tokenizer and the hook

    @classmethod
    @torch.inference_mode(False)  # weights that were made in that mode could take no part in a backward pass
    def load(cls, name: str, device: str | torch.device = "cpu") -> Matcher:
        """`name` is a `BlipForImageTextRetrieval` on the hub or in a folder."""
        from transformers import AutoConfig, BlipForImageTextRetrieval, BlipProcessor

        source = os.path.expanduser(name)
        try:
            if (kind := AutoConfig.from_pretrained(source, trust_remote_code=False).model_type) != "blip":
                raise ValueError(f"it is a {kind} model.")
            model, info = BlipForImageTextRetrieval.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True
            )
            if info["missing_keys"]:  # as for a captioning checkpoint; they would be left random
                raise ValueError(f"it has no {min(info['missing_keys'])}.")
            return cls(model.to(device).eval().requires_grad_(False), BlipProcessor.from_pretrained(source))
        except (OSError, RuntimeError, ValueError) as error:
            raise MMDecodeError(
                f"Cannot load the BLIP matcher {name!r}: {error} Give the name or folder of a BLIP-ITM model, "
                "or a function of an image and a question."
            ) from error

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, image: Image, text: str) -> tuple[Tensor, float]:
        """The Grad-CAM [rows, columns] of the match over the patches, and the cosine of the image and the text."""
        model = self.model
        with self._lock:
            inputs = self.processor(image, text, truncation=True, max_length=_LONGEST_TEXT, return_tensors="pt")
            ids = inputs["input_ids"].to(model.device)
            patches = model.vision_model(pixel_values=inputs["pixel_values"].to(model.device)).last_hidden_state
            words = model.text_encoder(input_ids=ids).last_hidden_state
            cosine = F.cosine_similarity(model.vision_proj(patches[:, 0]), model.text_proj(words[:, 0]))
            relevance = self._relevance(ids, patches)
        # Without the tokens that frame the text, if there are others, and without the class patch.
        inner = relevance[:, 1:-1] if ids.shape[1] > 2 else relevance
        side = model.config.vision_config.image_size // model.config.vision_config.patch_size
        return inner[:, :, 1:].mean((0, 1)).view(side, side), float(cosine)

    @torch.enable_grad()
    def _relevance(self, ids: Tensor, patches: Tensor) -> Tensor:
        """[heads, tokens, patches]: the middle layer's cross-attention, times its positive gradient."""
        encoder, vocabulary = self.model.text_encoder, self.model.config.text_config.vocab_size
        if vocabulary == self.processor.tokenizer.vocab_size + _ADDED_TOKENS:
            ids = F.pad(ids[:, 1:], (1, 0), value=vocabulary - 1)  # matching was learnt with [ENC] in front
        layers, seen = encoder.encoder.layer, []
        attention = layers[len(layers) // 2].crossattention.self
        with attention.dropout.register_forward_hook(lambda _, __, weights: seen.append(weights)):
            states = encoder(input_ids=ids, encoder_hidden_states=patches.requires_grad_()).last_hidden_state
        (gradient,) = torch.autograd.grad(self.model.itm_head(states[0, 0])[1], seen)
        return (seen[0].detach() * gradient.clamp(min=0))[0]

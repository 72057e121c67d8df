"""Image-text cosines from an open_clip model, for CLIPScore and CLIP-guided decoding."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from mmdecode.errors import MMDecodeError, require

OPENAI_B32 = "ViT-B-32-quickgelu/openai"

_SCHEMES = ("hf-hub:", "local-dir:")
_FORMS = f"ARCHITECTURE/TAG (as {OPENAI_B32}), ARCHITECTURE/CHECKPOINT_FILE, hf-hub:OWNER/NAME or a folder"


@dataclass(frozen=True, eq=False)
class Clip:
    model: Any
    preprocess: Any
    tokenizer: Any
    device: torch.device

    @classmethod
    def load(cls, name: str | os.PathLike[str] = OPENAI_B32, device: str | torch.device = "cpu") -> Clip:
        """`name` is ARCHITECTURE/TAG, ARCHITECTURE/CHECKPOINT_FILE, hf-hub:OWNER/NAME or an open_clip folder."""
        try:
            import open_clip
        except ImportError as error:
            raise MMDecodeError("CLIP needs open_clip. Install it with: pip install 'mmdecode[clip]'") from error
        name = os.path.expanduser(name)
        source = f"local-dir:{name}" if os.path.isdir(name) else name
        architecture, _, weights = (source, "", "") if source.startswith(_SCHEMES) else source.partition("/")
        known = source.startswith(_SCHEMES) or (weights and architecture in open_clip.list_models())
        require(known, f"Unknown CLIP model {name!r}. Give {_FORMS}.")
        try:
            model, preprocess = open_clip.create_model_from_pretrained(architecture, weights or None, device=device)
            return cls(model.eval(), preprocess, open_clip.get_tokenizer(architecture), torch.device(device))
        except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise MMDecodeError(f"Cannot load the CLIP model {name!r}: {error}") from error

    @torch.no_grad()
    def images(self, images: Sequence[Image]) -> Tensor:
        """[len(images), d] unit vectors."""
        pixels = torch.stack([self.preprocess(image) for image in images]).to(self.device)
        return F.normalize(self.model.encode_image(pixels).float(), dim=-1)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """[len(texts), d] unit vectors. A text is cut at the model's context, 77 tokens for CLIP."""
        return F.normalize(self.model.encode_text(self.tokenizer(list(texts)).to(self.device)).float(), dim=-1)

    def cosines(self, images: Sequence[Image], texts: Sequence[str]) -> Tensor:
        """[len(images), len(texts)]"""
        return self.images(images) @ self.texts(texts).T

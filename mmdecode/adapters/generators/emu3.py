"""Emu3: image codes are part of the text vocabulary, with a marker after each row and three after the last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmdecode import compat
from mmdecode.adapters.generators.base import Condition, Frame, PicturePrompt, Size
from mmdecode.adapters.generators.pretrained import Pretrained
from mmdecode.core.model import Runtime
from mmdecode.errors import require
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.stack import Stack, home


class Emu3(Pretrained):
    takes = "text"
    needs = "decode_image_tokens"
    guidance = 3.0
    top_k = 2048

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.decoder, processor = model.model.text_model, self.processor
        self.device = home(self.decoder.embed_tokens)
        self.depth = len(self.decoder.layers)
        self.vocabulary = self.decoder.config.vocab_size
        self.context = self.decoder.config.max_position_embeddings
        self.grid = processor.calculate_generate_size(*compat.emu3_shape(processor), processor.downsample_ratio)
        self.cell = model.model.vqmodel.spatial_scale_factor

    def check_size(self, size: Size) -> None:
        require(
            size[0] % self.cell == size[1] % self.cell == 0,
            f"This model's width and height must be multiples of {self.cell} pixels, not {size[0]}x{size[1]}.",
        )

    def frame(self, size: Size) -> Frame:
        self.check_size(size)
        mapping, tokenizer = self.model.model.vocabulary_mapping, self.processor.tokenizer
        end = tuple(tokenizer.convert_tokens_to_ids([tokenizer.eof_token, tokenizer.eoi_token, tokenizer.eos_token]))
        return Frame(size[1] // self.cell, size[0] // self.cell, mapping.image_tokens, (mapping.eol_token_id,), end)

    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        area = frame.rows * frame.columns * self.processor.downsample_ratio**2
        ratio = f"{frame.columns}:{frame.rows}"
        return self.process(str(condition), return_for_image_generation=True, ratio=ratio, image_area=area)

    def blank(self, prompt: PicturePrompt) -> Sequence[int]:
        return self.tokenize("", prompt.frame)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds: Tensor = self.decoder.embed_tokens(tokens)
        return embeds

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        return choose_runtime(Stack.of(self.decoder, self.model.lm_head), name, compile)

    def grid_of(self, pixels: Tensor) -> Tensor:
        autoencoder = self.model.model.vqmodel
        given = (2 * pixels - 1)[None].to(home(autoencoder), autoencoder.dtype)
        tokens: Tensor = self.model.model.get_image_tokens(given, torch.tensor([pixels.shape[1:]]))
        return tokens.view(pixels.shape[1] // self.cell, -1)[:, :-1].long()  # each row ends in a marker

    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        tokens = tokens[None].to(home(self.model.model.vqmodel))
        pixels: Tensor = self.model.decode_image_tokens(image_tokens=tokens, height=frame.rows, width=frame.columns)
        return pixels[0].float() / 2 + 0.5

"""Janus and Janus-Pro: a Llama decoder with embeddings and a head of their own for image codes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmdecode.adapters.generators.autoencoders import nearest_codes
from mmdecode.adapters.generators.base import Condition, Frame, PicturePrompt
from mmdecode.adapters.generators.pretrained import Pretrained
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.host import send
from mmdecode.core.model import Runtime
from mmdecode.core.prompt import EmbeddedPrompt, Layout, Prompt
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.stack import Stack, home


class Janus(Pretrained):
    takes = "text"
    needs = "decode_image_tokens"

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        self.decoder, codes = model.model.language_model, model.config.vq_config
        self.device = home(model.model.generation_embeddings)
        self.depth = len(self.decoder.layers)
        self.vocabulary = codes.num_embeddings
        self.context = self.decoder.config.max_position_embeddings
        self.grid, self.cell = (codes.num_patches, codes.num_patches), 2 ** (len(codes.channel_multiplier) - 1)
        self.guidance = float(model.generation_config.guidance_scale or 5)

    def tokenize(self, condition: Condition, frame: Frame) -> Sequence[int]:
        text, bos = str(condition), self.processor.tokenizer.bos_token
        if self.processor.chat_template:
            messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
            text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.process(text, generation_mode="image", add_special_tokens=not (bos and text.startswith(bos)))

    def blank(self, prompt: PicturePrompt) -> Sequence[int]:
        def special(name: str) -> int:
            given = getattr(self.model.generation_config, name)
            return int(getattr(self.processor.tokenizer, name) if given is None else given)

        kept, pad = (special("bos_token_id"), prompt.ids[-1]), special("pad_token_id")  # the last begins the image
        return [token if token in kept else pad for token in prompt.ids]

    def prefix(self, prompt: Prompt, memory: EncoderCache | None = None) -> EmbeddedPrompt:
        layout, table = Layout.text(torch.tensor(prompt.ids)), self.decoder.get_input_embeddings()
        return EmbeddedPrompt(layout, table(send(layout.ids, home(table))))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embeds: Tensor = self.model.prepare_embeddings_for_image_generation(tokens)
        return embeds

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        # The head's hidden layer goes with the norm, which leaves one matrix for the runtime to pack.
        decoder, head = self.decoder, self.model.model.generation_head
        norm = nn.Sequential(decoder.norm, head.proj_out, head.activation_fn)
        stack = Stack(decoder.layers, norm, head.vision_head, decoder.rotary_emb, decoder.config)
        return choose_runtime(stack, name, compile)

    def grid_of(self, pixels: Tensor) -> Tensor:
        # The model's own `encode` takes plain distances, but its codes were learnt, and are decoded, as directions.
        autoencoder = self.model.model.vqmodel
        given = (2 * pixels - 1)[None].to(home(autoencoder), autoencoder.dtype)
        latents = autoencoder.quant_conv(autoencoder.encoder(given))[0].permute(1, 2, 0)
        return nearest_codes(latents, autoencoder.quantize.embedding.weight)

    def paint(self, tokens: Tensor, frame: Frame) -> Tensor:
        pixels: Tensor = self.model.decode_image_tokens(tokens[None].to(home(self.model.model.vqmodel)))[0]
        return pixels.permute(2, 0, 1).float() / 2 + 0.5

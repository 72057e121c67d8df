"""A text-only causal language model laid out like Llama, as a drafter for a vision-language model."""

from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from mmdecode.adapters.multipliers import multiplied, scaled_head
from mmdecode.core.model import Adapter, Runtime
from mmdecode.errors import MMDecodeError, UnsupportedError
from mmdecode.runner.runtimes import choose_runtime
from mmdecode.runner.stack import Stack, home


class TextAdapter(Adapter):
    model: Any

    def __init__(self, model: Any) -> None:
        try:
            self.stack = Stack.of(model.model, scaled_head(model))
        except AttributeError:
            raise UnsupportedError(
                f"A {type(model).__name__} cannot draft. Llama, Mistral, Qwen and Gemma 3 text models can."
            ) from None
        self.model, self.device = model, home(model.get_input_embeddings())
        self.depth, self.vocabulary = len(self.stack.layers), model.config.vocab_size

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(self.model.name_or_path)
        except (OSError, ValueError) as error:
            raise MMDecodeError(f"No tokenizer could be loaded from {self.model.name_or_path!r}.") from error

    def runtime(self, name: str = "auto", compile: bool = False) -> Runtime:
        return choose_runtime(self.stack, name, compile)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # The target may emit tokens that were added after this model's table ends.
        embeds = self.model.get_input_embeddings()(tokens.clamp(max=self.vocabulary - 1))
        return multiplied(embeds, self.model.model)

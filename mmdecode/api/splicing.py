"""Prompts for many questions about the same images or videos, which are prepared once."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from mmdecode.adapters.chat_template import Messages, continues
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt

_LONGEST_CLOSING = 8  # tokens that a processor puts after the last placeholder


class PromptSplicer:
    def __init__(self, adapter: VisionAdapter, memory: EncoderCache) -> None:
        self.adapter = adapter
        self.memory = memory

    def prompt(self, messages: Messages, images: Hashable, make: Callable[[], Prompt]) -> Prompt:
        """What `make` gives for these messages. Only the words after the last image are tokenised anew.

        `images` identifies the images and the way that they are prepared.
        """
        adapter = self.adapter
        adapter.check_text(messages)
        if not adapter.embeds_prompts:  # its processor may give more than ids for the words
            return make()
        text = adapter.render(messages)  # with one marker per image or video
        cut = max((text.rindex(marker) + len(marker) for marker in adapter.markers if marker in text), default=0)
        if not cut:
            return make()
        key, words = ("prompt", images, text[:cut], continues(messages)), text[cut:]
        if (known := self.memory.get(key)) is not None:
            head, closing = known
            return replace(head, ids=head.ids + self._after(head, closing + words))
        prompt = make()
        if prompt.images and (parts := self._split(prompt, words)):
            self.memory.put(key, parts)
        return prompt

    def _split(self, prompt: Prompt, words: str) -> tuple[Prompt, str] | None:
        """The prompt up to its last placeholder, and the text that the processor puts between that and the words."""
        end = self.adapter.places(prompt)[-1].stop
        head, rest = replace(prompt, ids=prompt.ids[:end]), prompt.ids[end:]
        closings = (self._spelt(rest[:length]) for length in range(_LONGEST_CLOSING + 1))
        return next(((head, closing) for closing in closings if self._after(head, closing + words) == rest), None)

    def _after(self, head: Prompt, text: str) -> tuple[int, ...]:
        """No token reaches across a placeholder, so the text after one is tokenised just as in the whole prompt."""
        return self.adapter.tokenize(self._spelt(head.ids[-1:]) + text)[1:]

    def _spelt(self, tokens: tuple[int, ...]) -> str:
        with self.adapter.processing:
            return str(self.adapter.processor.tokenizer.decode(list(tokens)))

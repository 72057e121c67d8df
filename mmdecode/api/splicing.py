"""Prompts for many questions about the same images, which are prepared once."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from mmdecode.adapters.chat_template import Messages, continues
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt
from mmdecode.engine.tasks import check_length


class PromptSplicer:
    def __init__(self, adapter: VisionAdapter, memory: EncoderCache) -> None:
        self.adapter = adapter
        self.memory = memory
        self._special = frozenset(adapter.processor.tokenizer.added_tokens_decoder)

    def prompt(self, messages: Messages, images: Hashable, make: Callable[[], Prompt]) -> Prompt:
        """What `make` gives for these messages. Only the words after the last image are tokenised anew.

        `images` identifies the images and the way that they are prepared.
        """
        adapter = self.adapter
        adapter.check_text(messages)
        if not adapter.embeds_prompts:  # its processor may give more than ids for the words
            return make()
        short = adapter.tokenize(adapter.render(messages))  # with one placeholder per image
        if adapter.image_token not in short:
            return make()
        cut = len(short) - short[::-1].index(adapter.image_token)
        key, tail = ("prompt", images, short[:cut], continues(messages)), short[cut:]
        head: Prompt | None = self.memory.get(key)
        if head is not None:
            prompt = replace(head, ids=head.ids + tail)
            check_length(adapter, prompt)
            return prompt
        prompt = make()
        at = len(prompt.ids) - len(tail)
        # No token reaches across a special one, so after it any other question is tokenised just as it is here.
        if at > 0 and prompt.ids[at:] == tail and prompt.ids[at - 1] in self._special:
            self.memory.put(key, replace(prompt, ids=prompt.ids[:at]))
        return prompt

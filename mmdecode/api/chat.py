"""A conversation that keeps its cache from turn to turn."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from mmdecode.adapters.video import Medium
from mmdecode.adapters.vision import VisionAdapter
from mmdecode.api.answer import Answer, Stream
from mmdecode.api.call import Call
from mmdecode.api.inputs import InputProcessor
from mmdecode.api.messages import DESCRIBE, Images, conversation
from mmdecode.api.splicing import PromptSplicer
from mmdecode.core.noise import Seed, row_seeds
from mmdecode.core.outputs import RequestOutput
from mmdecode.core.prompt import digest
from mmdecode.engine.config import EngineConfig
from mmdecode.engine.engine import Engine
from mmdecode.errors import require
from mmdecode.utils.video import Video

_ENGINE_OPTIONS = ("draft", "batch_size", "memory", "runtime", "compile")
# A conversation's own keys and values are kept whatever their size. Each turn's replace the last one's.
_CONFIG = EngineConfig(isolate_errors=False, prefix_cache_bytes=2**62, prefix_cache_entries=8)


class Chat:
    """A conversation, made by `VLM.chat`. An image or frame is encoded once, and a turn computes only its tokens.

    A turn gives what `VLM.ask` would give for all the messages so far, with the same seed. It is for one thread, and
    for a model that is not changed meanwhile.
    """

    def __init__(self, adapter: VisionAdapter, seed: Seed, options: Mapping[str, Any]) -> None:
        self._call = Call(adapter, True, _CONFIG, **options)
        self.seed = row_seeds(seed, 1)[0]
        self.messages: list[dict[str, Any]] = []  # so far, in the form that `VLM.ask` takes
        self._turn: weakref.ref[Stream] | None = None
        assert self._call.engine.memory is not None
        self._splicer = PromptSplicer(adapter, self._call.engine.memory)

    def ask(self, image: Images = None, prompt: str = DESCRIBE, *, seed: Seed = None, **options: Any) -> Answer:
        """The next turn, with new images or videos, or none. Options given here hold for this turn alone."""
        return self.stream(image, prompt, seed=seed, **options).result()

    def stream(self, image: Images = None, prompt: str = DESCRIBE, *, seed: Seed = None, **options: Any) -> Stream:
        """`ask`, in pieces of text. A turn that fails or is not read to its end is left out of the conversation."""
        created = time.perf_counter()
        require(isinstance(prompt, str), "A turn's prompt is a string. To change the history, edit `chat.messages`.")
        inputs = self._inputs(options)
        question = self._question(image, prompt, inputs)
        messages, images = conversation(None, [*self.messages, question], inputs.system, inputs.reader)
        key = (inputs.max_side, *map(_content, images))
        made = self._splicer.prompt(messages, key, partial(inputs.adapter.chat, messages, images, inputs.max_side))
        # One seed for the distortions of all turns, or a guide's branches would never be found in the cache.
        own_seed = self.seed if seed is None else row_seeds(seed, 1)[0]
        request = inputs.request(made, own_seed, image_seed=self.seed, created=created)

        def finish(output: RequestOutput) -> Answer:
            answer = inputs.answer(output)
            self.messages += [question, {"role": "assistant", "content": answer.text}]
            return answer

        stream = Stream(self._engine().steps([request]), finish)
        self._turn = weakref.ref(stream)
        return stream

    def _inputs(self, options: Mapping[str, Any]) -> InputProcessor:
        for name in _ENGINE_OPTIONS:
            require(name not in options, f"{name} holds for a whole conversation. Give it to vlm.chat.")
        return self._call.varied(options)

    def _question(self, image: Images, prompt: str, inputs: InputProcessor) -> dict[str, Any]:
        """The images are copied, so that the caller may go on to change or close their own."""
        (message,), images = conversation(image, prompt, None, inputs.reader)
        for part, opened in zip(message["content"], images, strict=False):
            part[part["type"]] = opened if isinstance(opened, Video) else opened.copy()
        return message

    def _engine(self) -> Engine:
        """With no turn in flight. After an error or Ctrl-C it is a new one, which keeps only the encoded images."""
        if self._turn is not None and (unfinished := self._turn()) is not None:
            unfinished.close()
        engine = self._call.engine
        if engine.is_broken:
            self._call.engine = Engine(engine.adapter, engine.config, memory=engine.memory)
        return self._call.engine


def _content(medium: Medium) -> bytes:
    return medium.digest() if isinstance(medium, Video) else digest(medium.size, memoryview(medium.tobytes()))

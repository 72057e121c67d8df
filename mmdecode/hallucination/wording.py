"""Rewriting the words around a prompt's images, from its token ids alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from PIL import Image

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.model import Adapter
from mmdecode.core.prompt import Prompt
from mmdecode.core.state import RequestState
from mmdecode.errors import UnsupportedError, require

_PROBE = "mmdecodeprobe"
_PROBE_SIZE = (64, 64)


def _closing(adapter: Adapter) -> str:
    message = {"role": "user", "content": [{"type": "text", "text": _PROBE}]}
    return VisionAdapter.of(adapter).render([message]).rpartition(_PROBE)[2]


def check_template(adapter: Adapter) -> None:
    """Refuse a model without a processor and its chat template, for a method that asks questions of its own."""
    _closing(adapter)


class Wording:
    """A row's prompt, seen as a lead-in, one or more images, and the words that follow the last."""

    def __init__(self, row: RequestState, prompt: Prompt | None = None) -> None:
        self.adapter = VisionAdapter.of(row.engine.adapter)
        self.prompt = row.prompt if prompt is None else prompt
        self.spans = self.adapter.spans(self.prompt)
        self.end = self._after_images(self.prompt)

    def tokenize(self, text: str) -> tuple[int, ...]:
        """A model's own words may spell a placeholder, which would stand for no image."""
        return tuple(token for token in self.adapter.tokenize(text) if token not in self.adapter.placeholders)

    @cached_property
    def closing(self) -> str:
        """What the chat template puts between the user's words and the answer."""
        return _closing(self.adapter)

    @cached_property
    def gap(self) -> str:
        """The white space that the template puts after an image."""
        after = self.adapter.text(self.prompt.ids[self.end :])
        return after[: len(after) - len(after.lstrip())]

    @property
    def question(self) -> str:
        """The user's words after the images or, if there are none, everything before."""
        ids, text = self.prompt.ids, self.adapter.text
        suffix = text(self.adapter.tokenize(self.closing)).strip()
        return text(ids[self.end :]).strip().removesuffix(suffix).strip() or text(ids[: self.spans[0].start]).strip()

    @property
    def last_turn(self) -> str:
        """The end of `question`. In a chat, it starts with the answer before the user's last words."""
        mark = self.adapter.text(self.adapter.tokenize(self.closing))
        turns = self.question.split(mark) if mark.strip() else [self.question]
        asked = turns[:-1] if self.prompt.continues else turns
        return (asked or turns)[-1].strip()

    def preceded_by(self, text: str) -> Prompt:
        """The prompt with `text` between the images and the question."""
        ids, added = self.prompt.ids, self.tokenize(self.gap + text if self.gap else text + "\n")
        return self.adapter.reworded(replace(self.prompt, ids=ids[: self.end] + added + ids[self.end :]))

    def asking(self, text: str, image: int | None = None, opening: str = "") -> Prompt:
        """Another question in the same frame, about all the images or about one. `opening` begins its answer."""
        lead, trail = self._processors_frame
        ids, images = self.prompt.ids[: self.spans[-1].stop if lead or trail else self.end], self.prompt.images
        if image is not None:
            self._check_apart()
            ids = ids[: self.spans[0].start] + ids[self.spans[image]] + ids[self.spans[-1].stop :]
            images = (images[image],)
        space = " " if opening and not self.closing[-1:].isspace() else ""
        if lead or trail:
            ids += lead + self.tokenize(text) + trail + (self.tokenize(space + opening) if opening else ())
        else:
            ids += self.tokenize(self.gap + text + self.closing + space + opening)
        return self.adapter.reworded(replace(self.prompt, ids=ids, images=images))

    def without_images(self, stand_ins: Sequence[tuple[int, ...]] | None = None) -> Prompt:
        """The prompt with each image, delimiters included, deleted or replaced by other tokens."""
        if stand_ins:
            self._check_apart()
        ids = list(self.prompt.ids)
        for number, span in reversed(list(enumerate(self.spans))):
            ids[span] = stand_ins[number] if stand_ins else ()
        require(ids, "The prompt holds nothing but images, and this method needs some text.")
        return replace(self.prompt, ids=tuple(ids), images=())

    @cached_property
    def _processors_frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens before and after a question, where a processor adds some that the chat template does not show.

        The families that have an adapter add none.
        """
        adapter = self.adapter
        if adapter.embeds_prompts:
            return (), ()
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}
        probe = adapter.chat([message], [Image.new("RGB", _PROBE_SIZE)])
        ids = probe.ids[adapter.spans(probe)[-1].stop :]
        stop = next((at for at in range(len(ids) + 1) if _PROBE in adapter.text(ids[:at])), 0)
        start = max((at for at in range(stop) if _PROBE in adapter.text(ids[at:stop])), default=0)
        if (alone := self.tokenize(_PROBE)) == ids[stop - len(alone) : stop]:  # with a space that the tokenizer adds
            start = stop - len(alone)
        is_as_shown = probe.ids[self._after_images(probe) :] == self.tokenize(self.gap + _PROBE + self.closing)
        return ((), ()) if is_as_shown or not stop else (ids[:start], ids[stop:])

    def _after_images(self, prompt: Prompt) -> int:
        """Where the image leads the prompt, the text still opens with its own first token."""
        end = self.adapter.spans(prompt)[-1].stop
        opening = getattr(self.adapter.decoder.config, "bos_token_id", None)
        return int(end + (prompt.ids[end : end + 1] == (opening,)))

    def _check_apart(self) -> None:
        if len(self.spans) != len(self.prompt.images):
            raise UnsupportedError(
                "This method takes a prompt's images one by one, which needs an adapter for the model's family. "
                "Give one image, or use VCD, RITUAL, ICD, M3ID, DeCo or DoLa."
            )

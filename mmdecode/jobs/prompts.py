"""Prompts for many questions about one photo, which is read and prepared once."""

import hashlib
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image, new

from mmdecode.api.chat import conversation
from mmdecode.api.vlm import InputProcessor
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt
from mmdecode.engine.engine import check_length
from mmdecode.errors import ImageError, require
from mmdecode.jobs.tasks import Photos
from mmdecode.utils.images import open_image

_BLANK = new("RGB", (1, 1))  # stands in for a photo while the chat template is filled


class Prompts:
    def __init__(self, asking: InputProcessor, memory: EncoderCache) -> None:
        self.asking, self.memory = asking, memory
        self._special = frozenset(asking.adapter.processor.tokenizer.added_tokens_decoder)
        asking.adapter.render(conversation(_BLANK, "", asking.system)[0])  # a failure here would be every record's
        self._photos: Photos = ()
        self._opened: list[Image] = []
        self._hash = b""

    def content(self, photos: Photos) -> bytes:
        """A hash of the photos' files."""
        if photos != self._photos:
            self._hash = b"".join(map(_hash, photos))
            self._photos, self._opened = photos, []
        return self._hash

    def make(self, photos: Photos, question: str) -> Prompt:
        """What `InputProcessor.prompt` gives. Only the words after the last image are tokenised anew."""
        asking, adapter = self.asking, self.asking.adapter
        content = self.content(photos)
        blanks = [_BLANK] * len(photos)
        short = adapter.tokenize(adapter.render(conversation(blanks, question, asking.system)[0]))
        splits = adapter.image_token in short and not any(marker in question for marker in adapter.markers)
        cut = len(short) - short[::-1].index(adapter.image_token) if splits else len(short)
        key, tail = ("prompt", content, asking.max_side, short[:cut]), short[cut:]
        head: Prompt | None = self.memory.get(key)
        if head is not None:
            prompt = replace(head, ids=head.ids + tail)
            check_length(adapter, prompt)
            return prompt
        self._opened = self._opened or [open_image(photo) for photo in photos]
        prompt = asking.prompt(self._opened, question)
        at = len(prompt.ids) - len(tail)
        # No token reaches across a special one, so after it any other question is tokenised just as it is here.
        if splits and at > 0 and prompt.ids[at:] == tail and prompt.ids[at - 1] in self._special:
            self.memory.put(key, replace(prompt, ids=prompt.ids[:at]))
        return prompt


def _hash(photo: str | bytes) -> bytes:
    if isinstance(photo, bytes):
        return hashlib.sha256(photo).digest()
    require(photo, "This record names no image.")
    try:
        if Path(photo).is_file():
            with open(photo, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        if not Path(photo).exists() or Path(photo).is_dir():
            open_image(photo)  # says what is wrong
    except OSError as error:
        raise ImageError(f"Cannot read {photo!r}: {error.strerror}.") from None
    raise ImageError(f"{photo!r} is not a regular file.")

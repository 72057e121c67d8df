"""Prompts for many questions about one photo, which is read and prepared once."""

import hashlib
from pathlib import Path

from PIL.Image import Image, new

from mmdecode.api.inputs import InputProcessor
from mmdecode.api.messages import conversation
from mmdecode.api.splicing import PromptSplicer
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt
from mmdecode.errors import ImageError, require
from mmdecode.jobs.images import Photos
from mmdecode.jobs.tasks import Messages
from mmdecode.utils.images import open_image

_BLANK = new("RGB", (1, 1))  # stands in for a photo while the chat template is filled


class Prompts:
    def __init__(self, inputs: InputProcessor, memory: EncoderCache) -> None:
        self.inputs = inputs
        self._splicer = PromptSplicer(inputs.adapter, memory)
        inputs.adapter.render(conversation(_BLANK, "", inputs.system)[0])  # a failure here would be every record's
        self._photos: Photos = ()
        self._opened: list[Image] = []
        self._hash = b""

    def content(self, photos: Photos) -> bytes:
        """A hash of the photos' files."""
        if photos != self._photos:
            self._hash = b"".join(map(_hash, photos))
            self._photos, self._opened = photos, []
        return self._hash

    def make(self, photos: Photos, question: str | Messages) -> Prompt:
        """What `InputProcessor.prompt` gives."""
        inputs = self.inputs
        question = under_system(question, inputs.system)
        key = (self.content(photos), inputs.max_side)
        messages, _ = conversation([_BLANK] * len(photos), question, inputs.system)

        def prepare() -> Prompt:
            self._opened = self._opened or [open_image(photo) for photo in photos]
            return inputs.prompt(self._opened, question)

        return self._splicer.prompt(messages, key, prepare)


def under_system(question: str | Messages, system: str | None) -> str | Messages:
    """A run's system message takes the place of a record's own."""
    return question if isinstance(question, str) or not system else [own for own in question if own["role"] != "system"]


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

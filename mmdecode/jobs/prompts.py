"""Prompts for many questions about one photo or video, which is read and prepared once."""

import hashlib
from pathlib import Path

from PIL.Image import new

from mmdecode.adapters.video import Medium
from mmdecode.api.inputs import InputProcessor
from mmdecode.api.messages import conversation
from mmdecode.api.splicing import PromptSplicer
from mmdecode.core.encoder_cache import EncoderCache
from mmdecode.core.prompt import Prompt
from mmdecode.engine.tasks import check_length
from mmdecode.errors import ImageError, require
from mmdecode.jobs.images import Photos
from mmdecode.jobs.tasks import Messages
from mmdecode.utils.images import open_image
from mmdecode.utils.video import Video

_BLANK = new("RGB", (1, 1))  # stands in for a photo while the chat template is filled
_ENTRIES_PER_IMAGE = 8  # in the memory: its encoding, and those of the guides' distorted copies with their pixels


class Prompts:
    def __init__(self, inputs: InputProcessor, memory: EncoderCache) -> None:
        self.inputs = inputs
        self._splicer = PromptSplicer(inputs.adapter, memory)
        inputs.adapter.render(conversation(_BLANK, "", inputs.system)[0])  # a failure here would be every record's
        self._photos: Photos = ()
        self._videos: dict[int, Video] = {}  # by their places among the photos
        self._opened: list[Medium] = []
        self._hash = b""

    def content(self, photos: Photos) -> bytes:
        """A hash of the photos' files. A video's file may be huge, so its chosen frames stand for it."""
        if photos != self._photos:
            reader = self.inputs.reader
            opened = {place: reader.open(photo) for place, photo in enumerate(photos) if reader.is_video(photo)}
            videos = {place: video for place, video in opened.items() if isinstance(video, Video)}
            self._hash = b"".join(videos[at].digest() if at in videos else _hash(own) for at, own in enumerate(photos))
            self._photos, self._videos, self._opened = photos, videos, []
        return self._hash

    def make(self, photos: Photos, question: str | Messages) -> Prompt:
        """What `InputProcessor.prompt` gives."""
        inputs = self.inputs
        question = under_system(question, inputs.system)
        key = (self.content(photos), inputs.max_side)
        stand_ins = [self._videos.get(place, _BLANK) for place in range(len(photos))]
        messages, _ = conversation(stand_ins, question, inputs.system, inputs.reader)

        def prepare() -> Prompt:
            self._opened = self._opened or [self._videos.get(at) or open_image(own) for at, own in enumerate(photos)]
            return inputs.prompt(self._opened, question)

        prompt, memory = self._splicer.prompt(messages, key, prepare), self._splicer.memory
        check_length(inputs.adapter, prompt, inputs.methods)
        memory.entries = max(memory.entries, _ENTRIES_PER_IMAGE * len(prompt.images))
        return prompt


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

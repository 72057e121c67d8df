"""A client's messages, checked before any heavy work is done for them."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from PIL import Image

from mmdecode.errors import ImageError
from mmdecode.server.config import ServerConfig
from mmdecode.server.errors import ApiError
from mmdecode.server.protocol import ImagePart, Message, TextPart, VideoPart
from mmdecode.utils.images import DAMAGED, is_data_url, read_data_url
from mmdecode.utils.video import VideoFile

# Pillow reads dozens more, one of them by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_DECODED_PIXELS = 2 * 10**10  # for a request's videos: five minutes of 1080p
_CHARACTERS_PER_TOKEN = 16  # more than any real text has on average


class TextCheck:
    """A special token that a client spells out would become the real one, and could end its turn or open another's."""

    def __init__(self, tokenizer: Any, context: int | None) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        specials = sorted(filter(str.strip, {*added, *tokenizer.all_special_tokens}))
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._context = context

    def __call__(self, texts: Sequence[str], param: str) -> None:
        if self._context is not None and sum(map(len, texts)) > _CHARACTERS_PER_TOKEN * self._context:
            raise too_long(self._context)
        if found := self._special.search("".join(texts)):
            raise ApiError(400, f"The text holds the model's special token {found[0]}. Remove it.", param)


def too_long(context: int) -> ApiError:
    message = f"The prompt, images included, does not fit the model's context of {context:,} tokens."
    return ApiError(400, message, "messages", "context_length_exceeded")


def texts_of(messages: Iterable[Message]) -> list[str]:
    return [part.text for message in messages for part in message.content if isinstance(part, TextPart)]


def images_of(messages: Iterable[Message]) -> list[ImagePart]:
    return [part for message in messages for part in message.content if isinstance(part, ImagePart)]


def videos_of(messages: Iterable[Message]) -> list[VideoPart]:
    return [part for message in messages for part in message.content if isinstance(part, VideoPart)]


def read_messages(messages: Sequence[Message], config: ServerConfig) -> list[dict[str, Any]]:
    """In the form that `ask` takes. Of each image and video, only the header has been read."""
    parts, videos = images_of(messages), videos_of(messages)
    if (count := len(parts) + len(videos)) > config.max_images:
        kind = "images and videos" if videos else "images"
        raise ApiError(400, f"The request has {count} {kind}, and the limit is {config.max_images}.", "messages")
    opened = [_open(part.image_url.url, config) for part in parts]
    if sum(image.width * image.height for image in opened) > config.max_pixels:
        raise _too_many_pixels(config)
    images = iter(opened)

    def as_asked(part: TextPart | ImagePart | VideoPart) -> Any:
        if isinstance(part, VideoPart):
            return {"type": "video", "video": _video(part.video_url.url, _DECODED_PIXELS / len(videos))}
        return part.text if isinstance(part, TextPart) else {"type": "image", "image": next(images)}

    return [{"role": message.role, "content": [*map(as_asked, message.content)]} for message in messages]


def _open(url: str, config: ServerConfig) -> Image.Image:
    if not is_data_url(url):
        message = "An image must be a data URL, such as data:image/jpeg;base64,... Links and paths are not read."
        raise ApiError(400, message, "messages", "invalid_image_url")
    try:
        return Image.open(io.BytesIO(read_data_url(url)), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_many_pixels(config) from None
    except ImageError as error:
        raise ApiError(400, str(error), "messages", "invalid_image_url") from None
    except DAMAGED:
        message = f"An image is damaged, or is not one of {', '.join(_FORMATS)}."
        raise ApiError(400, message, "messages", "invalid_image_format") from None


def _video(url: str, most_decoded: float) -> VideoFile:
    if not is_data_url(url):
        message = "A video must be a data URL, such as data:video/mp4;base64,... Links and paths are not read."
        raise ApiError(400, message, "messages", "invalid_video_url")
    try:
        video = VideoFile(read_data_url(url), most_decoded=most_decoded)
        video.check()
    except ImageError as error:
        raise ApiError(400, str(error), "messages", "invalid_video_url") from None
    return video


def _too_many_pixels(config: ServerConfig) -> ApiError:
    message = f"The request's images have over {config.max_pixels:,} pixels. Scale them down."
    return ApiError(400, message, "messages", "image_too_large")

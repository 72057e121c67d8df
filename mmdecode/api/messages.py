"""A question or a conversation, as users write it, in the one form that adapters take."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdecode.adapters.video import Medium
from mmdecode.api.media import MediaReader
from mmdecode.defaults import DEFAULT_PROMPT, DEFAULT_VIDEO_PROMPT, MAX_PROMPT_CHARACTERS
from mmdecode.errors import MMDecodeError, require, require_unicode
from mmdecode.utils.images import ImageLike
from mmdecode.utils.video import Video, VideoFile

Shown = ImageLike | Video | VideoFile
Images = Shown | Sequence[Shown] | None
Question = str | Sequence[Mapping[str, Any]]

_FORM = "A prompt is a string, or a list of messages such as {'role': 'user', 'content': 'What is this?'}."
_MEDIA = ("image", "video")
_ONLY_IMAGES = MediaReader()


class _Unasked(str):
    """A default that can be told from the same words in a caller's question."""


DESCRIBE: str = _Unasked(DEFAULT_PROMPT)


def conversation(
    images: Images, prompt: Question, system: str | None, reader: MediaReader = _ONLY_IMAGES
) -> tuple[list[dict[str, Any]], list[Medium]]:
    """The messages, with bare image and video parts, and the opened images and videos in order.

    `images` fill the parts that name none. If there are no such parts, they lead the first user message.
    """
    loose: list[Any] = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
    if prompt is DESCRIBE:
        prompt = DEFAULT_VIDEO_PROMPT if any(map(reader.is_video, loose)) else DEFAULT_PROMPT
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    require(isinstance(turns, Sequence) and turns, _FORM)
    opening = [{"role": "system", "content": system}] if system else []
    messages = [_message(turn) for turn in (*opening, *turns)]
    _check_text([part["text"] for message in messages for part in message["content"] if part["type"] == "text"])
    require(any(message["role"] == "user" for message in messages), "The conversation has no user message.")
    if messages[-1]["role"] == "assistant":
        _prepare_continued(messages)

    def parts() -> list[dict[str, Any]]:
        return [part for message in messages for part in message["content"] if part["type"] in _MEDIA]

    if all("given" in part for part in parts()):
        first = next(message for message in messages if message["role"] == "user")
        first["content"][:0] = [{"type": "image"} for _ in loose]
    empty = sum("given" not in part for part in parts())
    require(empty == len(loose), f"The conversation has {empty} empty image parts, and {len(loose)} images were given.")
    media = []
    for part in parts():
        given = part.pop("given") if "given" in part else loose.pop(0)
        media.append(reader.open(given, as_video=part["type"] == "video"))
        part["type"] = "video" if isinstance(media[-1], Video) else "image"
    return messages, media


def _prepare_continued(messages: list[dict[str, Any]]) -> None:
    """A last message of the assistant's is to be continued. An empty one is only the place for the answer."""
    parts = messages[-1]["content"]
    require(all(part["type"] == "text" for part in parts), "A message that is to be continued can hold only text.")
    text = "".join(part["text"] for part in parts)
    if text.strip():
        parts[:] = [{"type": "text", "text": text}]
    else:
        messages.pop()


def _check_text(texts: Sequence[str]) -> None:
    length = sum(map(len, texts))
    require(
        length <= MAX_PROMPT_CHARACTERS,
        f"The prompt has {length:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it.",
    )
    require_unicode("".join(texts), "The prompt")


def _message(turn: Any) -> dict[str, Any]:
    require(isinstance(turn, Mapping) and "role" in turn and "content" in turn, _FORM)
    content = turn["content"]
    require(not turn.get("tool_calls") and not turn.get("function_call"), "A message cannot hold tool calls.")
    role = "system" if turn["role"] == "developer" else turn["role"]
    return {"role": role, "content": [*map(_part, content if isinstance(content, list | tuple) else [content])]}


def _part(part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    text = part.get("text") if kind == "text" else part
    if isinstance(text, str):
        return {"type": "text", "text": text}
    if kind in _MEDIA:
        key = next((key for key in (kind, "path", "url") if key in part), None)
        if kind == "video" and (strange := part.keys() - {"type", "in_place", key}):
            raise MMDecodeError(f"A video part cannot set {min(strange)}. Give frames=, fps= or max_side= to the call.")
        bare = {"type": kind, "in_place": True} if part.get("in_place") else {"type": kind}
        return bare if key is None else {**bare, "given": part[key]}
    if kind in ("image_url", "video_url"):
        url = part.get(kind)
        url = url.get("url") if isinstance(url, Mapping) else url
        require(url is not None, f"Such a part is {{'type': '{kind}', '{kind}': {{'url': 'data:...'}}}}.")
        return {"type": kind.removesuffix("_url"), "given": url}
    raise MMDecodeError(f"A message holds text, image and video parts, not {kind or type(part).__name__!r}.")

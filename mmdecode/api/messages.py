"""A question or a conversation, as users write it, in the one form that adapters take."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image

from mmdecode.defaults import MAX_PROMPT_CHARACTERS
from mmdecode.errors import MMDecodeError, require, require_unicode
from mmdecode.utils.images import ImageLike, open_image

Images = ImageLike | Sequence[ImageLike] | None
Question = str | Sequence[Mapping[str, Any]]

_FORM = "A prompt is a string, or a list of messages such as {'role': 'user', 'content': 'What is this?'}."


def conversation(images: Images, prompt: Question, system: str | None) -> tuple[list[dict[str, Any]], list[Image]]:
    """The messages, with bare image parts, and the opened images in order.

    `images` fill the image parts that name no image. If there are none, they lead the first user message.
    """
    loose: list[Any] = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    require(isinstance(turns, Sequence) and turns, _FORM)
    messages = [_message(turn) for turn in ([{"role": "system", "content": system}] if system else []) + list(turns)]
    _check_text([part["text"] for message in messages for part in message["content"] if part["type"] == "text"])
    require(any(message["role"] == "user" for message in messages), "The conversation has no user message.")
    if messages[-1]["role"] == "assistant":
        _prepare_continued(messages)

    def parts() -> list[dict[str, Any]]:
        return [part for message in messages for part in message["content"] if part["type"] == "image"]

    if all("image" in part for part in parts()):
        first = next(message for message in messages if message["role"] == "user")
        first["content"][:0] = [{"type": "image"} for _ in loose]
    empty = sum("image" not in part for part in parts())
    require(empty == len(loose), f"The conversation has {empty} empty image parts, and {len(loose)} images were given.")
    return messages, [open_image(part.pop("image") if "image" in part else loose.pop(0)) for part in parts()]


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
    if kind == "image":
        key = next((key for key in ("image", "path", "url") if key in part), None)
        bare = {"type": "image", "in_place": True} if part.get("in_place") else {"type": "image"}
        return bare if key is None else {**bare, "image": part[key]}
    if kind == "image_url":
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, Mapping) else url
        require(url is not None, "An image_url part is {'type': 'image_url', 'image_url': {'url': 'data:...'}}.")
        return {"type": "image", "image": url}
    raise MMDecodeError(f"A message holds text and image parts, not {kind or type(part).__name__!r}.")

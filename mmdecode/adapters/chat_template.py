"""A conversation as the text that a model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdecode.errors import UnsupportedError

Messages = Sequence[Mapping[str, Any]]

_LABELS = {"system": "", "user": "Question: ", "assistant": "Answer: "}
_PROBE = "WordsBeforeAnImage"


def continues(messages: Messages) -> bool:
    """Whether the answer goes on from the last message, and is not a new one."""
    return bool(messages) and messages[-1]["role"] == "assistant"


def plain_text(messages: Messages) -> str:
    """For a model with no chat template. One question goes in as it is; more turns take BLIP-2's form."""
    texts = [" ".join(part["text"] for part in turn["content"] if part["type"] == "text") for turn in messages]
    if all(turn["role"] != "assistant" for turn in messages):
        return " ".join(texts)
    turns = (_LABELS.get(turn["role"], "") + text for turn, text in zip(messages, texts, strict=True))
    return " ".join(turns if continues(messages) else [*turns, "Answer:"])


def render(processor: Any, messages: Messages) -> str:
    """An image part that says `in_place` stays where it is, also under a template that would put it first."""
    if not getattr(processor, "chat_template", None):
        raise UnsupportedError(
            "This processor has no chat template. Set `processor.chat_template`, or prepare the inputs "
            "yourself and call mm.generate."
        )
    if any(map(_has_image_in_text, messages)) and _puts_images_first(processor):
        messages = [_spelt_out(own, processor) if _has_image_in_text(own) else own for own in messages]
    ending = "continue_final_message" if continues(messages) else "add_generation_prompt"
    return str(processor.apply_chat_template(list(messages), tokenize=False, **{ending: True}))


def _has_image_in_text(message: Mapping[str, Any]) -> bool:
    parts = message["content"]
    first_text = next((at for at, part in enumerate(parts) if part["type"] == "text"), len(parts))
    return any(part.get("in_place") for part in parts[first_text:])


def _puts_images_first(processor: Any) -> bool:
    """LLaVA's templates do."""
    probe = [{"role": "user", "content": [{"type": "text", "text": _PROBE}, {"type": "image"}]}]
    placeholder = getattr(processor, "image_token", None)
    return placeholder is not None and str(placeholder) in render(processor, probe).partition(_PROBE)[0]


def _spelt_out(message: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    parts = message["content"]
    text = "".join(own["text"] if "text" in own else str(getattr(processor, f"{own['type']}_token")) for own in parts)
    return {**message, "content": [{"type": "text", "text": text}]}

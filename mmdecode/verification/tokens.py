"""Between sentences and tokens. A token's text can depend on the one before it, so nothing is decoded alone."""

from collections.abc import Sequence

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.verification.sentences import sentence_end

_CONTEXT = 4  # tokens


def text_of(adapter: VisionAdapter, tokens: Sequence[int], span: slice) -> str:
    """What `tokens[span]` add to those before them."""
    context = tokens[max(0, span.start - _CONTEXT) : span.start]
    return adapter.text([*context, *tokens[span]])[len(adapter.text(context)) :]


def sentence_stop(adapter: VisionAdapter, tokens: Sequence[int], span: slice) -> int:
    """Where the span's first sentence ends. The tokens after that only showed that it had."""
    text = text_of(adapter, tokens, span)
    sentence = text[: sentence_end(text)]
    stop: int = span.stop
    while stop - 1 > span.start and text_of(adapter, tokens, slice(span.start, stop - 1)).startswith(sentence):
        stop -= 1
    return stop


def continuation(adapter: VisionAdapter, text: str, before: str) -> tuple[int, ...]:
    """Tokens that add exactly `text` to `before`. Many tokenizers would put a space in front of it."""
    if before:
        anchor = "a" if text[:1].isspace() else "\n"
        prefix, whole = adapter.tokenize(anchor), adapter.tokenize(anchor + text)
        if whole[: len(prefix)] == prefix:
            return whole[len(prefix) :]
    return adapter.tokenize(text)

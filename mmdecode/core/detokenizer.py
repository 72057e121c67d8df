"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

from mmdecode.core.prompt import Prompt

_INCOMPLETE = "\ufffd"  # how a character shows until the last of its tokens has come
_LONGEST_CHARACTER = 4  # bytes


class Detokenizer:
    """A token's text depends on those just before it, so each call decodes a short window, not the whole answer."""

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(context)  # the tokens of the last piece
        self._pending: list[int] = []  # those that have added no whole character yet

    def peek(self, tokens: Sequence[int]) -> str:
        """What these tokens would add."""
        before = self._decode(self._context) if self._context else ""
        return self._decode([*self._context, *self._pending, *tokens])[len(before) :]

    def add(self, tokens: Sequence[int], last: bool = False) -> str:
        piece = self.peek(tokens)
        self._pending += tokens
        if not last and (not piece or piece.endswith(_INCOMPLETE)):
            return ""
        if piece.endswith(_INCOMPLETE):
            piece = self._with_broken_end() or piece
        self._context, self._pending = self._pending, []
        return piece

    def _with_broken_end(self) -> str | None:
        """Llama's tokenizer would let a cut-off character spoil all the byte tokens before it."""
        before = len(self._decode(self._context))
        for cut in range(1, min(_LONGEST_CHARACTER, len(self._pending) + 1)):
            whole = self._decode([*self._context, *self._pending[:-cut]])
            if not whole.endswith(_INCOMPLETE):
                return whole[before:] + self._decode(self._pending[-cut:])
        return None


def detokenizer_after(prompt: Prompt, decode: Callable[[Sequence[int]], str]) -> Detokenizer:
    """For a prompt's answer. It knows the last whole characters of a continued message, or a space may be lost."""
    ends = (prompt.ids[-length:] for length in range(1, 4 * _LONGEST_CHARACTER)) if prompt.continues else ()
    return Detokenizer(
        decode, next((tokens for tokens in ends if (text := decode(tokens)) and not is_broken(text)), ())
    )


def is_broken(text: str) -> bool:
    return _INCOMPLETE in text

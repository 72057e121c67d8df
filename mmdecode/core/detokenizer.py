"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # how a character shows until the last of its tokens has come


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
        self._context, self._pending = self._pending, []
        return piece

"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # how a character shows until the last of its tokens has come


class Detokenizer:
    """A token's text depends on those just before it, so each call decodes a short window, not the whole answer."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._context: list[int] = []  # the tokens of the last piece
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


class StrippedText:
    """Pieces that add up to the stripped answer: white space is held until something follows it."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._detokenizer = Detokenizer(decode)
        self._space: str | None = None  # `None` before the first letter

    def add(self, tokens: Sequence[int], last: bool) -> str:
        piece = self._detokenizer.add(tokens, last)
        text = piece.lstrip() if self._space is None else self._space + piece
        shown = text.rstrip()
        if text:
            self._space = text[len(shown) :]
        return shown

"""JSON schemas and regular expressions as constraints, on llguidance."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from mmdecode.core.constraint import Matcher
from mmdecode.errors import MMDecodeError, UnsupportedError, require, require_unicode
from mmdecode.search.schemas import close_objects, read_schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_REGEX = 10_000  # characters

# With its white space fixed, most of a JSON answer is forced. A schema's own options could switch off checks.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Most models open an answer with a space. One is allowed, and is never part of the text.
_JSON = 'start: " "? body\nbody: %json {}'
_REGEX = 'start: ANSWER\nANSWER: " " PATTERN | (PATTERN & ~/ (?s:.*)/)\nPATTERN: /{}/'

_vocabularies: WeakKeyDictionary[Any, tuple[int, LLTokenizer]] = WeakKeyDictionary()
_indexing = threading.Lock()


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """llguidance's index of a tokenizer, which takes most of a second to make."""
    from llguidance.hf import from_tokenizer

    with _indexing:
        size, vocabulary = _vocabularies.get(tokenizer, (0, None))
        if vocabulary is None or size != len(tokenizer):
            try:
                vocabulary = from_tokenizer(tokenizer)
            except ValueError as error:
                raise UnsupportedError(
                    f"schema and regex cannot be used with this model's tokenizer ({error}). choices can."
                ) from error
            _vocabularies[tokenizer] = len(tokenizer), vocabulary
        return vocabulary


class Grammar:
    """A `Constraint`."""

    def __init__(self, lark: str, vocabulary: LLTokenizer, name: str) -> None:
        from llguidance import LLMatcher

        self._vocabulary = vocabulary
        self._start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        self._copying = threading.Lock()
        if not self._start.is_error():
            self._start.compute_bitmask()  # one that nothing can match shows only now
        if self._start.is_error():
            raise MMDecodeError(f"This {name} cannot be used: {_reason(self._start)}")

    @classmethod
    def of_schema(cls, text: str, vocabulary: LLTokenizer) -> Grammar:
        schema = {**read_schema(text), "x-guidance": _JSON_OPTIONS}
        if '"oneOf"' in text:  # closing could part branches that overlap, and an answer would then match both
            cls(_JSON.format(json.dumps(schema)), vocabulary, "schema")
        close_objects(schema)
        return cls(_JSON.format(json.dumps(schema)), vocabulary, "schema")

    @classmethod
    def of_regex(cls, regex: object, vocabulary: LLTokenizer) -> Grammar:
        from llguidance import regex_to_lark

        return cls(_REGEX.format(regex_to_lark(regex_text(regex))), vocabulary, "regex")

    def matcher(self) -> Matcher:
        with self._copying:
            return _Matcher(self._start.deep_copy(), self._vocabulary)

    def text(self, tokens: Sequence[int]) -> str:
        vocabulary = self._vocabulary
        spelt = [token for token in tokens if token < vocabulary.vocab_size and not vocabulary.is_special_token(token)]
        return vocabulary.decode_str(spelt).removeprefix(" ")


def regex_text(regex: object) -> str:
    """A pattern as text, with the flags of a compiled one inside it."""
    if isinstance(regex, re.Pattern) and isinstance(regex.pattern, str):
        require(not regex.flags & re.ASCII, "regex cannot have the flag re.ASCII. Write [a-zA-Z0-9_] for \\w.")
        flags = "".join(letter for letter in "imsx" if regex.flags & re.RegexFlag[letter.upper()])
        regex = f"(?{flags}){regex.pattern}" if flags else regex.pattern
    require(isinstance(regex, str) and regex, f"regex must be a regular expression, not {regex!r:.60}.")
    text = str(regex)
    require(len(text) <= MAX_REGEX, f"The regex has {len(text):,} characters; at most {MAX_REGEX:,} work.")
    require_unicode(text, "The regex")
    is_verbose = re.search(r"\(\?[a-zA-Z]*x", text) and "\n" in text
    require(not is_verbose, "A verbose regex cannot have line breaks. Write it on one line, without comments.")
    return text


def _reason(matcher: LLMatcher) -> str:
    """llguidance's error, without its places in a grammar that the user has never seen."""
    if "NoExtension" in matcher.get_error():
        return "no text that this model can write matches it."
    if "forced bytes" in matcher.get_error():
        return "it spells out a special token such as <think>, or a character that this model lacks."
    message = re.split(r"\n +\d+ \||\n<state>", matcher.get_error())[0]
    message = re.sub(
        r"^at \d+\(\d+\): (failed to compile JSON schema: )?|(?<=parse error:)\n(?s:.*)\nerror:", "", message
    )
    return " ".join(message.split()).rstrip(".") + "."


class _Matcher:
    """One llguidance matcher, which is moved back and forth to the text that is asked about."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._consumed: list[int] = []

    def allowed(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._after(tokens).compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocabulary.vocab_size, bitorder="little").view(np.bool_)
        mask[self._vocabulary.eos_token] = False  # the request has its own end tokens
        return mask

    def accepts(self, tokens: Sequence[int], following: Sequence[int]) -> bool:
        if any(token >= self._vocabulary.vocab_size or token == self._vocabulary.eos_token for token in following):
            return False
        return self._after(tokens).validate_tokens(list(following)) == len(following)

    def is_whole(self, tokens: Sequence[int]) -> bool:
        return self._after(tokens).is_accepting()

    def forced(self, tokens: Sequence[int]) -> list[int]:
        matcher = self._after(tokens)
        certain = matcher.compute_ff_tokens()
        # llguidance leaves out the last bytes if a token could join them to the free text after. Most often none does.
        rest = matcher.compute_ff_bytes()[len(self._vocabulary.decode_bytes(certain)) :]
        likely = [*certain, *self._vocabulary.greedy_tokenize(rest.decode(errors="ignore"))]
        return likely[: matcher.validate_tokens(likely)]

    def left_open(self, tokens: Sequence[int]) -> list[bool]:
        return [self._is_open(tokens[:at], token) for at, token in enumerate(tokens)]

    def _is_open(self, tokens: Sequence[int], token: int) -> bool:
        if token >= self._vocabulary.vocab_size or self._vocabulary.is_special_token(token):  # an end token
            return not self._after(tokens).is_stopped()
        text = self._vocabulary.decode_bytes([token])
        if not tokens:  # the space before an answer is no part of it
            tokens, text = self._vocabulary.greedy_tokenize(" "), text.removeprefix(b" ")
        return not self._after(tokens).compute_ff_bytes().startswith(text)

    def _after(self, tokens: Sequence[int]) -> LLMatcher:
        wanted, consumed = list(tokens), self._consumed
        shared = min(len(wanted), len(consumed))
        while wanted[:shared] != consumed[:shared]:
            shared -= 1
        if shared < len(consumed):
            self._matcher.rollback(len(consumed) - shared)
        if shared < len(wanted):
            self._matcher.consume_tokens(wanted[shared:])
        self._consumed = wanted
        self._check()
        return self._matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise MMDecodeError(f"The answer cannot be kept to its schema or regex: {_reason(self._matcher)}")

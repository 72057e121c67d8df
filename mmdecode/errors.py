"""The errors and warnings that a user's input can cause."""

import difflib
import re
import warnings
from collections.abc import Callable, Iterable

Note = Callable[[str], None]  # is told what was left out of an input, and how to include it

_LONGEST_MESSAGE = 1500  # characters
_LONGEST_WORD = 400  # room for any usual path
_LONGEST_LIST = 12  # of names to choose from
_SURROGATE = re.compile("[\ud800-\udfff]")
_DATA_URL = re.compile(r"(data:[\w/+.;=-]{1,60},)[^\s'\"]{40,}")
_HUB_TOKEN = re.compile(r"(token\W{1,4}hf_)\w+")  # in a spec that is quoted back


def shorten(message: str) -> str:
    """`message` without the middle of whatever is huge in it. Its ends say what went wrong and what to do."""
    message = _HUB_TOKEN.sub(r"\1...", _DATA_URL.sub(r"\1...", message))
    message = re.sub(r"\S+", lambda word: _without_middle(word[0], _LONGEST_WORD), message)
    return _without_middle(message, _LONGEST_MESSAGE)


def _without_middle(text: str, limit: int) -> str:
    kept = limit // 3
    return text if len(text) <= limit else f"{text[:kept]}[...]{text[-kept:]}"


class MMDecodeError(ValueError):
    """Bad input, a bad setting, or a model or combination that cannot work."""

    def __init__(self, *arguments: object) -> None:
        # Messages quote the user's values, which may be of any size.
        super().__init__(*(shorten(each) if isinstance(each, str) else each for each in arguments))


class ImageError(MMDecodeError):
    """An image that is missing, damaged or too large."""


class VideoError(ImageError):
    """A video that is missing, damaged or too large, or that has no pictures."""


class UnsupportedError(MMDecodeError):
    """A model, option or combination that mmdecode cannot run."""


class InputWarning(UserWarning):
    """A part of an input was left out, or was read in a way that may not be the one that was meant."""


def warn(message: str) -> None:
    warnings.warn(shorten(message), InputWarning, stacklevel=2)


def unknown(kind: str, name: str, known: Iterable[str]) -> MMDecodeError:
    """The error for a misspelt name, with the nearest valid ones."""
    names, wanted = sorted(known), name[:_LONGEST_WORD].lower()
    if nearest := difflib.get_close_matches(wanted, names):
        others = f" Also near: {', '.join(nearest[1:])}." if nearest[1:] else ""
        return MMDecodeError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?{others}")
    if len(names) > _LONGEST_LIST:
        nearest = difflib.get_close_matches(wanted, names, cutoff=0)
        return MMDecodeError(f"Unknown {kind} {name!r}. The nearest are: {', '.join(nearest)}.")
    return MMDecodeError(f"Unknown {kind} {name!r}. Choose from: {', '.join(names) or 'none'}.")


def require(condition: object, message: str) -> None:
    if not condition:
        raise MMDecodeError(message)


def require_unicode(text: str, name: str) -> None:
    """A Python string may hold half of a surrogate pair, which no tokenizer takes."""
    require(not _SURROGATE.search(text), f"{name} is not valid Unicode.")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in phrases)

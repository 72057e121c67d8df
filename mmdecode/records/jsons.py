"""JSON in any layout: one object per line, an array, objects one after another, or a list inside an object."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from mmdecode.errors import MMDecodeError, Note, warn
from mmdecode.records.fields import Fields, Record, is_known
from mmdecode.records.messages import as_messages

MAX_VALUE = 2**28  # characters in one record, or in an object that wraps the records
_CHUNK = 2**16
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # joined files have byte-order marks in the middle
_WRAPPERS = ("sentences", "imgToEval", "annotations", "questions", "records", "data", "results", "logs")
_ABOUT_THE_SET = ("info", "licenses", "categories")  # COCO's
_DECODER = json.JSONDecoder(strict=False)


class _Value(NamedTuple):
    value: Any
    line: int
    number: int | None  # its place in the file, unless it is the first on its line


def read_json(
    text: TextIO, source: str, by_image: bool = False, note: Note = warn, text_field: str | None = None
) -> Iterator[Record]:
    """With `text_field`, a bare string or number is a record that has only that field."""
    values = _Scanner(text, source).values()
    first = list(islice(values, 2))
    inner = _unwrap(first[0].value, source, by_image, note) if len(first) == 1 else None
    unwrapped = (_Value(value, line, None) for line, value in enumerate(inner or (), 1))
    for value, line, number in chain(first, values) if inner is None else unwrapped:
        fields = {text_field: value} if text_field and isinstance(value, str | int) else value
        record = Record(fields, source, line, number)
        if not isinstance(record.fields, dict):
            raise MMDecodeError(f"{record.where}: a record must be a JSON object, not {value!r:.40}.")
        yield record


def _unwrap(document: Any, source: str, by_image: bool, note: Note) -> list[Any] | None:
    """The records inside a file's only object, unless that object is itself a record."""
    if not isinstance(document, dict) or _is_a_record(document):
        return None
    groups = {name: records for name, value in document.items() if (records := _group(value))}
    if by_image and _is_coco(groups):
        if "annotations" in groups:
            note(f"{source}: each of its images is one record. The model is not shown the annotations.")
        return [{"image_id": image["id"], **image} for image in groups["images"]]
    if name := next((name for name in _WRAPPERS if name in groups), None):
        others = [own for own in groups if own not in (name, *_ABOUT_THE_SET) and isinstance(document[own], list)]
        if others and by_image:
            note(f"{source}: only {name!r} is read. To include {', '.join(others)}, save each as a file of its own.")
        return groups[name]
    if len(groups) > 1:
        raise MMDecodeError(f"{source} holds several lists of records ({', '.join(groups)}). Keep one of them.")
    return next(iter(groups.values()), None) or _group(document)


def _is_a_record(document: dict[str, Any]) -> bool:
    if "custom_id" in document or "doc_id" in document:
        return True
    return any(
        (is_known(name) and isinstance(value, str)) or (name not in _WRAPPERS and _is_a_conversation(value))
        for name, value in document.items()
    )


def _is_a_conversation(value: Any) -> bool:
    messages = as_messages(value)
    return messages is not None and not {"content", "value"}.isdisjoint(messages[0])


def _is_coco(groups: dict[str, list[Any]]) -> bool:
    """Whether it lists its images, and no questions about them."""
    images = groups.get("images", ())
    if not images or not all("id" in image and ("file_name" in image or "coco_url" in image) for image in images):
        return False
    listed = (groups[name][0] for name in _WRAPPERS if name in groups)
    return not any(Fields(answers=True).names(Record(first, "", 1), "prompt") for first in listed)


def _group(value: Any) -> list[Any] | None:
    """A list of objects, or objects keyed by their ids."""
    if isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()):
        return [{"id": key, **item} for key, item in value.items()] or None
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None


class _Scanner:
    """Holds one value at a time, so that a file's size does not matter."""

    def __init__(self, text: TextIO, source: str) -> None:
        self.text, self.source = text, source
        self.buffer, self.at = "", 0
        self.line, self.column = 1, 1  # of `at`
        self.count = 0  # of the values so far

    def values(self) -> Iterator[_Value]:
        """The top-level values and the items of top-level arrays."""
        inside, previous_line = False, 0
        while letter := self._peek():
            if letter == ("]" if inside else "["):
                inside = not inside
                self._advance(self.at + 1)
            else:
                line = self.line
                self.count += 1
                yield _Value(self._value(), line, self.count if line == previous_line else None)
                previous_line = line
        if inside:
            raise MMDecodeError(f"{self.source}, line {self.line}: the file ends inside an array. Is it cut short?")

    def _advance(self, to: int) -> None:
        self.line, self.column = self._place(to)
        self.at = to

    def _place(self, at: int) -> tuple[int, int]:
        last_break = self.buffer.rfind("\n", self.at, at)
        column = self.column + at - self.at if last_break < 0 else at - last_break
        return self.line + self.buffer.count("\n", self.at, at), column

    def _more(self) -> bool:
        """Double what is held, up to a line's end if one is near."""
        chunk = self.text.read(max(_CHUNK, len(self.buffer) - self.at)) + self.text.readline(_CHUNK)
        self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        while True:
            gap = _GAP.match(self.buffer, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.buffer) or not self._more():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                line, column = self._place(error.pos)
                cut = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if cut and len(self.buffer) - self.at > MAX_VALUE:
                    raise self._error(f"this value is past the limit of {MAX_VALUE:,} characters") from None
                if cut and self._more():
                    continue
                place = f"column {column}" if line == self.line else f"line {line}, column {column}"
                cause = f"{error.msg.removesuffix(' at')} at {place}, in record {self.count}"
                raise self._error(f"this is not valid JSON ({cause})") from None
            except (RecursionError, ValueError):
                raise self._error("this value is nested too deeply, or holds a number that is too long") from None
            self._advance(end)
            return value

    def _error(self, cause: str) -> MMDecodeError:
        return MMDecodeError(f"{self.source}, line {self.line}: {cause}.")

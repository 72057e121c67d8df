"""The columns of records that a prompt template names."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import TypeVar

from mmdecode.errors import Note
from mmdecode.records.choices import OPTION_LISTS, option_lines, read_options
from mmdecode.records.fields import Fields, Record, is_blank, plain, video_fields
from mmdecode.records.photos import is_embedded, listed
from mmdecode.utils.templates import PROMPT_SLOTS, doubled_slots, slots

T = TypeVar("T")

_LOOK_AHEAD = 200  # records


class Columns:
    """A name in braces is a column if one of the first records has it. A record that lacks it gives no text."""

    def __init__(self, template: str | None, has_prompt: bool = False) -> None:
        """`has_prompt` if one is given for all records."""
        self._slots, self._has_prompt = set(slots(template)), has_prompt
        self.wanted = [name for name in dict.fromkeys(slots(template)) if name not in ("prompt", "")]
        self._doubled = [name for name in doubled_slots(template) if name not in PROMPT_SLOTS]
        self.found: set[str] = set()

    def survey(self, items: Iterator[T], record_of: Callable[[T], Record], note: Note) -> Iterator[T]:
        """`items`, after a look at as many as it takes to find every name."""
        missing = [name for name in self.wanted if name not in PROMPT_SLOTS]
        seen = []
        for item in islice(items, _LOOK_AHEAD) if missing else ():
            seen.append(item)
            self.found.update(name for name in missing if _value(record_of(item), name) is not None)
            if self.found.issuperset(missing):
                break
        strange = [name for name in missing if name not in self.found and re.fullmatch(r"\w[\w -]*", name)]
        if strange and seen:
            note(
                f"The template's {{{strange[0]}}} is no column, so the model is shown those very characters. "
                f"The columns are: {', '.join(record_of(seen[0]).fields)}."
            )
        yield from seen
        yield from items

    def _names(self, record: Record, question_field: str | None) -> list[str]:
        of_the_question = {name for name in PROMPT_SLOTS if question_field and _field(record, name) == question_field}
        is_placed = self._slots & {"prompt", "", *of_the_question}
        taken = of_the_question if is_placed or not (question_field or self._has_prompt) else PROMPT_SLOTS
        return [name for name in self.wanted if name not in taken]

    def fields(self, record: Record, question_field: str | None) -> list[str]:
        """Those of the record's that the template shows."""
        shown = [field for name in self._names(record, question_field) if (field := _field(record, name)) is not None]
        has_options = any(plain(name) in OPTION_LISTS for name in self.wanted)
        return shown + read_options(record)[1] if has_options else shown

    def values(self, record: Record, question_field: str | None = None) -> dict[str, str]:
        """`{question}` and `{text}` stay the prompt, unless that has another place, or there is none."""
        values = {}
        for name in self._names(record, question_field):
            value = _value(record, name)
            if value is not None or name in self.found:
                self.found.add(name)
                values[name] = value or ""
        return values | {f"{{{name}}}": f"{{{name}}}" for name in self._doubled if _value(record, name) is not None}


def _field(record: Record, name: str) -> str | None:
    if name in record.fields:
        return name
    return next((own for own in record.fields if plain(own) == plain(name) and re.fullmatch(r"[\w -]+", name)), None)


def _value(record: Record, name: str) -> str | None:
    if plain(name) in OPTION_LISTS and (found := read_options(record))[1]:
        return option_lines(found[0])
    if (field := _field(record, name)) is not None:
        return _as_text(listed(record.fields[field]))
    return _folder(record) if name == "folder" else None


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if is_blank(value) else str(value)


def _folder(record: Record) -> str | None:
    """The last folder in the name of its image, or else of its video."""
    for field in (*Fields().names(record, "image"), *video_fields(record)):
        file = record.fields[field]
        if isinstance(file, str) and not is_blank(file) and not is_embedded(file):
            return PurePosixPath(file.replace("\\", "/")).parent.name
    return None

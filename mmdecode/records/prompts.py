"""Files of prompts for an image generator: a prompt on each line, or records."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmdecode.errors import Note
from mmdecode.records.encoding import open_text
from mmdecode.records.fields import Record, plain
from mmdecode.records.jsons import read_json
from mmdecode.records.reading import JSON_SUFFIXES, is_binary_table, read_records, reading
from mmdecode.records.tables import bounded_lines

PROMPT_NAMES = ("prompt", "prompts", "text", "caption", "description", "class", "label")  # the likeliest first
_TABLE_SUFFIXES = (".csv", ".tsv")
_OPENING = 4096  # characters


def read_prompts(path: str | os.PathLike[str], has_columns: bool, note: Note) -> Iterator[Record]:
    """`has_columns` if the caller has named some, which rules out plain lines."""
    source, location = os.fspath(path), Path(os.path.expanduser(path))
    with reading(location, source):
        if not location.is_file() or is_binary_table(location):
            yield from read_records(path, note=note)
            return
        with open_text(location) as text:
            opening = text.read(_OPENING).lstrip()
            text.seek(0)
            if _is_json(location, opening):
                yield from read_json(text, source, note=note, text_field="prompt")
            elif has_columns or _is_a_table(location, opening):
                yield from read_records(path, note=note)
            else:
                if location.suffix.lower() in _TABLE_SUFFIXES:
                    note(f"{source}: each line is one prompt. If the first is a header, give --prompt-field.")
                for number, line in enumerate(bounded_lines(text, source), 1):
                    if line.strip():
                        yield Record({"prompt": line.strip()}, source, number)


def _is_json(path: Path, opening: str) -> bool:
    """A prompt may begin with a bracket too, as in `{red|blue} fox`."""
    start = "".join(opening[:200].split())
    return path.suffix.lower() in JSON_SUFFIXES or start.startswith(('{"', '[{"', '["'))


def _is_a_table(path: Path, opening: str) -> bool:
    lines = opening.splitlines() or [""]
    if path.suffix.lower() not in _TABLE_SUFFIXES:
        return _names_a_prompt(lines[0].split("\t")) and ("\t" in lines[0] or plain(lines[0]) in ("prompt", "prompts"))
    rows = [[cell for cell in re.split("[\t,;|]", line) if cell.strip()] for line in lines]
    below_titles = next((cells for cells in rows[:10] if len(cells) > 1), [])
    if _names_a_prompt(rows[0]) or _names_a_prompt(below_titles):
        return True
    # Without a known name, tabs or words without spaces between them still make a header.
    return "\t" in lines[0] or (" " not in lines[0] and any(mark in lines[0] for mark in ",;|"))


def _names_a_prompt(cells: list[str]) -> bool:
    return any(plain(cell) in PROMPT_NAMES for cell in cells)

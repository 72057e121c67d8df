"""MME's text files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mmdecode.errors import MMDecodeError, require
from mmdecode.records.encoding import open_text
from mmdecode.records.fields import Record
from mmdecode.records.photos import find_image, is_image_name
from mmdecode.records.tables import split_tabs

_QUESTIONS = "questions_answers_YN"


def _opening_cells(path: Path) -> list[str]:
    with suppress(MMDecodeError, UnicodeError), open_text(path) as text:
        return next((cells for _, cells in split_tabs(islice(text, 8))), [])
    return []


def is_mme(path: Path) -> bool:
    """Whether this is a text file that starts with a question and its label, or with an image and then those."""
    cells = _opening_cells(path) if path.suffix.lower() == ".txt" and path.is_file() else []
    label = cells[2:3] if cells and is_image_name(cells[0]) else cells[1:2]
    return [cell.lower() for cell in label] in (["yes"], ["no"])


def is_results(path: Path) -> bool:
    return is_image_name(_opening_cells(path)[0])


def read_questions(path: Path, root: Path, source: str) -> Iterator[Record]:
    """One image's questions. The image has the file's name, and lies beside it or in `../images`."""
    subtask = path.parent / os.pardir if path.absolute().parent.name == _QUESTIONS else path.parent
    folder = subtask / "images" if subtask != path.parent else subtask
    image = Path(os.path.relpath(find_image(path.stem, folder) or folder / f"{path.stem}.jpg", root)).as_posix()
    category = os.path.basename(os.path.abspath(subtask))
    with open_text(path) as text:
        for line, cells in split_tabs(text):
            require(
                len(cells) > 1 and not any(cells[2:]), f"{source}, line {line}: expected a question, a tab and a label."
            )
            yield Record({"image": image, "question": cells[0], "label": cells[1], "category": category}, source, line)

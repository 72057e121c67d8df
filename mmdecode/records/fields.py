"""A record, and which of its fields holds what."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from mmdecode.errors import MMDecodeError
from mmdecode.records.photos import is_video_name

Role = Literal["id", "image", "prompt", "label", "answer"]

# The usual names, in tiers. An earlier tier wins; two names of one tier must agree.
_NAMES: dict[Role, tuple[str, ...]] = {
    "id": ("question_id qid", "id", "uid sample_id", "index idx"),
    "image": (
        "image images",
        "image_path img_path image_file image_name image_filename",
        "img photo picture",
        "file_name filename file_path filepath file path",
        "image_id img_id",
    ),
    "prompt": ("question prompt query instruction",),
    "label": ("label gt gt_answer gt_ans ground_truth truth", "target expected", "input_answer"),
    "answer": ("answer", "response prediction pred model_answer output", "caption"),
}
CONVERSATION_NAMES = ("conversations", "conversation", "messages", "message", "texts")
_VIDEO = re.compile(r"video(?:s|path|file|name|filename|url)?")
_LONGEST_NAME = 200  # a cell that is tried as a name may hold a whole image
_KNOWN = frozenset(" ".join(tier for tiers in _NAMES.values() for tier in tiers).replace("_", "").split()) | {"text"}


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]  # as the file has them; a table's cells are strings
    source: str  # the file or folder, as it was named
    line: int  # where it starts; its number, counted from 1, where there are no lines to count
    number: int | None = None  # its place in the file, if it shares its line with other records
    attached: tuple[str, ...] = ()  # the fields that were found beside an image, as in a folder's metadata
    captions: tuple[str, ...] = ()  # the fields that describe the image, although they have a question's name

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.line}" + ("" if self.number is None else f", record {self.number}")


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def plain(name: str) -> str:
    """One spelling for `Question ID`, `question_id` and `questionId`."""
    return _plain(str(name)[:_LONGEST_NAME])


def is_known(name: str) -> bool:
    return plain(name) in _KNOWN


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace())) or _is_nan(value)


def _is_nan(value: object) -> bool:
    """How pandas writes an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def is_video_field(name: str) -> bool:
    return bool(_VIDEO.fullmatch(plain(name)))


def video_fields(record: Record) -> list[str]:
    """Those that name a file come first. The others may hold a title, or a name without its suffix."""
    names = [name for name, value in record.fields.items() if is_video_field(name) and not is_blank(value)]
    return sorted(names, key=lambda name: not isinstance(own := record.fields[name], str) or not is_video_name(own))


def unnamed_field(record: Record, what: str, role: Role, advice: str = "") -> MMDecodeError:
    """The error for a record in which no field plays `role`. `advice` continues its last sentence."""
    return MMDecodeError(
        f"{record.where}: no field has a usual name for the {what}. Name one of {', '.join(map(str, record.fields))} "
        f"with --{role}-field{advice}."
    )


def asks_something(record: Record) -> bool:
    return any(plain(name) in CONVERSATION_NAMES for name in record.fields) or bool(Fields().names(record, "prompt"))


@dataclass(frozen=True)
class Fields:
    """Finds a record's id, image, prompt, label and answer: under the names given here, or else the usual ones.

    A field called `text` is the question in a file of questions, and the answer in a file of `answers`.
    """

    id: str | None = None
    image: str | None = None
    prompt: str | None = None
    label: str | None = None
    answer: str | None = None
    answers: bool = False

    def names(self, record: Record, role: Role) -> list[str]:
        """The fields that could play `role`."""
        return _candidates(self, tuple(record.fields), record.captions)[role]

    def name(self, record: Record, role: Role) -> str | None:
        """The field that plays `role`, spelt as in the record."""
        names = self.names(record, role)
        if not names and getattr(self, role) is not None:
            raise MMDecodeError(
                f"{record.where} has no field {getattr(self, role)!r}. It has: {', '.join(record.fields)}."
            )
        filled = [name for name in names if not is_blank(record.fields[name])] or names
        for other in filled[1:]:
            if record.fields[other] != record.fields[filled[0]]:
                raise MMDecodeError(
                    f"{record.where}: both {filled[0]!r} and {other!r} could be the {role}. "
                    f"Name one with --{role}-field."
                )
        return filled[0] if filled else None

    def get(self, record: Record, role: Role) -> Any:
        """That field's value, or `None` if there is no such field. An empty cell is the empty string."""
        name = self.name(record, role)
        return None if name is None else record.fields[name]


@lru_cache(maxsize=256)
def _candidates(fields: Fields, names: tuple[str, ...], captions: tuple[str, ...]) -> dict[Role, list[str]]:
    found = {role: _given(name, role, names) for role in _NAMES if (name := getattr(fields, role)) is not None}
    # A label or an id may share its field with another role, as in `--label-field answer`.
    free = [name for name in names if not any(name in found.get(role, ()) for role in ("image", "prompt", "answer"))]
    if described := [name for name in captions if name in free]:
        found.setdefault("answer", described[:1])
        free = [name for name in free if name not in described]
    for role, tiers in _NAMES.items():
        if role not in found:
            found[role] = next(filter(None, (_matching(tier, free) for tier in tiers)), [])

    takers_of_text: tuple[Role, ...] = ("answer", "prompt") if fields.answers else ("prompt", "answer")
    if {"error", "source"} <= set(names) and "answer" not in names:  # a line of `run` that has no answer
        found["answer"] = []
        takers_of_text = ("prompt",)
    for role in takers_of_text:
        if not found[role] and getattr(fields, role) is None:
            found[role] = _matching("text", free)
            break
    return found


def _given(wanted: str, role: Role, names: Sequence[str]) -> list[str]:
    """The fields that a name from the user stands for."""
    if role == "image" and wanted not in names:
        wanted = wanted.split(",")[0]  # a run may show several
    return [wanted] if wanted in names else [name for name in names if plain(name) == plain(wanted)]


def _matching(tier: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if plain(name) in map(plain, tier.split())]

"""From prompts and records to the pictures that are wanted."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from mmdecode.errors import MMDecodeError, Note, require
from mmdecode.jobs.tasks import without_images
from mmdecode.records import Fields, Record
from mmdecode.records.columns import Columns
from mmdecode.records.fields import is_blank, is_known, plain, unnamed_field
from mmdecode.records.photos import is_image_name
from mmdecode.records.prompts import PROMPT_NAMES, read_prompts
from mmdecode.records.reading import items_of
from mmdecode.utils.templates import PROMPT_SLOTS, fill

Prompts = str | os.PathLike[str] | Iterable[str | int | Mapping[str, Any] | None]

MAX_PICTURES = 50_000
_COLUMNS = {  # what a record may set, and the usual names for it
    "name": ("name", "filename", "outputname"),
    "seed": ("seed", "evaluationseed"),
    "guidance": ("guidance", "guidancescale", "cfg", "cfgscale", "evaluationguidance"),
    "negative_prompt": ("negativeprompt", "negative"),
    "size": ("size",),
}
_LONGEST_NAME = 200  # bytes, of each part of a name
_STARTS_AS_A_SIZE = re.compile(r"[\s\[(]*\d")
_NOT_IN_A_NAME = re.compile(r'[\0-\x1f\x7f<>:"|?*\ud800-\udfff]')


@dataclass(frozen=True)
class Order:
    """One record's wishes."""

    prompt: str | int | None
    where: str
    name: str | None = None  # without its suffix
    seed: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # over those of the batch
    others: Mapping[str, Any] = field(default_factory=dict)  # its fields that do not change the picture


def read_orders(
    prompts: Prompts, prompt_field: str | None, template: str | None, limit: int | None, note: Note
) -> list[Order]:
    require(limit is None or (isinstance(limit, int) and limit > 0), "limit must be a whole number above 0.")
    columns = Columns(template)
    has_columns = prompt_field is not None
    is_a_file = isinstance(prompts, str | os.PathLike)
    records = read_prompts(prompts, has_columns, note) if isinstance(prompts, str | os.PathLike) else _records(prompts)
    surveyed = columns.survey(records, lambda record: record, note)
    wanted = islice(surveyed, min(limit or MAX_PICTURES + 1, MAX_PICTURES + 1))
    orders = [_order(record, prompt_field, template, columns) for record in wanted]
    require(orders, f"{prompts} holds no prompts. Write one on each line." if is_a_file else "There are no prompts.")
    require(len(orders) <= MAX_PICTURES, f"The limit for one batch is {MAX_PICTURES:,} pictures. Use --limit.")
    if unused := [*dict.fromkeys(name for order in orders for name in order.others if not is_known(name))]:
        note(
            f"These fields do not change the pictures: {', '.join(unused[:20])}. To add one to the prompts: "
            f'--prompt-template "{template or "{prompt}"}, {{{unused[0]}}}"'
        )
    return orders


def picture_seeds(orders: Sequence[Order], count: int, seed: int | None) -> list[int]:
    """`count` for each order in turn: from its own seed, or else from `seed` and the picture's place among all."""
    from mmdecode.core.noise import row_seeds

    seeds = row_seeds(seed, len(orders) * count)
    for number, order in enumerate(orders):
        if order.seed is not None:
            seeds[number * count : (number + 1) * count] = row_seeds(order.seed, count)
    return seeds


def _records(given: Iterable[Any]) -> Iterator[Record]:
    for number, item in enumerate(items_of(given), 1):
        yield Record(dict(item) if isinstance(item, Mapping) else {"prompt": item}, "prompts", number)


def _order(record: Record, prompt_field: str | None, template: str | None, columns: Columns) -> Order:
    if prompt_field is None:
        source = _named(record, PROMPT_NAMES)
    else:
        source = Fields(prompt=prompt_field).name(record, "prompt")
    values = columns.values(record, source)
    if source is None and values.keys() <= set(PROMPT_SLOTS):
        raise unnamed_field(record, "prompt", "prompt")
    prompt = "" if source is None else record.fields[source]
    is_unconditional = prompt is None and record.source == "prompts"
    require(is_unconditional or source is None or not is_blank(prompt), f"{record.where}: the prompt is empty.")
    require(isinstance(prompt, str | int | None), f"{record.where}: a prompt is a text or a class, not {prompt!r:.40}.")

    if prompt is not None and template is not None:
        prompt = fill(template, str(prompt), values)

    placed = columns.fields(record, source)
    options, read = _wishes(record, source, placed)
    name, seed = options.pop("name", None), options.pop("seed", None)
    others = {key: value for key, value in record.fields.items() if key not in (source, *placed, *read)}
    return Order(
        prompt,
        record.where,
        None if name is None else _stem(str(name), record),
        None if seed is None else _seed(seed, record),
        options,
        without_images(others),
    )


def _wishes(record: Record, source: str | None, placed: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """What a record sets, under the keys of `_COLUMNS`; and the fields that were read for it.

    `source` is the prompt's field, and `placed` are those that the template shows.
    """
    fields = record.fields
    found = {key: name for key, names in _COLUMNS.items() if (name := _named(record, names)) and name != source}
    # A size that is in the prompt, or is a word, is that of a thing in the picture.
    if "size" in found and (found["size"] in placed or not _STARTS_AS_A_SIZE.match(str(fields[found["size"]]))):
        del found["size"]
    wishes = {key: fields[name] for key, name in found.items() if not is_blank(fields[name])}
    read = list(found.values())
    if "guidance" in wishes:
        wishes["guidance"] = _number(wishes["guidance"], record, "guidance")
    sides = [name for side in ("width", "height") if (name := _named(record, (side,))) and name not in placed]
    if len(sides) == 2 and "size" not in wishes and not any(is_blank(fields[name]) for name in sides):
        wishes["size"] = "x".join(str(fields[name]) for name in sides)
        read += sides
    return wishes, read


def _named(record: Record, names: tuple[str, ...]) -> str | None:
    return next((own for name in names for own in record.fields if plain(own) == name), None)


def _number(value: Any, record: Record, name: str) -> float:
    try:
        return float(re.sub(r"^(\d+),(\d{1,2})$", r"\1.\2", str(value)))  # half of Europe's spreadsheets write 7,5
    except ValueError:
        raise MMDecodeError(f"{record.where}: the {name} must be a number, not {value!r:.40}.") from None


def _seed(value: Any, record: Record) -> int | None:
    """-1 is other programs' word for any seed."""
    match = re.fullmatch(r"(-?\d{1,20})(?:\.0+)?", str(value).strip())
    if match is None:
        raise MMDecodeError(f"{record.where}: the seed must be a whole number, not {value!r:.40}.")
    return None if int(match[1]) == -1 else int(match[1])


def _stem(name: str, record: Record) -> str:
    """A name may have folders in it, but cannot lead out of the output's."""
    path = PurePosixPath(name.strip().replace("\\", "/"))
    is_odd = any(part.startswith(".") or len(part.encode(errors="replace")) > _LONGEST_NAME for part in path.parts)
    require(
        path.parts and not path.is_absolute() and not is_odd and not _NOT_IN_A_NAME.search(name),
        f"{record.where}: {name!r:.80} cannot name a picture. Use a plain name, such as fox or animals/fox.",
    )
    return str(path.with_suffix("") if is_image_name(path.name) else path)

"""The same prompts and seeds under several sets of methods, on one image generator."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.errors import require, warn
from mmdecode.jobs.compare_output import check_replaceable
from mmdecode.jobs.picture_orders import Order, Prompts, picture_seeds, read_orders
from mmdecode.jobs.settings import PathLike
from mmdecode.scoring import picture_sheet
from mmdecode.scoring.picture_sheet import Measured
from mmdecode.scoring.report import SIGNATURE
from mmdecode.utils.files import atomic_write, naming_errors, refusing_long_names

if TYPE_CHECKING:
    from mmdecode.adapters.generators.base import Condition, Generator
    from mmdecode.api.drawing import Drawing, Picture
    from mmdecode.api.painter import Painter
    from mmdecode.jobs.set_specs import Sets

MAX_PICTURES = 5_000  # over all sets; they are held in memory
GALLERY = 60
SET_OPTIONS: dict[str, type] = {
    **dict.fromkeys(("guidance", "temperature", "top_p"), float),
    **dict.fromkeys(("top_k", "steps", "iterations"), int),
    "runtime": str,
    "fast": bool,
}
_OF_LOADING = ("device", "dtype", "vae")


@dataclass(frozen=True)
class _Subject:
    """What every set draws once."""

    order: Order
    condition: Condition
    seed: int


@dataclass
class _Set:
    name: str
    generator: Generator
    common: dict[str, Any]  # options
    changes: dict[str, Any]
    measured: list[Measured] = field(default_factory=list)
    _drawings: dict[str, Drawing] = field(default_factory=dict)

    def drawing(self, order: Order) -> Drawing:
        """The set's options go over a record's own. Only the latest is kept, since it holds an engine."""
        from mmdecode.api.drawing import drawing_of

        if (key := repr(order.options)) not in self._drawings:
            self._drawings = {key: drawing_of(self.generator, {**self.common, **order.options, **self.changes})}
        return self._drawings[key]

    def draw(self, subject: _Subject) -> tuple[Picture, float]:
        drawing, began = self.drawing(subject.order), time.perf_counter()
        ((_, picture),) = drawing.run([subject.condition], [subject.seed], lambda tokens: None)
        return picture, time.perf_counter() - began


@refusing_long_names()
def compare_pictures(
    prompts: Prompts,
    sets: Sets,
    output: PathLike = "pictures.html",
    *,
    model: PathLike | Painter = DEFAULT_PAINTER,
    count: int = 1,
    seed: int = 0,
    prompt_field: str | None = None,
    prompt_template: str | None = None,
    limit: int | None = None,
    gallery: int = GALLERY,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Draw the same prompts and seeds plainly and with each of `sets`, and write one HTML sheet of them.

    `prompts` are those of `draw_batch`. A set is a spec such as `"zipar:window=8"`, an option such as `"guidance=2"` or
    `"fast=true"`, several of those joined by `+`, or a sweep. Other keywords are `device`, `dtype`, `vae` and the
    options of `Painter`, for all sets. It returns each set's passes, time and likelihood under the plain model.
    """
    from mmdecode.jobs.set_specs import parse_sets

    require(isinstance(count, int) and count > 0, "count must be a whole number, 1 or more.")
    require(isinstance(gallery, int) and gallery >= 0, "gallery must be a whole number, 0 or more.")
    require("methods" not in options, "Give the methods in the sets. The plain model is always one of them.")
    require("on_preview" not in options, "A comparison has no previews, which would spoil its times.")
    require(isinstance(prompts, Iterable | os.PathLike), "prompts must be a list, or a file's name.")
    orders = read_orders(prompts, prompt_field, prompt_template, limit, warn)
    parsed = [(name, used, changes) for name, used, changes in parse_sets(sets, SET_OPTIONS) if used or changes]
    require(parsed, "Give at least one set that differs from the plain model, as in --with zipar.")
    total = len(orders) * count * (1 + len(parsed))
    require(total <= MAX_PICTURES, f"That is {total:,} pictures, and the limit is {MAX_PICTURES:,}. Use --limit.")
    page = _page(output)

    options = {name: value for name, value in options.items() if value is not None}
    generator = _generator(model, {name: options.pop(name) for name in _OF_LOADING if name in options})
    is_whole = getattr(generator, "tuned_as", None) is None
    require(is_whole, "A model that is fine-tuned for VARCoDe has no plain pictures. Compare on the stock one.")
    subjects = [*_subjects(generator, orders, count, seed)]
    lineup = [_Set("plain", generator, options, {})]
    for name, methods, changes in parsed:
        own = generator.rounded("auto") if changes.pop("fast", False) else generator
        lineup.append(_Set(name, own, options, {**changes, "methods": methods}))
    _draw(lineup, subjects, progress)

    result = picture_sheet.summary(generator.source, [(own.name, own.measured) for own in lineup])
    html = picture_sheet.render(result, [own.measured[:gallery] for own in lineup])
    with naming_errors(page.parent):
        page.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(page) as scratch:
        scratch.write_text(html, "utf-8", "backslashreplace")
    return {**result, "report": str(page)}


def _page(output: PathLike) -> Path:
    page = Path(output).expanduser()
    require(page.suffix.lower() in (".html", ".htm"), f"The sheet is one HTML file, so {page} must end in .html.")
    check_replaceable(page, SIGNATURE)
    folder = next(parent for parent in page.absolute().parents if parent.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"Cannot write to {str(folder)!r}.")
    return page


def _generator(model: PathLike | Painter, loading: Mapping[str, Any]) -> Generator:
    from mmdecode.api import load
    from mmdecode.core.approximation import EXACT

    if isinstance(model, str | os.PathLike):
        return load(model, makes="image", **loading).generator
    require(hasattr(model, "draw_each"), "model must be a name, a folder or an image generator.")
    require(not loading, "device, dtype and vae are for loading a model, and this one is loaded.")
    is_exact = getattr(model.generator, "approximation", EXACT) == EXACT
    require(is_exact, "The plain model must be exact. Load it without fast, and give the set 'fast=true'.")
    return model.generator


def _subjects(generator: Generator, orders: Sequence[Order], count: int, seed: int) -> Iterator[_Subject]:
    """With the seeds that `draw_batch` gives them."""
    seeds = iter(picture_seeds(orders, count, seed))
    for order in orders:
        yield from (_Subject(order, generator.condition(order.prompt), own) for own in islice(seeds, count))


def _draw(lineup: Sequence[_Set], subjects: Sequence[_Subject], progress: bool) -> None:
    """One picture at a time, with the sets in turns, so that a busy moment slows them all alike."""
    from mmdecode.api.drawing import CausalDrawing

    for own in lineup:
        own.drawing(subjects[0].order)  # every refusal comes before any picture
    with tqdm(total=(1 + len(subjects)) * len(lineup), unit="picture", disable=not progress) as bar:
        for own in lineup:
            own.draw(subjects[0])  # to warm up
            bar.update()
        for number, subject in enumerate(subjects):
            judge, first = lineup[0].drawing(subject.order), number % len(lineup)
            for own in [*lineup[first:], *lineup[:first]]:
                picture, seconds = own.draw(subject)
                likelihood = judge.log_likelihoods([picture])[0] if isinstance(judge, CausalDrawing) else None
                own.measured.append(Measured(picture, seconds, likelihood))
                bar.update()

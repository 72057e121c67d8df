"""Drawing many pictures into files. Each is saved whole as soon as it is finished, and the same call resumes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdecode.core.approximation import EXACT
from mmdecode.defaults import DEFAULT_PAINTER
from mmdecode.errors import MMDecodeError, require, warn
from mmdecode.jobs.locking import locked
from mmdecode.jobs.picture_files import Wanted, is_folder, numbered_names, vacant, wanted_pictures
from mmdecode.jobs.picture_index import PictureIndex
from mmdecode.jobs.picture_orders import MAX_PICTURES, Order, Prompts, picture_seeds, read_orders
from mmdecode.jobs.settings import PathLike
from mmdecode.utils.files import naming_errors, refusing_long_names

if TYPE_CHECKING:
    from mmdecode.api.drawing import Picture
    from mmdecode.api.painter import Painter

_OF_LOADING = ("device", "dtype", "vae", "fast")
_ONLY_SPEED = ("device", "batch_size", "compile", "runtime", "draft", "on_preview")


@dataclass(frozen=True)
class Drawn:
    """What a batch of pictures left on disk."""

    output: Path  # the folder, the contact sheet, or the only picture
    files: list[Path]  # in the order of the prompts
    resumed: int  # were there already


@refusing_long_names()
def draw_batch(
    prompts: Prompts,
    output: PathLike | None = None,
    *,
    model: PathLike | Painter = DEFAULT_PAINTER,
    methods: Any = None,
    count: int = 1,
    seed: int | None = None,
    prompt_field: str | None = None,
    prompt_template: str | None = None,
    limit: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    on_picture: Callable[[Path, Picture], object] | None = None,
    **options: Any,
) -> Drawn:
    """Draw a file of prompts, or a list of prompts or records, into the folder `output`. The same call resumes.

    A record may have its own `name`, `seed`, `guidance`, `negative_prompt` and `size`. The folder's `metadata.jsonl`
    lists the pictures. If `output` ends in `.png`, it is their contact sheet, and they lie beside it. `model` is a
    name, a folder or a loaded model; the other keywords are `device`, `dtype`, `vae`, `fast` and the options of
    `Painter`.
    """
    require(isinstance(count, int) and count > 0, "count must be a whole number, 1 or more.")
    orders = read_orders(prompts, prompt_field, prompt_template, limit, warn)
    total = len(orders) * count
    require(total <= MAX_PICTURES, f"That is {total:,} pictures, and the limit for one batch is {MAX_PICTURES:,}.")
    options["fast"] = options.get("fast") or None  # so that an exact picture is known by the same key either way
    given = {name: value for name, value in options.items() if value is not None}
    batch = _Batch(orders, count, seed, model, methods, given, overwrite)
    target = batch.free_name() if output is None else Path(output).expanduser()
    with ExitStack() as stack:
        batch.open(target, output is not None and is_folder(output), stack)
        for file, picture in batch.draw(progress):
            if on_picture is not None:
                on_picture(file, picture)
        return batch.finish()


class _Batch:
    def __init__(
        self,
        orders: Sequence[Order],
        count: int,
        seed: int | None,
        model: PathLike | Painter,
        methods: Any,
        options: dict[str, Any],
        overwrite: bool,
    ) -> None:
        from mmdecode.api.specs import resolve
        from mmdecode.jobs.keys import stored_key

        self.orders, self.count, self.seed, self.model, self.overwrite = orders, count, seed, model, overwrite
        self.loading = {name: options[name] for name in _OF_LOADING if name in options}
        self.options = {name: value for name, value in options.items() if name not in _OF_LOADING}
        self.options["methods"] = resolve(methods)
        is_named = isinstance(model, str | os.PathLike)
        require(is_named or hasattr(model, "draw_each"), "model must be a name, a folder or an image generator.")
        require(is_named or not self.loading, "device, dtype, vae and fast are for loading, and this model is loaded.")
        self.described = {
            "temperature": 1.0,
            **{name: value for name, value in options.items() if name not in _ONLY_SPEED},
            "model": os.path.normpath(model if isinstance(model, str | os.PathLike) else str(model.generator.source)),
            "methods": [*map(stored_key, self.options["methods"])],
        }
        self._describe_start()
        if not is_named and getattr(getattr(model, "generator", None), "approximation", EXACT) != EXACT:
            self.described["fast"] = True
        self.index: PictureIndex | None = None
        self.records: dict[int, Mapping[str, Any]] = {}  # of the pictures that are saved, by their places

    def _describe_start(self) -> None:
        """A picture to start from is known by its pixels, not by its file's name."""
        from mmdecode.utils.images import open_image

        for name in self.options.keys() & {"image", "mask"}:
            opened = self.options[name] = open_image(self.options[name])
            self.described[name] = (opened.size, hashlib.sha256(opened.tobytes()).hexdigest())

    def _wanted(self, output: Path, in_folder: bool = False) -> list[Wanted]:
        return wanted_pictures(self.orders, self.count, output, in_folder, self.seed, self.described)

    def free_name(self) -> Path:
        """The first that is unused, or that belongs to this batch when it was killed."""

        def is_free(name: Path) -> bool:
            unnamed = (own for own in self._wanted(name) if own.order.name is None)
            return not os.path.lexists(name) and all(not os.path.lexists(own.file) or own.saved() for own in unnamed)

        return next(filter(is_free, numbered_names(Path("picture.png"))))

    def open(self, output: Path, in_folder: bool, stack: ExitStack) -> None:
        """Refuse what cannot be written, before the model is loaded."""
        from mmdecode.utils.pictures import check_target

        self.output, self.wanted, self.stack = output, self._wanted(output, in_folder), stack
        self.files = [own.file for own in self.wanted]
        self.in_folder = in_folder
        if in_folder:
            require(output.is_dir() or not os.path.lexists(output), f"{output} is a file. Name a folder, or a .png.")
            if output.is_dir():
                self._lock()
        else:
            check_target(output, self.overwrite)
        # A sheet is written last, so where there is one, --overwrite asks for all to be drawn anew.
        may_resume = in_folder or not os.path.lexists(output)
        for place, own in enumerate(self.wanted):
            if may_resume and (record := own.saved()) is not None:
                self.records[place] = record
                continue
            require(
                self.overwrite or not in_folder or not os.path.lexists(own.file),
                f"{own.file} already exists, and is not this picture: its prompt, seed or settings differ. Repeat the "
                "first command to resume, choose another folder, or give --overwrite.",
            )
            check_target(own.file, self.overwrite)
        self.resumed = len(self.records)

    def _lock(self) -> None:
        with naming_errors(self.output):
            self.output.mkdir(parents=True, exist_ok=True)
        if_taken = f"Another batch is drawing into {self.output}. Wait for it."
        self.stack.enter_context(locked(self.output / ".draw.lock", if_taken))
        self.index = PictureIndex(self.output)

    def draw(self, progress: bool) -> Iterator[tuple[Path, Picture]]:
        from mmdecode.utils.pictures import save_png

        left = [place for place in range(len(self.wanted)) if place not in self.records]
        if not left:
            return
        painter = self._painter()
        for order in self.orders:
            _check(painter, order, self.options)
        all_seeds = picture_seeds(self.orders, self.count, self.seed)
        todo, seeds = [self.wanted[place] for place in left], [all_seeds[place] for place in left]
        prompts, changes = [own.order.prompt for own in todo], [own.order.options for own in todo]
        is_first = True
        for at, picture in painter.draw_each(prompts, seed=seeds, each=changes, progress=progress, **self.options):
            if is_first:  # so that a refusal leaves no empty folder
                self._save_index()
                is_first = False
            own, record = todo[at], {**picture.record(), "key": todo[at].key}
            file = self.files[left[at]] = own.file if self.overwrite else vacant(own.file)
            save_png(picture.image, file, record, self.overwrite)
            self.records[left[at]] = record
            if self.index is not None:
                self.index.append(file, record, own.order.others)
            yield file, picture

    def _painter(self) -> Painter:
        from mmdecode.api import load

        if isinstance(self.model, str | os.PathLike):
            return load(self.model, makes="image", **self.loading)
        return self.model

    def _save_index(self) -> None:
        if self.index is None and self.in_folder:
            self._lock()
        if self.index is not None:
            for place, record in self.records.items():
                self.index.put(self.files[place], record, self.wanted[place].order.others)
            self.index.save(self.files)

    def finish(self) -> Drawn:
        self._save_index()
        if self.in_folder:
            return Drawn(self.output, self.files, self.resumed)
        output = self._save_sheet() if len(self.files) > 1 else self.files[0]
        return Drawn(output, self.files, self.resumed)

    def _save_sheet(self) -> Path:
        from mmdecode.utils.images import open_image
        from mmdecode.utils.pictures import contact_sheet, save_png, tile

        tiles = [tile(open_image(file), len(self.files)) for file in self.files]
        prompts = ("" if own.order.prompt is None else own.order.prompt for own in self.wanted)
        captions = [f"{number}: {prompt}".rstrip(": ") for number, prompt in enumerate(prompts, 1)]
        settings = {name: value for name, value in self.records[0].items() if name not in ("prompt", "seed", "key")}
        file = self.output if self.overwrite else vacant(self.output)
        save_png(contact_sheet(tiles, captions), file, settings, self.overwrite)
        return file


def _check(painter: Painter, order: Order, options: Mapping[str, Any]) -> None:
    """Name the record whose own wishes cannot be met, before any picture is drawn."""
    from mmdecode.api.drawing import read_size
    from mmdecode.image_ar.guidance import CFG

    generator, merged = painter.generator, {**options, **order.options}
    try:
        generator.condition(order.prompt)
        if order.options:
            CFG(merged.get("guidance"), merged.get("negative_prompt")).settled(generator)
            generator.check_size(read_size(merged.get("size", generator.size)))
    except MMDecodeError as error:
        raise type(error)(str(error) if order.where == "prompts, line 1" else f"{order.where}: {error}") from None

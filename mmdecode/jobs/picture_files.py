"""Which file each picture of a batch goes to, and which of them are there already."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count as naturals
from pathlib import Path
from typing import Any

from mmdecode.errors import require
from mmdecode.jobs.picture_orders import Order
from mmdecode.jobs.tasks import fingerprint
from mmdecode.utils.pictures import stored_record


@dataclass(frozen=True)
class Wanted:
    order: Order
    copy: int  # among its record's pictures, from 0
    file: Path
    key: str  # of all that decides the picture. Its file holds it, and is known by it after a kill

    def saved(self) -> dict[str, Any] | None:
        """The record in its file, if that is this very picture."""
        record = stored_record(self.file)
        return record if record is not None and record.get("key") == self.key else None


def is_folder(output: str | os.PathLike[str]) -> bool:
    path = Path(output).expanduser()
    return path.is_dir() or not path.suffix or os.fspath(output).endswith(("/", os.sep))


def wanted_pictures(
    orders: Sequence[Order], count: int, output: Path, in_folder: bool, seed: int | None, described: Mapping[str, Any]
) -> list[Wanted]:
    """`output` is a folder; or else the only picture, or the sheet beside which the pictures lie."""
    wanted: list[Wanted] = []
    owners: dict[str, Order] = {}
    total = len(orders) * count
    for number, order in enumerate(orders, 1):
        for copy in range(count):
            ending = f"-{copy + 1}.png" if count > 1 else ".png"
            if in_folder:
                file = output / f"{order.name or f'{number:05}'}{ending}"
            elif total == 1:
                file = output
            elif order.name is not None:
                file = output.parent / f"{order.name}{ending}"
            else:
                file = output.with_stem(f"{output.stem}-{str(len(wanted) + 1).zfill(len(str(total)))}")
            other = owners.setdefault(str(file).casefold(), order)
            require(other is order, f"{other.where} and {order.where} would both be saved as {file}. Rename one.")
            require(total == 1 or file != output, f"{order.where} has the name of the sheet, {output}. Rename one.")
            seeding = _seeding(order, copy, seed, len(wanted))
            key = fingerprint(order.prompt, seeding, sorted({**described, **order.options}.items()))
            wanted.append(Wanted(order, copy, file, key))
    return wanted


def _seeding(order: Order, copy: int, seed: int | None, place: int) -> tuple[int, ...] | None:
    """What a picture's seed is made from. The two kinds differ in length, so that their keys never meet."""
    if order.seed is not None:
        return order.seed, copy
    return None if seed is None else (seed, place, 0)


def numbered_names(first: Path) -> Iterator[Path]:
    return (first.with_stem(f"{first.stem}_{number}") if number > 1 else first for number in naturals(1))


def vacant(file: Path) -> Path:
    """Another program may have taken the name while the picture was drawn."""
    return next(name for name in numbered_names(file) if not os.path.lexists(name))

"""Where a record's images stand in its text: at `<image>`, at `<image 1>`, or else before it."""

import re
from collections.abc import Mapping
from typing import Any

from mmdecode.errors import require
from mmdecode.records.messages import Slot, Turn

_BARE = "<image>"
_NUMBERED = re.compile(r"<\|?image[ _-]?(\d{1,4})\|?>", re.IGNORECASE)
# The look-behind tries a run of spaces once, and not from each of them.
_AT_THE_ENDS = re.compile(r"^(?:\s*<image>)+\s*|(?<!\s)(?:\s*+<image>)++\s*$")


def numbers_in(text: str) -> set[int]:
    return set(map(int, _NUMBERED.findall(text)))


def as_image_markers(part: str | Slot) -> str | Slot:
    """A video takes its place as an image does."""
    return part.replace("<video>", _BARE) if isinstance(part, str) else part


def lift_markers(text: str, images: int) -> tuple[int, str]:
    """LLaVA puts the image first, whichever end its marker is at. Returns how many were lifted, and the rest."""
    markers = text.count(_BARE)
    rest = _AT_THE_ENDS.sub("", text) if markers else text
    is_between = rest and text.lstrip().startswith(_BARE) and text.rstrip().endswith(_BARE) and markers == images
    return (0, text) if _BARE in rest or is_between else (markers, rest)


def place(turns: list[Turn], images: Mapping[int, Any], where: str) -> None:
    """Give each of the record's `images`, which come by their numbers, one slot in `turns`."""
    own = [part.image for turn in turns for part in turn.parts if isinstance(part, Slot) and part.image is not None]
    names = [image for image in own if isinstance(image, str)]
    left = {number: image for number, image in images.items() if not (isinstance(image, str) and image in names)}
    for turn in turns:
        turn.parts = [_by_number(part, left) for part in turn.parts]
        turn.parts = [piece for part in turn.parts for piece in _split_at_bare(part)]
        if images:
            turn.parts = [piece for part in turn.parts for piece in _split_at_numbers(part, images, left, where)]

    empty = [(turn, at) for turn in turns for at, part in enumerate(turn.parts) if _is_empty(part)]
    if len(empty) == len(left) or (empty and not images and not own):
        waiting = iter(left.values())
        for turn, at in empty:
            turn.parts[at] = Slot(next(waiting, ""))  # without an image, the record fails
        return

    all_lead = all(turn is empty[0][0] and at == number for number, (turn, at) in enumerate(empty))
    require(
        all_lead or not left,
        f"{where} marks {len(empty)} places with <image>, and has {len(left)} images for them. Make the two agree.",
    )
    first = empty[0][0] if empty else next(turn for turn in turns if turn.role == "user")
    for turn in turns:
        turn.parts = [part for part in turn.parts if not _is_empty(part)]
    first.parts[:0] = map(Slot, left.values())


def _by_number(part: str | Slot, left: dict[int, Any]) -> str | Slot:
    return Slot(left.pop(part.number)) if isinstance(part, Slot) and part.number in left else part


def _is_empty(part: str | Slot) -> bool:
    return isinstance(part, Slot) and part.image is None


def _split_at_bare(part: str | Slot) -> list[str | Slot]:
    if isinstance(part, Slot) or _BARE not in part:
        return [part]
    pieces = [piece for text in part.split(_BARE) for piece in (Slot(), text)][1:]
    return [piece for piece in pieces if isinstance(piece, Slot) or piece.strip()]


def _split_at_numbers(
    part: str | Slot, images: Mapping[int, Any], left: dict[int, Any], where: str
) -> list[str | Slot]:
    """An image is shown once. A later mention of it becomes words."""
    if isinstance(part, Slot) or not _NUMBERED.search(part):
        return [part]
    text, *rest = _NUMBERED.split(part)
    pieces: list[str | Slot] = []
    for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
        require(number in images, f"{where} mentions <image {number}>, and has no such image. Add it, or reword that.")
        if number in left:
            pieces += [text, Slot(left.pop(number))]
            text = after
        else:
            text += f"image {number}{after}"
    return [piece for piece in (*pieces, text) if isinstance(piece, Slot) or piece.strip()]

"""CLIPScore: how well a caption fits its photo, with no labels. Hessel et al., EMNLP 2021, arXiv 2104.08718."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from mmdecode.errors import ImageError, require
from mmdecode.records.photos import content_of, find_image, unwrapped
from mmdecode.scoring.benchmark import Benchmark, Column, Settings, Tally, Totals, ratio
from mmdecode.scoring.captions import by_photo, style, style_metrics, with_photos
from mmdecode.scoring.coco import Annotations
from mmdecode.scoring.entries import Entry, paths
from mmdecode.scoring.words import tokens
from mmdecode.utils.images import open_image

if TYPE_CHECKING:
    from torch import Tensor

    from mmdecode.utils.clip import Clip

_PREFIX = "A photo depicts "
_SCALE = 2.5
_BATCH = 32


class Subject(NamedTuple):
    image: Path | bytes
    references: list[str]


class ClipScore(Benchmark):
    title = "CLIPScore"
    takes = ("images", "clip_model", "device")
    columns = (
        Column("clip_score", "CLIPScore", 1, "fine"),
        Column("ref_clip_score", "RefCLIPScore", 1, "fine"),
        Column("length", "Length", 0, "number"),
        Column("repetition", "Repeats", -1),
        Column("cut_off", "Cut off"),
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._embedded: dict[Path | bytes, Tensor] = {}  # several sets of captions share their photos

    @cached_property
    def clip(self) -> Clip:
        from mmdecode.api.loading import pick_device
        from mmdecode.utils.clip import OPENAI_B32, Clip

        name = self.settings.clip_model or OPENAI_B32
        if name != OPENAI_B32:
            self.notes.append(f"Published CLIPScores use {OPENAI_B32}; those of {name} do not compare with them.")
        return Clip.load(name, pick_device(self.settings.device))

    def label(self, entries: Sequence[Entry]) -> list[Entry]:
        entries, files = with_photos(entries), paths(self.settings.labels)
        references = Annotations.read(files, {entry.photo or "" for entry in entries}, ("captions",)).captions
        for entry in entries if files else ():
            require(references.get(entry.photo or ""), f"The labels hold no reference captions for {entry}.")
        subjects = [Subject(self._image(entry), references.get(entry.photo or "", [])) for entry in entries]
        _ = self.clip  # so that a comparison fails before it generates anything
        return [replace(entry, label=subject) for entry, subject in zip(entries, subjects, strict=True)]

    def comparable(self, answers: Sequence[Entry], questions: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        return by_photo(answers, questions)

    def _image(self, entry: Entry) -> Path | bytes:
        image = unwrapped(entry.image)
        if (content := content_of(image)) is not None:
            return content
        origin = Path(entry.origin)
        near = [origin, origin.parent, origin.parent / "images", Path()]
        folders = paths(self.settings.images) or near
        found = next(filter(None, (find_image(str(image), folder) for folder in folders)), None)
        if found is None:
            raise ImageError(f"Cannot find the image {image!r} of {entry.record.where}. Give its folder with --images.")
        return found

    def tally(self, entries: Sequence[Entry]) -> list[Tally]:
        starts = tqdm(range(0, len(entries), _BATCH), "CLIPScore", unit="batch", leave=False, disable=None)
        return [tally for start in starts for tally in self._count(entries[start : start + _BATCH])]

    def _count(self, entries: Sequence[Entry]) -> list[Tally]:
        if new := list({entry.label.image: None for entry in entries if entry.label.image not in self._embedded}):
            self._embedded.update(zip(new, self.clip.images([open_image(image) for image in new]), strict=True))
        tallies = []
        for entry, caption in zip(entries, self.clip.texts([_PREFIX + entry.answer for entry in entries]), strict=True):
            score = _SCALE * max(0.0, float(self._embedded[entry.label.image] @ caption))
            tallies.append({"clip_score": score, **style(entry, tokens(entry.answer))})
            if entry.label.references:
                references = self.clip.texts([_PREFIX + text for text in entry.label.references])
                nearest = max(0.0, float((references @ caption).max()))
                tallies[-1]["ref_clip_score"] = float(ratio(2 * score * nearest, score + nearest))
        return tallies

    def metrics(self, totals: Totals) -> dict[str, Any]:
        means = {
            key: ratio(totals[key], totals["captions"]) for key in ("clip_score", "ref_clip_score") if key in totals
        }
        return {**means, **style_metrics(totals)}

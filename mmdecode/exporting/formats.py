"""Choosing what to export, and where."""

from dataclasses import dataclass
from pathlib import Path

from mmdecode.errors import require, unknown
from mmdecode.exporting import coco, datasets, review, tables
from mmdecode.exporting.saved_run import SavedRun
from mmdecode.exporting.targets import Existing, writing_file
from mmdecode.jobs.settings import PathLike
from mmdecode.records.folders import METADATA_JSONL
from mmdecode.utils.files import refusing_long_names

DATASETS = ("sidecars", "metadata")
SUFFIXES = {"csv": ".csv", "parquet": ".parquet", "coco": ".json", "review": ".html"}
_SYNONYMS = {"txt": "sidecars", METADATA_JSONL: "metadata", "html": "review"}


@dataclass(frozen=True)
class Exported:
    """What an export wrote."""

    output: Path  # the file, or the folder of a training set
    records: int
    notes: tuple[str, ...] = ()  # what was left out, or needs a look


@refusing_long_names()
def export(
    run: PathLike,
    output: PathLike | None = None,
    *,
    to: str | None = None,
    prefix: str = "",
    images: PathLike | None = None,
    limit: int | None = None,
    partial: bool = False,
    overwrite: bool = False,
    keep_existing: bool = False,
) -> Exported:
    """Write the output of `run` as `sidecars`, `metadata`, `csv`, `parquet`, `coco` or a `review` page.

    Without `to`, the name of `output` decides. `sidecars` and `metadata` go beside the images, or with copies of
    them into the folder `output`; `prefix` begins each of their captions. A file with other content is replaced only
    with `overwrite`. See `docs/exporting.md`.
    """
    target = None if output is None else Path(output).expanduser()
    kind = _kind(to, target)
    require(not prefix or kind in DATASETS, "--prefix is for sidecars and metadata.")
    require(limit is None or kind == "review", "--limit is for the review page.")
    require(limit is None or (isinstance(limit, int) and limit > 0), "limit must be a whole number above 0.")
    require(not keep_existing or kind == "sidecars", "--keep-existing is for sidecars.")
    require(not (keep_existing and overwrite), "Give --overwrite or --keep-existing, not both.")
    existing = Existing.REPLACE if overwrite else Existing.KEEP if keep_existing else Existing.REFUSE

    with SavedRun(Path(run).expanduser(), images) as saved:
        if kind in DATASETS:
            write = datasets.write_sidecars if kind == "sidecars" else datasets.write_metadata
            target, count = write(saved, target, prefix, partial, existing)
        else:
            target = target or saved.path.with_suffix(SUFFIXES[kind])
            with writing_file(target, existing, saved) as scratch:
                if kind == "review":
                    count = review.write_review(saved, scratch, limit or review.LIMIT)
                elif kind == "coco":
                    count = coco.write_results(saved, scratch, partial)
                else:
                    count = (tables.write_csv if kind == "csv" else tables.write_parquet)(saved, scratch)
        return Exported(target, count, tuple(saved.notes))


def _kind(to: str | None, target: Path | None) -> str:
    names = (*DATASETS, *SUFFIXES)
    if to is not None:
        kind = _SYNONYMS.get(to.lower(), to.lower())
        if kind not in names:
            raise unknown("format", to, names)
        return kind
    if target is not None and target.name == METADATA_JSONL:
        return "metadata"
    by_suffix = [name for name, suffix in SUFFIXES.items() if target is not None and target.suffix.lower() == suffix]
    require(by_suffix, f"Say what to write with --to: {', '.join(names)}.")
    return by_suffix[0]

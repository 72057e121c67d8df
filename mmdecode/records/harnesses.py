"""What is particular to the files of VLMEvalKit and lmms-eval."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from mmdecode.records.fields import Record, is_blank
from mmdecode.records.photos import is_embedded, is_image_name

_OF_A_METRIC = ("question_id", "image_id", "category", "ground_truth")  # all that newer logs keep of the question
_LONGEST_INDEX = 64


def with_shared_images(read: Callable[[], Iterator[Record]]) -> Iterator[Record]:
    """VLMEvalKit stores an image once, and its other rows give that row's `index` in its place.

    Only a file that has such rows is read a second time, and its images then wait on disk.
    """
    with closing(sqlite3.connect("")) as store:
        ahead: Iterator[Record] | None = None
        for record in read():
            wanted = record.fields.get("image")
            if "index" in record.fields and wanted and len(wanted) <= _LONGEST_INDEX and not is_image_name(wanted):
                if ahead is None:
                    ahead = read()
                    store.execute("CREATE TABLE images (name TEXT PRIMARY KEY, content TEXT)")
                if (content := _shared(wanted, ahead, store)) is not None:
                    record = replace(record, fields={**record.fields, "image": content})
            yield record


def _shared(index: str, ahead: Iterator[Record], store: sqlite3.Connection) -> str | None:
    if found := store.execute("SELECT content FROM images WHERE name = ?", (index,)).fetchone():
        return str(found[0])
    for record in ahead:
        name, content = record.fields.get("index"), record.fields.get("image", "")
        if is_embedded(content[:2000].lstrip("['\"")):
            store.execute("INSERT OR IGNORE INTO images VALUES (?, ?)", (name, content))
            if name == index:
                return str(content)
    return None


def from_sample_log(record: Record) -> Record:
    """A line of lmms-eval's `--log_samples`, with its question, label and answer under the usual names."""
    logged = record.fields
    if "filtered_resps" not in logged or "doc_id" not in logged or "record" in logged:
        return record
    nested = [value for name, value in logged.items() if isinstance(value, Mapping) and name != "doc"]
    doc = logged["doc"] if isinstance(logged.get("doc"), Mapping) else {}
    about = {name: value[name] for value in nested for name in _OF_A_METRIC if name in value} | dict(doc)
    label = about.pop("answer", None), about.pop("ground_truth", None), logged.get("target")
    found = {
        "question": logged.get("input") or about.get("question") or _only(logged.get("arguments"), first=True),
        "image": about.get("image") or logged.get("input_media") or about.get("image_source"),
        "label": next((value for value in label if not is_blank(value)), None),
        "answer": _only(logged["filtered_resps"]),
    }
    usual = {name: value for name, value in found.items() if value is not None}
    return replace(record, fields={"id": logged["doc_id"], **about, **logged, **usual})


def _only(value: Any, first: bool = False) -> Any:
    """Without the lists around it."""
    while isinstance(value, list) and value and (first or len(value) == 1):
        value = value[0]
    return value

"""Noticing that the answers to be scored are those of several systems, and telling these apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from mmdecode.scoring.benchmark import Benchmark
from mmdecode.scoring.entries import Entry

_FIELDS = ("model_id", "model", "model_name", "system", "method")  # that may name who answered


def repeated(benchmark: Benchmark, entries: Sequence[Entry]) -> int:
    """How many questions have more than one answer."""
    counts = Counter(filter(None, map(benchmark.subject, entries)))
    return sum(count > 1 for count in counts.values())


def split(benchmark: Benchmark, entries: Sequence[Entry]) -> dict[str, list[int]]:
    """The places of each system's answers. Empty if no field and no file leaves each with one answer to a question."""
    by_field = [_value_of(name) for name in _FIELDS]
    for name_of in (*by_field, _file, *map(_within_file, by_field)):
        systems = defaultdict(list)
        for place, entry in enumerate(entries):
            systems[name_of(entry)].append(place)
        parts = ([entries[place] for place in places] for places in systems.values())
        if "" not in systems and not any(repeated(benchmark, part) for part in parts):
            return dict(systems)
    return {}


def _file(entry: Entry) -> str:
    return entry.record.source


def _value_of(field: str) -> Callable[[Entry], str]:
    return lambda entry: "" if (value := entry.get(field)) is None else str(value)


def _within_file(name_of: Callable[[Entry], str]) -> Callable[[Entry], str]:
    return lambda entry: ": ".join(filter(None, (_file(entry), name_of(entry))))

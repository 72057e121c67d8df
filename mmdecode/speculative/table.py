"""A bounded back-off table of which token follows which context."""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmdecode.errors import MMDecodeError
from mmdecode.utils.files import atomic_write

Context = tuple[int, ...]

FORMAT, VERSION = "mmdecode-draft-table", 1
MAX_FILE_BYTES = 2**30
_FOLLOWERS = 12  # kept per context
_HALVE_AT = 256  # counts are halved at this total, so that new habits can displace old ones


class Table:
    """Counts for contexts of up to `order` tokens. The least recently seen contexts make room for new ones."""

    def __init__(self, order: int, capacity: int) -> None:
        self.order, self.capacity = order, capacity
        # An entry is replaced and never edited, so readers on other threads need no lock.
        self._entries: OrderedDict[Context, dict[int, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def followers(self, context: Context) -> dict[int, float] | None:
        return self._entries.get(context)

    def learn(self, history: Sequence[int], weights: Mapping[int, float], shortest: int = 1) -> None:
        """Add to the counts of what follows each ending of `history`, from `shortest` tokens up."""
        with _learning:
            for length in range(shortest, min(self.order, len(history)) + 1):
                context = tuple(history[len(history) - length :])
                counts = dict(self._entries.get(context, ()))
                for token, weight in weights.items():
                    if token not in counts and len(counts) >= _FOLLOWERS:
                        del counts[min(counts, key=counts.__getitem__)]
                    counts[token] = counts.get(token, 0) + weight
                if sum(counts.values()) >= _HALVE_AT:
                    counts = {follower: count / 2 for follower, count in counts.items() if count > 0.01}
                self._put(context, counts)

    def _put(self, context: Context, counts: dict[int, float]) -> None:
        self._entries[context] = counts
        self._entries.move_to_end(context)
        while len(self._entries) > self.capacity:
            self._entries.popitem(last=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, replacing the file only once all of it is written."""
        with _learning:
            entries = [[context, list(counts.items())] for context, counts in self._entries.items()]
        with atomic_write(path) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT, "version": VERSION, "entries": entries}), "utf-8")

    def load(self, path: str | os.PathLike[str]) -> None:
        """Add a saved table's contexts."""
        name = repr(os.fspath(path))
        try:
            if Path(path).stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
            stored = json.loads(Path(path).read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                raise ValueError("it is another kind of file")
            if stored["version"] != VERSION:
                raise ValueError(f"it has version {stored['version']!r}, and this mmdecode reads {VERSION}")
            entries = [
                (tuple(map(int, context)), {int(token): float(count) for token, count in counts})
                for context, counts in stored["entries"]
            ]
            if not all(counts and all(0 < count < 1e9 for count in counts.values()) for _, counts in entries):
                raise ValueError("it holds a count that is not a positive number")
        except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
            raise MMDecodeError(f"Cannot read {name} as a draft table: {error}.") from None
        with _learning:
            for context, counts in entries:
                self._put(context, counts)


_learning = threading.Lock()  # shared by all tables, so that a table can be pickled

"""What workers note before each risky step. It lives in a process of its own, so the notes outlast a dead worker."""

from typing import Any

Result = dict[str, Any]

_SPARE_LOADS = 2  # beyond one for each worker


class Ledger:
    def __init__(self, workers: int) -> None:
        self._allowed_loads = workers + _SPARE_LOADS
        self._loads = 0  # begun since one last succeeded
        self._chunks: set[int] = set()
        self._results: dict[int, Result] = {}

    def begin_load(self) -> bool:
        """Whether loading the model is still worth a try."""
        self._loads += 1
        return self._loads <= self._allowed_loads

    def end_load(self) -> None:
        self._loads = 0

    def begin_chunk(self, first_task: int) -> bool:
        """Whether this is the first try. A chunk comes again only if its worker died."""
        is_new = first_task not in self._chunks
        self._chunks.add(first_task)
        return is_new

    def begin_task(self, number: int, if_fatal: Result) -> Result | None:
        """The result of an earlier try, if there was one. `if_fatal` stands unless `end_task` replaces it."""
        earlier = self._results.get(number)
        self._results.setdefault(number, if_fatal)
        return earlier

    def end_task(self, number: int, result: Result) -> None:
        self._results[number] = result

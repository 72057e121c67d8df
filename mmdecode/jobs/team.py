"""The processes of one run. Under `accelerate launch` they meet only at its start and its end."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from mmdecode import compat
from mmdecode.errors import MMDecodeError
from mmdecode.jobs.settings import Settings

T = TypeVar("T")

_PATIENCE = timedelta(days=30)  # for the slowest process to finish its share


class Team:
    """One process alone."""

    rank, size = 0, 1
    device: Any = None

    def lead(self, step: Callable[[], T]) -> T:
        """Wait for all, run `step` in the first process, and give its result or its error to all."""
        return step()

    def close(self) -> None:
        pass


class Accelerated(Team):
    def __init__(self, settings: Settings) -> None:
        import torch
        from accelerate import PartialState

        self._own = not torch.distributed.is_initialized()
        on_cpu = settings.device == "cpu" or not torch.accelerator.is_available()
        state = PartialState(cpu=on_cpu, timeout=_PATIENCE) if self._own else PartialState()
        self.rank, self.size, self.device, self._state = state.process_index, state.num_processes, state.device, state

    def lead(self, step: Callable[[], T]) -> T:
        from accelerate.utils import broadcast_object_list

        self._state.wait_for_everyone()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = step()
            except (MMDecodeError, OSError) as error:
                outcome[1] = error
        result: T
        result, failure = broadcast_object_list(outcome)
        if failure is not None:
            raise failure
        return result

    def close(self) -> None:
        if self._own:
            self._state.destroy_process_group()
            compat.reset_process_state(self._state)


def join(settings: Settings) -> Team:
    """A program that has set up its own process group, such as a trainer, may be calling from one process only."""
    launched = int(os.environ.get("WORLD_SIZE") or 1) > 1
    grouped = "torch" in sys.modules and sys.modules["torch"].distributed.is_initialized()
    if settings.backend == "accelerate" or (settings.backend == "auto" and launched and not grouped):
        return Accelerated(settings)
    return Team()

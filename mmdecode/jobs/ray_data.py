"""Workers as actors of Ray Data. They hand their answers back, so only the driver needs the output's folder."""

import logging
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from mmdecode import compat
from mmdecode.core.method import Method
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.identity import identify
from mmdecode.jobs.plan import chunks
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.jobs.worker import Worker

Results = list[tuple[int, dict[str, Any]]]

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on the loopback interface
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
}


class Actor:
    """Takes and gives pickles, because records' fields need not fit Arrow's columns."""

    def __init__(self, methods: Sequence[Method], settings: Settings, threads: int) -> None:
        torch.set_num_threads(threads)
        self.failure: MMDecodeError | None = None
        try:
            vlm = settings.load()
            self.worker = Worker(vlm, methods, settings)
            self.origin = identify(vlm, settings), str(vlm.model.device)
        except MMDecodeError as error:
            self.failure = error  # for the driver to tell, without Ray's traceback

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps(self.failure or self._answer(pickle.loads(one))) for one in batch["tasks"]]}

    def _answer(self, tasks: list[Task]) -> tuple[dict[str, Any], str, Results, OSError | None]:
        results: Results = []
        self.worker.answer(tasks, lambda number, result: results.append((number, result)))
        self.worker.save_table()
        return *self.origin, results, self.worker.table_error


class Pool:
    """On the cluster that this process has joined or that `RAY_ADDRESS` names; or else on a private local one."""

    def __init__(self, methods: Sequence[Method], settings: Settings) -> None:
        try:
            import ray.data
        except ImportError:
            raise MMDecodeError('The ray backend needs `pip install "mmdecode[ray]"`.') from None
        assert isinstance(settings.model, str | os.PathLike)
        folder = os.path.abspath(os.path.expanduser(settings.model))
        self.methods = methods
        self.table_error: OSError | None = None  # of the latest chunk
        self.settings = replace(settings, model=folder) if os.path.isdir(folder) else settings
        with ExitStack() as stack:
            if not ray.is_initialized():
                try:
                    self._start(stack)
                except Exception as error:  # Ray raises this very class, as when a busy machine is slow to start it
                    raise OSError(f"Ray did not start: {error}") from error
                finally:
                    stack.callback(ray.shutdown)
            resources = ray.cluster_resources()
            self._gpus = 0 if settings.device == "cpu" else int(resources.get("GPU", 0))
            self.size = settings.workers or self._gpus or 1
            room, unit = (self._gpus, "GPUs") if self._gpus else (int(resources.get("CPU", 0)), "CPUs")
            require(self.size <= room, f"{self.size} workers were asked for, and the Ray cluster has {room} {unit}.")
            each = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
            # As many threads as still let every worker fit on some node.
            fits = (threads for threads in range(max(each), 0, -1) if sum(n // threads for n in each) >= self.size)
            self._threads = next(fits, 1)
            self._stack = stack.pop_all()

    def _start(self, stack: ExitStack) -> None:
        import ray

        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        logger = logging.getLogger("ray.data")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if os.environ.get("RAY_ADDRESS", "local") != "local":
            ray.init(**quiet)
            return
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
        stack.enter_context(mock.patch(compat.RAY_CLUSTER_SWITCH, False))
        # Even with the dashboard and usage statistics off, this server would query cloud providers' metadata hosts.
        with mock.patch(compat.RAY_API_SERVER):
            cores = max(self.settings.workers or 1, torch.get_num_threads())
            ray.init("local", num_cpus=cores, include_dashboard=False, object_store_memory=2**28, **quiet)

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[dict[str, Any], str, Results]]:
        """The model, the device and the results of each chunk. Ray restarts a dead actor and repeats its chunk."""
        import ray.data

        items = [{"tasks": pickle.dumps(chunk)} for chunk in chunks(tasks, 2 * self.settings.batch_size)]
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars = False
        answered = dataset.map_batches(
            Actor,
            batch_size=1,
            fn_constructor_args=(self.methods, self.settings, self._threads),
            compute=ray.data.ActorPoolStrategy(size=min(self.size, len(items)), max_tasks_in_flight_per_actor=2),
            num_cpus=0 if self._gpus else self._threads,
            num_gpus=1 if self._gpus else 0,
        )
        for row in answered.iter_rows():
            outcome = pickle.loads(row["outcome"])
            if isinstance(outcome, MMDecodeError):
                raise outcome
            model, device, results, self.table_error = outcome
            yield model, device, results

    def close(self) -> None:
        self._stack.close()

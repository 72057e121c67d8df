"""Workers as actors of Ray Data. They hand their answers back, so only the driver needs the output's folder."""

import logging
import math
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from mmdecode import compat
from mmdecode.api import local_methods
from mmdecode.core.method import Method
from mmdecode.errors import MMDecodeError, require
from mmdecode.jobs.identity import identify
from mmdecode.jobs.ledger import Ledger, Result
from mmdecode.jobs.plan import chunks
from mmdecode.jobs.settings import Settings
from mmdecode.jobs.tasks import Task
from mmdecode.jobs.worker import Worker
from mmdecode.utils.cgroups import cpu_quota

Results = list[tuple[int, Result]]
Outcome = tuple[dict[str, Any], str, Results]  # of a chunk: the model, the device and the results

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on the loopback interface
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
}
_STARTS = 3  # of a local cluster, which Ray gives a fixed 30 seconds each
_HOPELESS_PHOTOS = 16  # that were all fatal, with no answer yet. Each costs another load of the model.

_FATAL_RECORD = "Its worker died on this record, even alone. If it ran out of memory, try a smaller --max-side."
_FATAL_LOAD = "Ray's workers keep dying while they load the model. It may not fit in memory; try fewer --workers."
_ALL_FATAL = "Every record so far has killed its worker. The model may leave too little memory to run it."


class Actor:
    """Takes and gives pickles, because records' fields need not fit Arrow's columns."""

    def __init__(self, methods: Sequence[Method], settings: Settings, threads: int, ledger: Any) -> None:
        torch.set_num_threads(threads)
        self.ledger = ledger
        self.failure: Exception | None = None  # for the driver to tell, without Ray's traceback
        if not _wait(ledger.begin_load.remote()):
            self.failure = OSError(_FATAL_LOAD)
            return
        try:
            vlm = settings.load()
            self.worker = Worker(vlm, methods, settings)
            self.origin = identify(vlm, settings), str(vlm.model.device)
        except MMDecodeError as error:
            self.failure = error
        _wait(ledger.end_load.remote())

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps(self.failure or self._answer(pickle.loads(one))) for one in batch["tasks"]]}

    def _answer(self, tasks: list[Task]) -> tuple[dict[str, Any], str, Results, OSError | None]:
        if _wait(self.ledger.begin_chunk.remote(tasks[0].number)):
            results = self._together(tasks)
        else:
            results = [(task.number, self._alone(task)) for task in tasks]
        self.worker.save_table()
        return *self.origin, results, self.worker.table_error

    def _together(self, tasks: list[Task]) -> Results:
        results: Results = []
        self.worker.answer(tasks, lambda number, result: results.append((number, result)))
        return results

    def _alone(self, task: Task) -> Result:
        """If the worker dies now, this record is to blame."""
        seed = self.worker.seed(task)
        earlier = _wait(self.ledger.begin_task.remote(task.number, {"error": _FATAL_RECORD, "seed": seed}))
        if earlier is not None:
            return earlier
        ((_, result),) = self._together([task])
        _wait(self.ledger.end_task.remote(task.number, result))
        return result


def _wait(call: Any) -> Any:
    import ray

    return ray.get(call)


def _stopping_if_hopeless(outcomes: Iterable[Outcome], photo_of: Mapping[int, int]) -> Iterator[Outcome]:
    """Otherwise a model that dies on anything would be loaded once for every record."""
    fatal_photos: set[int] = set()
    any_answer = False
    for model, device, results in outcomes:
        yield model, device, results
        fatal_photos.update(photo_of[number] for number, result in results if result.get("error") == _FATAL_RECORD)
        any_answer |= any("answer" in result for _, result in results)
        if len(fatal_photos) >= _HOPELESS_PHOTOS and not any_answer:
            raise OSError(_ALL_FATAL)


class Pool:
    """On the cluster that this process has joined or that `RAY_ADDRESS` names; or else on a private local one."""

    def __init__(self, methods: Sequence[Method], settings: Settings) -> None:
        try:
            import ray.cloudpickle
            import ray.data
        except ImportError:
            raise MMDecodeError('The ray backend needs `pip install "mmdecode[ray]"`.') from None
        assert isinstance(settings.model, str | os.PathLike)
        folder = os.path.abspath(os.path.expanduser(settings.model))
        self.methods = methods
        for module in local_methods.modules():  # a worker gets their code, since its machine may lack the files
            ray.cloudpickle.register_pickle_by_value(module)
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
        usable = math.ceil(min(torch.get_num_threads(), cpu_quota()))
        start_private(stack, num_cpus=max(self.settings.workers or 1, usable), **quiet)

    def answer(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """Ray restarts a dead actor and repeats its chunk, whose records are then answered one by one."""
        items = []
        photo_of: dict[int, int] = {}
        for chunk in chunks(tasks, 2 * self.settings.batch_size):
            items.append({"tasks": pickle.dumps(chunk)})
            photo_of.update((task.number, task.group) for task in chunk)
        return _stopping_if_hopeless(self._outcomes(items), photo_of)

    def _ledger(self) -> Any:
        """On the driver's node, since any other may be lost."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return ray.remote(num_cpus=0, scheduling_strategy=here)(Ledger).remote(self.size)

    def _outcomes(self, items: list[dict[str, bytes]]) -> Iterator[Outcome]:
        import ray.data

        ledger = self._ledger()
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = -1  # a first download or one chunk may take any time
        answered = dataset.map_batches(
            Actor,
            batch_size=1,
            fn_constructor_args=(self.methods, self.settings, self._threads, ledger),
            compute=ray.data.ActorPoolStrategy(size=min(self.size, len(items)), max_tasks_in_flight_per_actor=2),
            num_cpus=0 if self._gpus else self._threads,
            num_gpus=1 if self._gpus else 0,
        )
        for row in answered.iter_rows():
            outcome = pickle.loads(row["outcome"])
            if isinstance(outcome, Exception):
                raise outcome
            model, device, results, self.table_error = outcome
            yield model, device, results

    def close(self) -> None:
        self._stack.close()


def start_private(stack: ExitStack, **options: Any) -> None:
    """A local cluster that stays off the network, for as long as `stack` is open."""
    stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
    stack.enter_context(mock.patch(compat.RAY_CLUSTER_SWITCH, False))
    # Even with the dashboard and usage statistics off, this server would query cloud providers' metadata hosts.
    with mock.patch(compat.RAY_API_SERVER):
        _start_local(include_dashboard=False, object_store_memory=2**28, **options)


def _start_local(**options: Any) -> None:
    import ray

    for left in reversed(range(_STARTS)):
        try:
            ray.init("local", **options)
            return
        except Exception as error:  # a slow start has no class of its own
            if not left or "timed out" not in str(error).lower():
                raise
            ray.shutdown()

"""When Ray tries again and when it stops, without starting it. `test_processes.py` has real deaths."""

import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from mmdecode.jobs import ray_data
from mmdecode.jobs.ledger import Ledger
from mmdecode.jobs.settings import Settings

SLOW = Exception("The current node timed out during startup.")


@pytest.fixture
def ray(monkeypatch):
    fake = mock.Mock(get=lambda result: result)
    monkeypatch.setitem(sys.modules, "ray", fake)
    return fake


def test_a_cluster_that_is_slow_to_start_is_started_again(ray):
    ray.init.side_effect = [SLOW, SLOW, None]
    ray_data._start_local(num_cpus=1)
    assert ray.init.call_args_list == [mock.call("local", num_cpus=1)] * 3


@pytest.mark.parametrize(("error", "starts"), [(SLOW, 3), (ValueError("Too small a store."), 1)])
def test_but_not_for_ever_nor_after_another_error(ray, error, starts):
    ray.init.side_effect = error
    with pytest.raises(type(error), match=str(error)):
        ray_data._start_local()
    assert ray.init.call_count == starts


def test_a_model_that_kills_its_workers_as_it_loads(ray, monkeypatch):
    ledger = Ledger(workers=1)
    handle = SimpleNamespace(begin_load=SimpleNamespace(remote=ledger.begin_load))
    monkeypatch.setattr(Settings, "load", mock.Mock(side_effect=SystemExit))
    monkeypatch.setattr("torch.set_num_threads", mock.Mock())
    for _ in range(3):
        with pytest.raises(SystemExit):
            ray_data.Actor([], Settings(), 1, handle)
    (outcome,) = ray_data.Actor([], Settings(), 1, handle)({"tasks": [b""]})["outcome"]
    assert "keep dying while they load" in str(pickle.loads(outcome))


def test_occasional_deaths_while_loading_do_not_add_up():
    ledger = Ledger(workers=1)
    for _ in range(5):
        assert ledger.begin_load() and ledger.begin_load()
        ledger.end_load()


def outcomes(results, photo_of):
    chunks = (({}, "cpu", [(number, result)]) for number, result in enumerate(results))
    return ray_data._stopping_if_hopeless(chunks, {number: photo_of(number) for number in range(len(results))})


def test_a_run_stops_only_if_many_photos_are_deadly_and_none_is_answered():
    deadly = [{"error": ray_data._FATAL_RECORD}] * 20
    assert len(list(outcomes(deadly, photo_of=lambda number: 0))) == 20
    assert len(list(outcomes([{"answer": "A cat."}, *deadly], photo_of=int))) == 21
    written = []
    with pytest.raises(OSError, match="Every record so far"):
        written.extend(outcomes(deadly, photo_of=int))
    assert len(written) == 16

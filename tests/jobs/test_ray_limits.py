"""When Ray tries again and when it stops, without starting it. `test_processes.py` kills a real worker."""

import pickle
import sys
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest import mock

import pytest

import mmdecode as mm
from mmdecode.jobs import ray_data
from mmdecode.jobs.ledger import Ledger
from mmdecode.jobs.plan import Plan
from mmdecode.jobs.settings import Settings
from tests.support import batch

SLOW = Exception("The current node timed out during startup.")


@pytest.fixture
def ray(monkeypatch):
    fake = mock.Mock(get=lambda result: result)
    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setattr("torch.set_num_threads", mock.Mock())
    return fake


def remote(ledger):
    """As Ray hands an actor to another."""
    methods = (name for name in vars(Ledger) if not name.startswith("_"))
    return SimpleNamespace(**{name: SimpleNamespace(remote=getattr(ledger, name)) for name in methods})


def die_on_long_prompts(ids, scores):
    if ids.shape[-1] > 150:
        raise SystemExit
    return scores


def test_only_the_records_that_kill_their_worker_are_given_up(ray, tiny_folder, tmp_path):
    questions = batch.questions(tmp_path, photos=5, each=1)
    records = batch.read(questions)
    records[1]["text"] = records[3]["text"] = "Is there a cat? " * 40
    batch.write(questions, records)
    options = {"model": tiny_folder, "temperature": 1.0, "max_new_tokens": 4}
    whole = list(mm.run(questions, tmp_path / "whole.jsonl", progress=False, **options))
    settings, ledger = Settings.of(**options, logits_processor=[die_on_long_prompts]), remote(Ledger(workers=1))
    with closing(Plan(questions, settings)) as plan:
        chunk = {"tasks": [pickle.dumps(list(plan.tasks()))]}

    survivors = []
    for _ in range(4):  # one worker dies of the chunk, and one of each deadly record
        with suppress(SystemExit):
            survivors += ray_data.Actor([], settings, 1, ledger)(chunk)["outcome"]

    (outcome,) = survivors
    results = [result for _, result in sorted(pickle.loads(outcome)[2])]
    assert [result["seed"] for result in results] == [line["seed"] for line in whole]
    assert [result["answer"] for result in results[::2]] == [line["answer"] for line in whole[::2]]
    assert ["worker died on this record" in result["error"] for result in results[1::2]] == [True, True]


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
    handle = remote(Ledger(workers=1))
    monkeypatch.setattr(Settings, "load", mock.Mock(side_effect=SystemExit))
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

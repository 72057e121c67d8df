"""The next images are prepared while the model works, and nothing else changes."""

import gc
import signal
import threading
import weakref
from contextlib import closing, suppress

import pytest

import mmdecode as mm
from mmdecode.adapters.llava import Llava
from mmdecode.runner.layers import LayerRunner
from mmdecode.utils.look_ahead import THREAD_NAME, look_ahead
from tests.support import batch, tiny

PATIENCE = 60  # seconds, after which a wait counts as a deadlock


def threads():
    return [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]


def settle():
    """Wait until the thread has done all that it may."""
    for thread in threads():
        thread.join(PATIENCE)
    assert not threads()


def ahead(prepare, items, depth=3, room=100):
    return closing(look_ahead(prepare, items, depth=depth, room=room, size=lambda result: 10))


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not threads()


@pytest.mark.parametrize("depth", [0, 1, 3, 50])
def test_results_and_errors_come_in_turn(depth):
    with ahead(lambda item: 12 // item, [1, 2, 0, 4], depth) as prepared:
        first, second, bad, last = prepared
    assert [first.result(), second.result(), last.result()] == [12, 6, 3]
    with pytest.raises(ZeroDivisionError):
        bad.result()


@pytest.mark.parametrize(("depth", "room", "lead"), [(3, 100, 3), (8, 20, 2), (8, 1, 1), (0, 100, 0)])
def test_the_lead_is_bounded_by_count_and_by_size(depth, room, lead):
    seen = []
    with ahead(seen.append, range(12), depth, room) as prepared:
        for taken, _ in enumerate(prepared, 1):
            settle()
            assert seen == list(range(min(12, taken + lead)))
    assert taken == 12


def test_failures_do_not_pile_up_what_they_had_read():
    images = []

    def prepare(item):
        image = tiny.picture(item)
        images.append(weakref.ref(image))
        raise MemoryError

    gc.disable()
    try:
        with ahead(prepare, range(8), depth=8) as prepared:
            for entry in prepared:
                with suppress(MemoryError):
                    entry.result()
                settle()
                assert sum(image() is not None for image in images) <= 1
    finally:
        gc.enable()
    assert len(images) == 8


def test_the_items_are_read_on_the_callers_thread():
    items = (threading.current_thread() for _ in range(8))
    with ahead(lambda _: threading.current_thread().name, items) as prepared:
        assert {(entry.item, entry.result()) for entry in prepared} == {(threading.current_thread(), THREAD_NAME)}


@pytest.fixture
def interruptible():
    """Only the first Ctrl-C interrupts, even in a background job, which a shell starts deaf to it."""

    def interrupt(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_finishes_the_item_in_hand_and_drops_the_rest(interruptible, monkeypatch):
    is_queued, is_stopping, finished = threading.Event(), threading.Event(), []
    join = threading.Thread.join

    def joining(thread):
        is_stopping.set()
        join(thread)

    def items():
        yield from range(3)
        is_queued.set()

    def prepare(item):
        assert is_queued.wait(PATIENCE)
        # Python sleeps through a signal that comes just as it begins to wait, so this is sent until it is heard.
        for _ in range(int(PATIENCE) * 10):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if is_stopping.wait(0.1):
                break
        assert is_stopping.is_set()
        finished.append(item)

    monkeypatch.setattr(threading.Thread, "join", joining)
    with pytest.raises(KeyboardInterrupt), ahead(prepare, items(), depth=4) as prepared:
        next(prepared)
    assert finished == [0]


def ask_many(folder, **options):
    photos = [tiny.picture(number) for number in range(3)]
    return [answer.text for answer in tiny.vlm("llava").ask_many(photos, "What?", max_new_tokens=3, **options)]


def run(folder, **options):
    questions = batch.questions(folder, photos=3, each=1)
    summary = mm.run(questions, folder / "out.jsonl", model=tiny.vlm("llava"), max_new_tokens=3, **options)
    return [line["answer"] for line in summary]


def before_each(monkeypatch, owner, name, hook):
    original = getattr(owner, name)

    def hooked(*arguments, **options):
        hook()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.parametrize("answer", [ask_many, run])
def test_the_next_image_is_prepared_during_a_pass(answer, monkeypatch, tmp_path):
    (tmp_path / "plain").mkdir()
    expected = answer(tmp_path / "plain", batch_size=3)
    in_pass, in_preparation, met = threading.Event(), threading.Event(), []

    def preparing():
        if not met:  # the first image, which the model waits for
            met.append(True)
            return
        met.append(in_pass.wait(PATIENCE))
        in_preparation.set()

    def passing():
        if met:  # the probe's passes come earlier
            in_pass.set()
            assert in_preparation.wait(PATIENCE)

    before_each(monkeypatch, Llava, "chat", preparing)
    before_each(monkeypatch, LayerRunner, "prefill", passing)
    assert answer(tmp_path, batch_size=1) == expected
    assert met == [True] * 3


@pytest.mark.parametrize("answer", [ask_many, run])
def test_ctrl_c_in_the_model_ends_the_thread(answer, monkeypatch, tmp_path):
    is_interrupted, calls = threading.Event(), []

    def preparing():
        calls.append(not calls or is_interrupted.wait(PATIENCE))

    def interrupt():
        is_interrupted.set()
        raise KeyboardInterrupt

    before_each(monkeypatch, Llava, "chat", preparing)
    before_each(monkeypatch, mm.Engine, "step", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        answer(tmp_path, batch_size=1)
    assert caught.traceback and not threads()  # although the traceback keeps the call's generators alive


def test_a_bad_image_fails_only_when_its_turn_comes(monkeypatch, tmp_path):
    encoded = []
    before_each(monkeypatch, Llava, "encode", lambda: encoded.append(True))
    photos = [tiny.picture(0), tiny.picture(1), tmp_path / "gone.png", b"no image"]
    with pytest.raises(mm.MMDecodeError, match=r"gone\.png' does not exist"):
        tiny.vlm("llava").ask_many(photos, "What?", batch_size=1, max_new_tokens=2)
    assert len(encoded) == 2


class PlugIn(mm.Method):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [lambda ids, scores: scores]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [30, 31]},
        {"methods": [PlugIn()]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_callers_code_has_the_tokenizer_to_itself(options, monkeypatch, tmp_path):
    used = []
    before_each(monkeypatch, Llava, "process", lambda: used.append(threading.current_thread()))
    ask_many(tmp_path, batch_size=1, **options)
    assert used == [threading.current_thread()] * 3

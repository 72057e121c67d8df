import time

import pytest

import mmdecode as mm
from mmdecode.api.messages import MAX_PROMPT_CHARACTERS, conversation
from mmdecode.jobs.questions import read_question
from mmdecode.jobs.settings import Settings
from mmdecode.records import Record
from mmdecode.records.columns import Columns
from mmdecode.scoring.entries import photo_key
from mmdecode.scoring.yesno import person
from tests.support import tiny

URL = "data:image/png;base64," + "iVBORw0K/" * 25_000
SIZE = 100_000


def question(text):
    return read_question(Record({"question": text}, "records", 1), Settings(), Columns(None)).text


def scored(**fields):
    return mm.score("pope", [{"label": "yes", "answer": "Yes", **fields}])["accuracy"]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda: question(f" <image>\n<image> a{' ' * SIZE}b \n<image> "), f"a{' ' * SIZE}b"),
        (lambda: person("<think>no</think> Yes. " + "<think>" * (SIZE // 3)), True),
        (lambda: photo_key("0" * SIZE + "x.jpg"), "0" * SIZE + "x"),
        (lambda: [photo_key(name) for name in ("000.jpg", "0010.0", "COCO_val2014_0042.jpg")], ["0", "10", "42"]),
        (lambda: scored(question_id="0" * SIZE + "x"), 1),
    ],
    ids=["spaces", "thoughts", "photo", "numbers", "id"],
)
def test_long_runs_of_one_character_are_read_quickly(read, expected):
    began = time.process_time()
    assert read() == expected
    assert time.process_time() - began < 2


def test_the_limit_counts_all_messages_and_leaves_room_for_a_long_context():
    conversation(None, "extraordinary " * 2**17, None)
    half = "a" * (MAX_PROMPT_CHARACTERS // 2)
    conversation(None, half, half)
    with pytest.raises(mm.MMDecodeError, match="2,000,001 characters, and the limit is 2,000,000"):
        conversation(None, [{"role": "user", "content": [half, "a"]}], half)


def test_only_the_oversized_records_fail(tmp_path):
    tiny.picture(0).save(photo := tmp_path / "a.png")
    asked = [(photo, "what is it " * 200_000), (URL, "What?"), (photo, "What?")]
    records = [{"image": str(image), "question": text} for image, text in asked]
    long, url, usual = mm.run(records, tmp_path / "out.jsonl", model=tiny.vlm("llava"), max_new_tokens=1)
    assert "the limit is 2,000,000" in long["error"] and len(url["error"]) < 500 and "answer" in usual


@pytest.mark.parametrize("huge", [URL, "many words " * 20_000], ids=["url", "words"])
def test_no_error_repeats_a_huge_value(questions, tmp_path, huge):
    vlm, photo, output = tiny.vlm("llava"), tiny.picture(0), tmp_path / "out.jsonl"
    for call in [
        lambda: vlm.ask(huge),
        lambda: vlm.ask(None, [{"role": "user", "content": [{"type": "image", "url": huge}]}]),
        lambda: vlm.ask(None, [{"role": "user", "content": [{"type": huge}]}]),
        lambda: vlm.ask(photo, methods=huge),
        lambda: vlm.ask(photo, methods=f"vcd:alpha={huge}"),
        lambda: vlm.ask(photo, seed=huge),
        lambda: mm.run(huge, output, model=vlm),
        lambda: mm.run(questions, huge, model=vlm),
        lambda: mm.run(questions, output, model=vlm, images=huge),
        lambda: mm.run(questions, output, model=vlm, prompt_template=huge),
        lambda: mm.compare("pope", [{"image": str(tmp_path / "0.png"), "label": "no", "text": "A?"}], "vcd", huge),
        lambda: mm.score("pope", huge),
        lambda: mm.score("pope", questions, labels=huge),
    ]:
        with pytest.raises(mm.MMDecodeError) as caught:
            call()
        assert len(str(caught.value)) <= 1500

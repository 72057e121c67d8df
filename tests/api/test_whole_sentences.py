import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmdecode as mm
from mmdecode.verification.whole_sentences import WholeSentences
from tests.support import literate, tiny


class Says(mm.Guide):
    """Makes the model write one text, and then its end token."""

    def __init__(self, text):
        self.tokens = [*literate.tokenizer()(text)["input_ids"], literate.tokenizer().eos_token_id]

    def guide(self, scores, evidence):
        wanted = [self.tokens[min(position, len(self.tokens) - 1)] for position in evidence.positions]
        return torch.full_like(scores, -30).scatter(1, torch.tensor(wanted)[:, None], 0)


CAT, DOG = "A cat sleeps on the old sofa.", " The dog is near the door."
# What the model would write, how much of that the budget covers, and what the reader gets.
CASES = {
    "cut": (CAT + DOG, CAT + " The dog is", CAT),
    "cut at a full stop": (CAT + DOG + DOG, CAT + DOG, CAT + DOG),
    "its own end": (CAT + " No stop", None, CAT + " No stop"),
    "a number": (CAT + " It weighs 3.5 kg.", CAT + " It weighs 3.", CAT),
    "a title": (CAT + " It is Dr. Who.", CAT + " It is Dr.", CAT),
    "a list": (CAT + "\n- a rug\n- a lamp", CAT + "\n- a rug\n- a la", CAT + "\n- a rug"),
    "a heading": (CAT + "\n### Things\n1. A rug.", CAT + "\n### Things\n1.", CAT),
    "Chinese": ("一只猫。一只狗在门口。", "一只猫。一只狗", "一只猫。"),
    "the first sentence": (
        "A cat sleeps on a sofa, and the dog sits.",
        "A cat sleeps on a sofa, and the",
        "A cat sleeps on a sofa.",
    ),
    "a sentence again": (CAT + DOG * 9, None, CAT + DOG),
    "two in turn": (f"{CAT}{DOG} " * 9, None, CAT + DOG),
    "a numbered loop": ("".join(f"{n}. {CAT}\n" for n in range(1, 9)), None, f"1. {CAT}"),
    "a phrase again": (CAT + " There is" + " a cup, a jug," * 20, None, CAT),
    "the same under two headings": (f"## One\n{CAT}\n## Two\n{CAT}", None, f"## One\n{CAT}\n## Two\n{CAT}"),
    "a conclusion after reasoning": (f"{CAT}\n</think>\n\n{CAT}", None, f"{CAT}\n</think>\n\n{CAT}"),
    "a table's rule": ("| a |\n|" + "-" * 60 + "|", None, "| a |\n|" + "-" * 60 + "|"),
}


def options(case):
    written, budget, _ = CASES[case]
    tokens = len(literate.tokenizer()(budget)["input_ids"]) if budget else 600
    return {"methods": [Says(written)], "max_new_tokens": tokens}


@pytest.mark.parametrize("case", CASES)
def test_what_the_reader_gets(case):
    written, budget, expected = CASES[case]
    vlm, photo = literate.vlm(), tiny.picture(0)
    answer = vlm.ask(photo, whole_sentences=True, **options(case))
    assert answer.text == expected and not answer.truncated
    assert "".join(vlm.stream(photo, whole_sentences=True, draft=True, **options(case))) == expected
    plain = vlm.ask(photo, **options(case))
    assert plain.text == (budget or written).strip() and plain.truncated == bool(budget) and plain.trimmed is None
    assert answer.tokens == plain.tokens[: len(answer.tokens)]
    if not budget and expected != written:
        assert answer.stats.finish_reason == "stop" and len(answer.tokens) < len(plain.tokens) / 2


def test_nothing_is_lost_and_a_fragment_is_called_one():
    vlm, photo = literate.vlm(), tiny.picture(0)
    answer = vlm.ask(photo, whole_sentences=True, **options("cut"))
    assert answer.details()["trimmed"] == " The dog is" and "truncated" not in answer.details()
    fragment = vlm.ask(photo, whole_sentences=True, methods=[Says("The old sofa")], max_new_tokens=3)
    assert (fragment.text, fragment.truncated, fragment.trimmed) == ("The", True, None)


def test_with_beams_a_stop_string_and_verify():
    vlm, photo = literate.vlm(), tiny.picture(0)
    assert vlm.ask(photo, whole_sentences=True, num_beams=2, **options("cut")).text == CAT
    assert vlm.ask(photo, whole_sentences=True, stop="near", **options("a sentence again")).text == CAT + " The dog is"
    for spec in ("verify:threshold=-999", "verify:mark=true"):
        methods = [Says(CASES["a phrase again"][0]), spec]
        answer = vlm.ask(photo, whole_sentences=True, methods=methods, max_new_tokens=400)
        assert answer.text.startswith(CAT) and answer.text.endswith(".") and answer.text.count("cup") <= 1
        assert all(answer.text[own.start : own.end] in (own.thing, "") for own in answer.claims)
    with pytest.raises(mm.MMDecodeError, match="for free text"):
        vlm.ask(photo, whole_sentences=True, regex="a+")


PIECES = st.sampled_from([CAT, DOG, " ", "\n", ".", "3", "5", " and", '"', "## A", "- b", ":", " Dr", "。", "**", "A"])


@settings(max_examples=300)
@given(st.lists(PIECES, max_size=12), st.booleans())
def test_a_stream_never_takes_text_back(pieces, ran_out):
    trimmer, text = WholeSentences(), "".join(pieces).strip()
    final = trimmer.final(text, ran_out) or text
    assert all(final.startswith(trimmer.settled(text[:end].rstrip())) for end in range(len(text) + 1))


def test_a_run_counts_them(tmp_path):
    tiny.picture(0).save(tmp_path / "a.png")
    given = {"model": literate.vlm(), "progress": False, **options("cut")}
    plain = mm.run(tmp_path / "a.png", tmp_path / "plain.jsonl", **given)
    whole = mm.run(tmp_path / "a.png", tmp_path / "whole.jsonl", whole_sentences=True, **given)
    assert (plain.cut_off, plain.trimmed, whole.cut_off, whole.trimmed) == (1, 0, 0, 1)
    assert mm.run(tmp_path / "a.png", tmp_path / "plain.jsonl", whole_sentences=False, **given).resumed == 1


def test_real_captions(smolvlm, photos):
    answer = smolvlm.ask(photos[0], max_side=512, max_new_tokens=48, whole_sentences=True)
    assert answer.stats.finish_reason == "length" and answer.text.endswith(".") and answer.trimmed

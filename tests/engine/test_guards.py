"""Guards and side requests, against the same procedure made of stock forward passes."""

from dataclasses import dataclass

import pytest
import torch

import mmdecode as mm
from examples.check_each_sentence import CheckEachSentence
from mmdecode.adapters.llava import Llava
from tests.support import slow, tiny
from tests.support.drafters import Oracle
from tests.support.plugins import Picky

PICTURE = tiny.picture(0)
OPTIONS = {"max_new_tokens": 14, "eos_token_id": [1], "seed": 0}


def slowly(vlm, guard, question, count):
    """The tokens, and how often it went back."""

    def reply(text, length):
        inputs = tiny.inputs(vlm.processor, [([PICTURE], text)])
        return slow.greedy(lambda tokens: slow.logits(vlm.model, inputs, tokens), length)

    inputs = tiny.inputs(vlm.processor, [([PICTURE], question)])
    tokens, accepted, banned, rewinds = [], 0, {}, 0
    while accepted < count:
        logits = slow.logits(vlm.model, inputs, tokens)
        logits[banned.get(len(tokens), [])] = -torch.inf
        tokens.append(int(logits.argmax()))
        text = vlm.processor.decode(tokens[accepted:], skip_special_tokens=True)
        if len(text) >= guard.letters or len(tokens) == count:
            if guard.likes(reply(f"Is {text} right?", 2), reply(text + "?", 1)) or rewinds == guard.retries:
                accepted = len(tokens)
            else:
                banned.setdefault(accepted, []).append(tokens[accepted])
                tokens, rewinds = tokens[:accepted], rewinds + 1
    return tokens, rewinds


@pytest.mark.parametrize("retries", [1, 6])
def test_a_guard_equals_its_slow_version_with_any_drafter_and_runner(family, retries, tmp_path):
    vlm, guard = tiny.vlm(family), Picky(retries=retries)
    expected, rewinds = slowly(vlm, guard, "What is it?", 14)
    assert rewinds > 0 and expected != vlm.ask(PICTURE, "What is it?", **OPTIONS).tokens
    drafters = (Oracle({0: expected}), mm.MSD(tiny.drafter(family, tmp_path), 6), mm.DraftModel(vlm, 6), "jacobi")
    for options in [{"methods": guard, "runtime": "generic"}, *({"methods": [guard, own]} for own in drafters)]:
        answer = vlm.ask(PICTURE, "What is it?", explain=True, **options, **OPTIONS)
        assert (answer.tokens, answer.stats.counts["rewinds"]) == (expected, rewinds)
        assert [token.token for token in answer.explanation] == expected


def test_a_rewind_reaches_a_guides_own_model():
    vlm = tiny.vlm("llava")
    small = mm.wrap(*tiny.build("llava", num_hidden_layers=2))
    drafted, plain = (vlm.ask(PICTURE, methods=[Picky(retries=8), mm.SCD(small, nodes)], **OPTIONS) for nodes in (6, 1))
    assert drafted.tokens == plain.tokens and plain.stats.counts["rewinds"] > 2


def test_side_requests_start_from_the_images_keys(monkeypatch):
    encodings, encode, replies = [], Llava.encode, []
    monkeypatch.setattr(Llava, "encode", lambda *given: encodings.append(1) or encode(*given))

    class Curious(mm.Guard):
        def due(self, text):
            return len(text) > 3

        def judge(self, row, span):
            replies.append((yield mm.side_request(row, f"{span.start}?")))
            return mm.Accept()

    vlm = tiny.vlm("llava")
    answer = vlm.ask(PICTURE, methods=Curious(), **OPTIONS)
    assert len(encodings) == 1 and len(replies) > 2
    assert all(reply.stats.cached_tokens >= 3 + 16 for reply in replies)
    assert answer.tokens == vlm.ask(PICTURE, **OPTIONS).tokens


def test_a_stream_holds_text_until_it_is_accepted():
    vlm, options = tiny.vlm("llava"), {"methods": [Picky(), "ngram"], **OPTIONS}
    pieces = list(stream := vlm.stream(PICTURE, **options))
    assert "".join(pieces) == stream.answer.text == vlm.ask(PICTURE, **options).text
    assert stream.answer.stats.counts["rewinds"] and len(pieces) == 4


def test_a_full_batch_of_guarded_requests_does_not_wait_for_itself():
    vlm, options = tiny.vlm("llava"), {"methods": [Picky(), Picky(3, 5)], **OPTIONS}
    requests = [vlm.request(tiny.picture(at), tag=at, **options) for at in range(3)]
    engine = mm.Engine(vlm, mm.EngineConfig(max_requests=1, cache_bytes=1))
    for output in engine.run(requests):
        assert output.tokens == vlm.ask(tiny.picture(output.tag), **options).tokens


@dataclass(frozen=True)
class Fixed(mm.Guard):
    verdict: object

    def due(self, text):
        return False

    def judge(self, row, span):
        return self.verdict


@pytest.mark.parametrize("length", [0, 3])
def test_a_guard_can_end_the_answer(length):
    vlm = tiny.vlm("llava")
    answer = vlm.ask(PICTURE, methods=Fixed(mm.Rewind(length, finish=True)), explain=True, **OPTIONS)
    assert answer.tokens == vlm.ask(PICTURE, **OPTIONS).tokens[:length]
    assert (answer.stats.finish_reason, answer.stats.new_tokens) == ("stop", length)


class Endless(mm.Method):
    def prepare(self, row):
        yield mm.Request(row.prompt, methods=[self])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": Fixed(None)}, "must return mm.Accept"),
        ({"methods": Fixed(mm.Rewind(99))}, "may go to between 0 and 13"),
        ({"methods": Fixed(mm.Rewind(13))}, "Every token is banned"),
        ({"methods": Picky(), "logits_processor": [lambda ids, scores: scores]}, "takes tokens back"),
        ({"methods": Endless()}, "nested more than 4"),
    ],
    ids=["verdict", "length", "never content", "foreign processor", "nesting"],
)
def test_what_cannot_work_is_named(options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        tiny.vlm("llava").ask(PICTURE, **options, **OPTIONS)


def test_the_example_takes_sentences_back_on_real_weights(smolvlm, photos):
    options = {"max_side": 512, "max_new_tokens": 40}
    strict = smolvlm.ask(photos[0], methods=[CheckEachSentence(threshold=99, retries=1), "ngram"], **options)
    assert (strict.text, strict.stats.counts["rewinds"]) == ("", 2)
    assert strict.stats.runtime.startswith("tuned")

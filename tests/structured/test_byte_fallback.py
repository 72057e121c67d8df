"""Text on a tokenizer of Llama 2's kind, where one stray byte spoils all the byte tokens around it."""

import json
import re
from dataclasses import dataclass

import pytest

import mmdecode as mm
from tests.support import literate

VLM = mm.wrap(*literate.build(literate.byte_fallback_tokenizer))


@dataclass(frozen=True)
class Says(mm.Guide):
    tokens: tuple

    def guide(self, scores, evidence):
        scores = scores.clone()
        scores[range(len(scores)), [(*self.tokens, 3)[at] for at in evidence.positions]] += 1000
        return scores


def says(tokens, prompt="Hi", **options):
    stream = VLM.stream(None, prompt, methods=Says(tokens), top_logprobs=0, **options)
    assert "".join(stream) == stream.answer.text
    return stream.answer


def continuing(text):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("before", ["cat", "猫", "黑猫"])
@pytest.mark.parametrize("text", ["睡觉 is", " is"])
def test_a_continuation_joins_its_message(before, text):
    answer = says(VLM.adapter.tokenize(f"x{text}")[2:], continuing(before))
    assert answer.text == "".join(token.text for token in answer.logprobs) == text


@pytest.mark.parametrize("stop", ["\n", "觉黑", "。"])
def test_stop_ends_the_decoding_among_byte_tokens(stop):
    text = "黑猫睡觉黑猫\n睡觉。黑猫睡觉"
    answer = says(VLM.adapter.tokenize(text), stop=stop)
    assert answer.text == text.partition(stop)[0].strip()
    assert tuple(answer.tokens) == VLM.adapter.tokenize("".join(text.partition(stop)[:2]))


def test_stop_sees_the_space_that_opens_a_continuation():
    answer = says(VLM.adapter.tokenize("is cat cat"), continuing("cat"), stop=" is")
    assert (answer.text, len(answer.tokens)) == ("", 1)


def test_a_cut_off_character_spoils_only_itself():
    tokens = VLM.adapter.tokenize("a 黑猫睡觉")
    assert says(tokens, max_new_tokens=len(tokens) - 1).text.rstrip("\ufffd") == "a 黑猫睡"


def test_constraints():
    schema = {"type": "object", "properties": {"猫": {"type": "string", "maxLength": 3}}, "required": ["猫"]}
    for seed in range(3):
        options = {"temperature": 1, "seed": seed}
        assert list(json.loads(VLM.ask(None, "Hi", schema=schema, **options).text)) == ["猫"]
        assert re.fullmatch("cat is [ é]{3}", VLM.ask(None, "Hi", regex="cat is [ é]{3}", **options).text)
        assert VLM.ask(None, "Hi", choices=["cat", "猫"], **options).text in ("cat", "猫")

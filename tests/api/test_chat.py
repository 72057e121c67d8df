import pytest

import mmdecode as mm
from mmdecode.adapters.llava import Llava
from tests.support import slow, tiny

TURNS = (
    (tiny.picture(0), "What is this?"),
    (None, "What colour is it?"),
    (tiny.picture(1), "And this?"),
    (None, "Why?"),
)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(1) or original(*given, **named))
    return calls


@pytest.mark.parametrize("methods", ["", "vcd+ngram", "fastv", "divprune+deco"])
@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_each_turn_equals_asking_with_the_whole_history(name, methods):
    vlm = tiny.vlm(name)
    options = {"methods": methods or None, "max_new_tokens": 5, "system": "Be brief.", "seed": 3}
    chat = vlm.chat(**options)
    for image, text in TURNS[: 3 if vlm.adapter.most_images > 1 else 2]:
        answer = chat.ask(image, text)
        assert chat.messages[-1] == {"role": "assistant", "content": answer.text}
        assert answer.tokens == vlm.ask(None, chat.messages[:-1], **options).tokens


def test_a_turn_equals_stock_generate(family):
    vlm = tiny.vlm(family)
    chat = vlm.chat(max_new_tokens=8)
    first, second = chat.ask(*TURNS[0]), chat.ask(*TURNS[1])
    inputs = tiny.inputs(vlm.processor, [([TURNS[0][0]], f"{TURNS[0][1]}.a:{first.text}.u:{TURNS[1][1]}")])
    assert [second.tokens] == slow.new_tokens(vlm.model.generate(**inputs, max_new_tokens=8), inputs)


def test_an_image_is_prepared_and_encoded_once_and_an_answer_is_not_computed_again(monkeypatch):
    encodings, preparations = counted(monkeypatch, Llava, "encode"), counted(monkeypatch, Llava, "process")
    chat = tiny.vlm("llava").chat(methods="vcd", max_new_tokens=8, temperature=1.0, seed=0, suppress_tokens=[3, 67, 68])
    first, second = chat.ask(*TURNS[0]), chat.ask(*TURNS[1], seed=5)
    assert (len(encodings), len(preparations)) == (2, 1)
    assert second.stats.cached_tokens == first.stats.prompt_tokens + 7  # the last token never entered the model
    chat.ask(*TURNS[2])
    assert len(encodings) == 4 and len(chat._call.engine.executor.prefix_cache) == 2  # one per branch


def test_a_turn_that_the_next_one_cut_short_has_no_result():
    chat = tiny.vlm("llava").chat(max_new_tokens=2)
    abandoned = chat.stream(tiny.picture(0), "What?")
    chat.ask(tiny.picture(0), "Where?")
    with pytest.raises(mm.MMDecodeError, match="closed"):
        abandoned.result()


def test_options_of_one_turn_and_an_edited_history():
    vlm = tiny.vlm("llava")
    chat, image = vlm.chat(max_new_tokens=6, seed=0, eos_token_id=[1]), tiny.picture(0)
    assert len(chat.ask(image, "Hm?", max_new_tokens=2, methods="vcd").tokens) == 2
    image.paste("white", (0, 0, 40, 40))  # the chat has a copy
    chat.messages[-1]["content"] = "A cat."
    history = [
        {"role": "user", "content": "Hm?"},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Sure?"},
    ]
    assert (
        chat.ask(None, "Sure?").tokens == vlm.ask(tiny.picture(0), history, max_new_tokens=6, eos_token_id=[1]).tokens
    )
    with pytest.raises(mm.MMDecodeError, match="whole conversation"):
        chat.ask(None, "Hm?", runtime="portable")
    with pytest.raises(mm.MMDecodeError, match="Did you mean 'max_new_tokens'"):
        vlm.chat(max_new_token=3)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_turn_that_fails_or_is_abandoned_leaves_no_trace(failure):
    vlm, options = tiny.vlm("llava"), {"max_new_tokens": 8, "seed": 0, "eos_token_id": [1]}
    chat, other = vlm.chat(**options), vlm.chat(**options)
    assert chat.ask(*TURNS[0]).text == "".join(other.stream(*TURNS[0]))

    def fail(ids, scores):
        raise failure

    with pytest.raises(failure):
        chat.ask(None, "Hm?", logits_processor=[fail])
    with pytest.raises(mm.MMDecodeError, match=r"missing\.png"):
        chat.ask("missing.png")
    next(abandoned := chat.stream(None, "Hm?"))
    assert chat.ask(*TURNS[1]).tokens == other.ask(*TURNS[1]).tokens
    assert len(chat.messages) == 4 and list(abandoned) == []


def test_a_real_conversation(smolvlm, photos):
    options = {"max_side": 512, "max_new_tokens": 16}
    chat = smolvlm.chat(**options)
    first, second = chat.ask(photos[0], "What is this?"), chat.ask(None, "What colour is it?")
    assert second.tokens == smolvlm.ask(None, chat.messages[:-1], **options).tokens
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + first.stats.new_tokens - 1

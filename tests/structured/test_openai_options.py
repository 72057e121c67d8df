"""Messages, images and sampling options as users of OpenAI's API write them."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmdecode as mm
from mmdecode.core.answer_text import AnswerText
from mmdecode.utils.images import open_image
from tests.support import literate, slow, tiny
from tests.support.serving import about, data_url

PICTURE = tiny.picture(0)
VLM = tiny.vlm("llava")


def ask(image=PICTURE, prompt="What is this?", **options):
    return VLM.ask(image, prompt, **{"seed": 0, "max_new_tokens": 24, **options})


def test_openai_messages_are_the_same_question():
    messages = [{"role": "developer", "content": "Be brief."}, *about(0)]
    assert ask(None, messages).tokens == ask(system="Be brief.").tokens != ask().tokens
    with pytest.raises(mm.MMDecodeError, match="not fetched"):
        ask(None, [{"role": "user", "content": [{"type": "image_url", "image_url": "https://example.org/a.png"}]}])


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl"])
def test_a_last_message_of_the_assistants_is_continued_as_stock_continues_it(family):
    model, processor = tiny.shared(family)
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "It is"}]},
    ]
    text = processor.apply_chat_template(messages, continue_final_message=True)
    inputs = processor(text=[text], images=[[PICTURE]], add_special_tokens=False, return_tensors="pt")
    assert text.endswith("It is")
    expected = slow.new_tokens(model.generate(**inputs, max_new_tokens=8), inputs)[0]
    assert tiny.vlm(family).ask(PICTURE, messages, max_new_tokens=8).tokens == expected


def test_a_continuation_keeps_the_space_that_joins_it_and_an_empty_message_is_none():
    space, letter = VLM.processor.tokenizer.encode(" x", add_special_tokens=False)
    question = [{"role": "user", "content": "What is this?"}]
    options = {"max_new_tokens": 2, "logit_bias": {space: 100, letter: 60}, "no_repeat_ngram_size": 1}
    continued = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "A"}]
    assert ask(prompt=continued, **options).text == "".join(VLM.stream(PICTURE, continued, **options)) == " x"
    assert ask(prompt="?", **options).text == "x"
    assert ask(prompt=[*question, {"role": "assistant", "content": ""}]).tokens == ask().tokens


@pytest.mark.parametrize("extra", [{}, {"methods": "ngram:nodes=6"}], ids=str)
def test_penalties_and_biases_follow_openais_formula(extra):
    model, processor = tiny.shared("llava")
    inputs = tiny.inputs(processor)

    def scores(tokens):
        logits = slow.logits(model, inputs, tokens).flatten().clone()
        logits[20] += 4
        logits[3] -= 100
        for token, count in Counter(tokens).items():
            logits[token] -= 0.4 * count - 1.5
        return logits

    answer = ask(frequency_penalty=0.4, presence_penalty=-1.5, logit_bias={"20": 4, 3: -100}, **extra)
    assert answer.tokens == slow.greedy(scores, 24) != ask(logit_bias={"20": 4, 3: -100}).tokens


@pytest.mark.parametrize("extra", [{}, {"methods": "ngram:nodes=6"}, {"temperature": 1.0}], ids=str)
def test_stop_is_left_out_of_the_text(extra):
    whole = ask(min_new_tokens=24, **extra).text
    stop = whole[9:12]
    stream = VLM.stream(PICTURE, "What is this?", seed=0, min_new_tokens=24, stop=["never", stop], **extra)
    assert "".join(stream) == stream.answer.text == whole.partition(stop)[0].rstrip()
    assert stream.answer.stats.finish_reason == "stop" and len(stream.answer.tokens) <= 13
    assert ask(min_new_tokens=24, stop_strings=[stop], **extra).text.endswith(stop.rstrip())


def test_stop_does_not_match_the_prompt():
    first = ask().text[0]
    assert ask(stop=f"a:{first}").tokens == ask().tokens


@given(st.text("ab é\n", max_size=14), st.lists(st.text("ab é\n", min_size=1, max_size=3), max_size=1), st.data())
def test_pieces_add_up_to_the_text_before_the_stop(text, stops, data):
    adapter = literate.vlm().adapter
    tokens = adapter.tokenize(text)
    reader = AnswerText(mm.Request(mm.Prompt((2,)), mm.SamplingParams(stop=stops)), adapter)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(tokens)), max_size=6))), len(tokens)]
    pieces = [reader.add(tokens[cuts[at] : cuts[at + 1]], last=at + 2 == len(cuts)) for at in range(len(cuts) - 1)]
    assert "".join(pieces) == (text.lstrip().partition(stops[0])[0] if stops else text).strip()


def test_sampling_params_mean_what_the_options_do():
    options = {"frequency_penalty": 1.0, "logit_bias": {20: 3.0}, "stop": ask().text[8:10], "max_new_tokens": 24}
    (output,) = mm.Engine(VLM).run([mm.Request(VLM.prompt(PICTURE, "What is this?"), mm.SamplingParams(**options))])
    assert (output.text, output.tokens) == (ask(**options).text, ask(**options).tokens)


def test_greedy_takes_cut_offs_that_cut_nothing():
    assert ask(temperature=0, top_p=1, top_k=0, min_p=0.0).tokens == ask().tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {10**6: 1}}, "this model's are 0 to"),
        ({"logit_bias": {"cat": 1}}, "token ids"),
        ({"logit_bias": {5: float("nan")}}, "-100 to 100"),
        ({"frequency_penalty": 3}, "from -2 to 2"),
        ({"stop": [""]}, "Each stop"),
        ({"top_p": 0.5}, "only affects sampling"),
        ({"shema": {}}, "Did you mean 'schema'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        ask(**options)


def test_arrays_files_and_data_urls_are_the_same_image(tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    array, url = np.asarray(PICTURE), data_url(PICTURE)
    wrapped = url[:40] + "\r\n" + url[40:].rstrip("=")
    arrays = [array, array / 255, array.astype(np.float32), array.astype(int), array.astype(np.uint16) * 257]
    with path.open("rb") as file:
        for image in (*arrays, array.transpose(2, 0, 1), url, wrapped, io.BytesIO(path.read_bytes()), file, file):
            assert open_image(image).tobytes() == PICTURE.tobytes()
        answers = VLM.ask_many(file, ["What is this?"] * 2, max_new_tokens=24)
        assert [answer.tokens for answer in answers] == [ask(array).tokens] * 2 and not file.closed
    assert open_image(array[:, :, 0]).getpixel((0, 0)) == (array[0, 0, 0],) * 3


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((2, 8, 8, 3), np.uint8), "not one image"),
        (np.zeros((0, 8, 3), np.uint8), "not one image"),
        (np.full((8, 8, 3), -1.2), "normalised"),
        (np.full((8, 8, 3), 2.6), "normalised"),
        (np.full((8, 8, 3), np.nan), "normalised"),
        (io.StringIO("text"), "'rb'"),
        ("data:image/png;base64,@@@@", "base64"),
        ("data:image/png,abc", "of the form"),
        (torch.zeros(3, 8, 8), "not Tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(mm.MMDecodeError, match=message):
        open_image(image)

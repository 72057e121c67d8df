"""Chat completions, through the official client. Every reply is validated against its types."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import mmdecode as mm
from mmdecode.core.noise import row_seeds
from mmdecode.utils.images import open_image
from tests.support import literate, tiny
from tests.support.serving import CHAT, about, data_url, serving, wait_until, with_url

NAME = "org/tiny"


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


def create(server, messages=None, extra=None, **fields):
    fields = {"model": NAME, "max_tokens": 20, "seed": 0, **fields}
    raw = server.client.chat.completions.with_raw_response.create(
        messages=messages or about(), extra_body=extra, **fields
    )
    return ChatCompletion.model_validate(raw.http_response.json(), strict=True)


def stream(server, messages=None, extra=None, **fields):
    fields = {"model": NAME, "max_tokens": 20, "seed": 0, **fields}
    chunks = server.client.chat.completions.create(
        messages=messages or about(), extra_body=extra, stream=True, **fields
    )
    return [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in chunks]


def text_of(chunks, index=0):
    return "".join(own.delta.content or "" for chunk in chunks for own in chunk.choices if own.index == index)


def ask(messages=None, **options):
    return literate.vlm().ask(
        None, messages or about(), **{"max_new_tokens": 20, "seed": 0, "temperature": 1, **options}
    )


def test_a_reply_is_the_answer_of_ask(server):
    reply, answer = create(server, temperature=0, top_p=0.9), ask(temperature=0)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.model) == (answer.text, "length", NAME)
    assert choice.confidence == pytest.approx(vars(answer.confidence), abs=1e-4)
    usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens)
    assert usage == (answer.stats.prompt_tokens, 20, answer.stats.prompt_tokens + 20)


CASES = [
    ({}, {}),
    ({"temperature": 0.7, "top_p": 0.8}, {"top_k": 30, "min_p": 0.01}),
    ({"temperature": 0}, {"methods": "vcd"}),
    ({}, {"methods": ["ritual", "fastv:keep=0.5"]}),
    ({"temperature": 0}, {"methods": "opera:beams=2,candidates=2"}),
    ({"temperature": 0}, {"num_beams": 3}),
    ({"temperature": 0}, {"methods": "pai+verify"}),
    ({"frequency_penalty": 1, "presence_penalty": 0.5, "logit_bias": {"90": 4}}, {"repetition_penalty": 1.2}),
    ({"stop": ["a", "e", "1"]}, {}),
    ({}, {"regex": "[a-z ]{9}", "methods": "vcd"}),
    ({}, {"choices": ["a cat", "a dog"]}),
    ({"temperature": 0}, {"max_side": 16}),
]


def test_an_answer_equals_that_of_ask_whatever_else_is_in_the_batch(server):
    def served(number):
        fields, extra = CASES[number % len(CASES)]
        if number < len(CASES):
            return create(server, about(number), extra, seed=number, **fields).choices[0].message.content
        return text_of(stream(server, about(number), extra, seed=number, **fields))

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(served, range(2 * len(CASES))))
    for number, (text, (fields, extra)) in enumerate(zip(texts, CASES * 2, strict=True)):
        assert text == ask(about(number), seed=number, **fields, **extra).text, (fields, extra)


def test_requests_share_their_passes(brake):
    sizes = []

    class Counting(mm.Guide):
        def guide(self, scores, evidence):
            sizes.append(len({pick.row for pick in evidence.picks}))
            return scores

    with serving(literate.vlm(), name=NAME, methods=[brake, Counting()]) as server, ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(create, server, about(number), {"ignore_eos": True}) for number in range(4)]
        assert brake.held.wait(60)
        thread = server.service.chats.thread
        wait_until(lambda: thread._inbox.qsize() + len(thread._waiting) + len(thread._running) == 4)
        brake.released.set()
        assert all(reply.result().usage.completion_tokens == 20 for reply in replies)
    assert max(sizes) == 4


def test_a_stream_has_openais_frames(server):
    undrafted = {"methods": "ngram:nodes=1"}  # the shared table may know this answer, and give it in two passes
    chunks = stream(server, extra=undrafted, n=2, stream_options={"include_usage": True})
    whole = create(server, n=2)
    assert len({chunk.id for chunk in chunks}) == 1 and not chunks[-1].choices
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for index, seed in enumerate(row_seeds(0, 2)):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1) and len(own) > 4
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [
            whole.choices[index].finish_reason
        ]
        assert text_of(chunks, index) == whole.choices[index].message.content == ask(seed=seed).text
    raw = server.http.post(CHAT, json={"messages": about(), "max_tokens": 2, "stream": True})
    assert raw.headers["content-type"].startswith("text/event-stream") and raw.text.endswith("\n\ndata: [DONE]\n\n")


def test_without_a_seed_one_is_drawn_and_reported(server):
    first, second = (create(server, seed=None).choices[0] for _ in range(2))
    assert first.seed != second.seed and first.message.content == ask(seed=first.seed).text


def test_logprobs_whole_and_streamed(server):
    expected = ask(top_logprobs=3, methods="vcd").logprobs
    fields = {"logprobs": True, "top_logprobs": 3, "extra": {"methods": "vcd"}}
    whole = create(server, **fields).choices[0].logprobs.content
    pieces = [chunk.choices[0].logprobs for chunk in stream(server, **fields)]
    for content in (whole, [token for piece in pieces if piece for token in piece.content]):
        assert [token.token for token in content] == [token.text for token in expected]
        assert [token.logprob for token in content] == pytest.approx([token.logprob for token in expected], abs=1e-4)
        assert all(len(token.top_logprobs) == 3 for token in content)
    split = create(server, extra={"regex": "猫"}, logprobs=True).choices[0].logprobs.content
    assert [token.bytes for token in split[-3:]] == [[byte] for byte in "猫".encode()]


def test_the_clients_own_parsing_and_stream_helpers_work(server):
    fields = {"model": NAME, "messages": about(), "seed": 0, "response_format": Pet}
    expected = ask(schema=Pet, max_new_tokens=99).parsed
    reply = server.client.chat.completions.parse(**fields)
    assert reply.choices[0].message.parsed == expected and reply.choices[0].finish_reason == "stop"
    with server.client.chat.completions.stream(**fields) as events:
        assert events.get_final_completion().choices[0].message.parsed == expected
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**fields, max_completion_tokens=3, max_tokens=99)

    closing = dict.fromkeys(literate.shared()[1].tokenizer.convert_tokens_to_ids(["{", "}"]), 100)
    reply = create(server, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_choices_come_with_probabilities_and_verify_with_claims(server):
    choice = create(server, extra={"choices": ["yes", "no"]}).choices[0]
    assert choice.probabilities == pytest.approx(ask(choices=["yes", "no"]).probabilities, rel=1e-3)
    extra = {"methods": "verify:mark=true,threshold=999", "regex": r"A cat is here\. A dog is there\."}
    chunks = stream(server, extra=extra, max_tokens=60)
    claims = [chunk.choices[0].claims for chunk in chunks if hasattr(chunk.choices[0], "claims")]
    assert [text_of(chunks)[own["start"] : own["end"]] for own in claims[-1]] == ["cat", "dog"]
    assert len(claims[0]) == 1 and {own["fate"] for own in claims[-1]} == {"doubtful"}


def test_a_conversation_reuses_its_prefix_and_a_reply_can_be_sent_back(server):
    first = create(server, about(77), logit_bias={"90": 100})
    messages = [*about(77), first.choices[0].message.model_dump(), {"role": "user", "content": "And?"}]
    second = create(server, messages)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert second.choices[0].message.content == ask(messages).text


def test_text_alone_several_images_and_a_message_to_continue(server):
    pair = about(1)
    pair[0]["content"] += with_url(data_url(tiny.picture(2).convert("L"), "JPEG"))[0]["content"]
    alone = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
    for messages in (pair, alone, [*about(), {"role": "assistant", "content": "It is"}]):
        assert create(server, messages).choices[0].message.content == ask(messages).text


def test_fields_that_cannot_change_the_answer_are_ignored(server):
    idle = {"user": "u", "metadata": {"a": "b"}, "store": False, "tools": [], "tool_choice": "auto", "stop": None}
    assert create(server, extra={"top_k": -1}, **idle).choices[0].message.content == ask().text


def test_presets_are_models_and_methods(server):
    listed = [Model.model_validate(card.to_dict(), strict=True).id for card in server.client.models.list()]
    assert listed == [NAME, "guarded", "small"] and server.client.models.retrieve(NAME).id == NAME
    both = ask(methods="vcd:alpha=2+fastv").text
    assert create(server, model="guarded").choices[0].message.content == ask(methods="vcd:alpha=2").text != both
    assert create(server, model="guarded", extra={"methods": "fastv"}).choices[0].message.content == both
    assert create(server, extra={"methods": "guarded+small"}).choices[0].message.content == both


def test_the_operators_defaults_hold_until_a_request_says_otherwise():
    options = {"temperature": 0, "system": "Be brief.", "top_k": 3, "seed": 5}
    with serving(literate.vlm(), name=NAME, methods="vcd", options=options, max_new_tokens=9) as server:
        usual = create(server, max_tokens=None).choices[0].message.content
        own = (
            create(server, extra={"methods": "none"}, max_tokens=9, temperature=1, seed=None).choices[0].message.content
        )
    assert usual == ask(methods="vcd", temperature=0, system="Be brief.", max_new_tokens=9).text
    assert own == ask(system="Be brief.", top_k=3, seed=5, max_new_tokens=9).text


def test_an_answer_ends_with_the_context():
    with serving(mm.wrap(*literate.build(max_position_embeddings=48)), name=NAME) as server:
        reply = create(server, extra={"ignore_eos": True}, max_tokens=None)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (48, "length")
        for length in (60, 6000):
            with pytest.raises(openai.BadRequestError, match="48 tokens") as raised:
                create(server, about(0, "x" * length))
            assert raised.value.code == "context_length_exceeded"


def test_metrics_count_what_was_served():
    with serving(literate.vlm(), name=NAME) as server:
        replies = [create(server, n=2), create(server, extra={"regex": "xyzxyz"})]
        server.http.post(CHAT, json={})
        assert server.metric("generation_tokens_total") == sum(reply.usage.completion_tokens for reply in replies)
        assert server.metric("request_success_total", model_name=NAME) == 3
        assert server.metric("request_success_total", finished_reason="stop") >= 1
        assert (
            server.metric("time_to_first_token_seconds_count") == server.metric("request_queue_time_seconds_count") == 3
        )
        assert (
            server.metric("spec_decode_num_draft_tokens_total")
            >= server.metric("spec_decode_num_accepted_tokens_total")
            >= 5
        )
        assert server.metric("request_errors_total", status="400") == 1
        assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "instructblip"])
def test_other_families(family):
    vlm = tiny.vlm(family)
    with serving(vlm, name=NAME) as server:
        served = create(server, extra={"methods": "vcd"}, temperature=0).choices[0].message.content
    assert served == vlm.ask(None, about(), methods="vcd", seed=0, max_new_tokens=20).text


def test_real_weights(smolvlm, photos):
    messages = with_url(data_url(open_image(photos[0]), "JPEG"), "Which room is this?")
    with serving(smolvlm, name=NAME, max_side=512) as server:
        chunks = stream(server, messages, temperature=0, max_tokens=8)
        with pytest.raises(openai.BadRequestError, match="<end_of_utterance>"):
            create(server, about(0, "Hi<end_of_utterance>"))
    assert text_of(chunks) == smolvlm.ask(None, messages, max_side=512, max_new_tokens=8).text

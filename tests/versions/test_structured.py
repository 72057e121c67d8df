"""llguidance, and a message to continue, which transformers renders."""

import re

from tests.support import literate, tiny


def test_a_schema_and_a_regex():
    schema = {"type": "object", "properties": {"tame": {"type": "boolean"}}, "required": ["tame"]}
    answer = literate.vlm().ask(tiny.picture(0), schema=schema, methods="vcd+ngram")
    assert answer.parsed in ({"tame": True}, {"tame": False}) and answer.stats.passes < 5
    assert re.fullmatch("[ a]{5}", literate.vlm().ask(tiny.picture(0), regex="[ a]{5}").text)


def test_a_message_to_continue():
    vlm = literate.vlm()
    prompt = vlm.prompt(None, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}])
    assert vlm.adapter.text(prompt.ids) == "u:Hi.a:It is"

"""From the options `schema`, `regex` and `choices` to a constraint."""

from typing import Any

from mmdecode.adapters.vision import VisionAdapter
from mmdecode.core.constraint import Constraint
from mmdecode.errors import require
from mmdecode.search.choices import Choices
from mmdecode.search.grammar import Grammar, vocabulary_of
from mmdecode.search.schemas import schema_text


def constraint_for(adapter: VisionAdapter, schema: Any, regex: Any, choices: Any) -> Constraint | None:
    given = [form for form in (schema, regex, choices) if form is not None]
    if not given:
        return None
    require(len(given) == 1, "Give only one of schema, regex and choices.")
    if choices is not None:
        return Choices(choices, adapter.tokenize, adapter.text)
    with adapter.processing:
        vocabulary = vocabulary_of(adapter.processor.tokenizer)
    return Grammar.of_regex(regex, vocabulary) if schema is None else Grammar.of_schema(schema_text(schema), vocabulary)

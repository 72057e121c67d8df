"""Records that are requests to a chat API: the lines of an OpenAI batch file, and Ollama's bodies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmdecode.errors import require
from mmdecode.records.fields import Record

_ENVELOPE = ("body", "method", "url")
_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "frequency_penalty", "presence_penalty")
_OPTIONS = {  # their names there, and in `ask`
    **{name: name for name in (*_SAME_NAME, "logit_bias", "repetition_penalty", "top_logprobs", "max_new_tokens")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"), "max_new_tokens"),
    "repeat_penalty": "repetition_penalty",
    "min_tokens": "min_new_tokens",
}
_IDLE = ("stream", "stream_options", "user", "metadata", "store", "service_tier", "keep_alive", "num_ctx", "model")
_NEUTRAL = {"n": 1, "logprobs": False, "raw": False, "think": False, "num_predict": -1, "tools": [], "format": ""}
_QUESTION = ("messages", "prompt", "images", "system")


@dataclass
class ApiRequest:
    fields: dict[str, Any]  # those that make the question, under their usual names
    read: tuple[str, ...]  # the record's fields that this accounts for
    options: dict[str, Any] = field(default_factory=dict)  # of `VLM.ask`
    left_out: list[str] = field(default_factory=list)
    is_batch_line: bool = False


def as_request(record: Record) -> ApiRequest | None:
    given = record.fields
    if isinstance(given.get("body"), Mapping) and ("custom_id" in given or "url" in given):
        return _from_batch(given, record.where)
    is_ollamas = "prompt" in given and ("images" in given or isinstance(given.get("options"), Mapping))
    if isinstance(given.get("model"), str) and ("messages" in given or is_ollamas):
        own = [name for name in given if name in (*_OPTIONS, *_IDLE, *_NEUTRAL, "response_format")]
        own += ["options"] if isinstance(given.get("options"), Mapping) else []
        request = ApiRequest({name: value for name, value in given.items() if name not in own}, tuple(own))
        _add_options(request, {name: given[name] for name in own}, record.where)
        return request
    return None


def _from_batch(line: Mapping[str, Any], where: str) -> ApiRequest:
    url, body = str(line.get("url") or "/chat/completions"), dict(line["body"])
    require(
        url.rstrip("/").endswith(("/chat/completions", "/responses")),
        f"{where}: only requests to /v1/chat/completions and /v1/responses are answered, not to {url!r:.60}.",
    )
    if "input" in body:
        given = body.pop("input")
        body["messages"] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if "instructions" in body:
        body["system"] = body.pop("instructions")
    require("messages" in body, f"{where}: the request's body has no messages.")
    fields = {name: value for name, value in line.items() if name not in _ENVELOPE}
    request = ApiRequest(
        fields | {name: body.pop(name) for name in _QUESTION if name in body}, _ENVELOPE, is_batch_line=True
    )
    _add_options(request, body, where)
    return request


def _add_options(request: ApiRequest, given: Mapping[str, Any], where: str, nested: bool = False) -> None:
    for name, value in given.items():
        if value is None or name in _IDLE or (name in _NEUTRAL and value == _NEUTRAL[name]):
            continue
        if name in ("options", "extra_body") and isinstance(value, Mapping) and not nested:
            _add_options(request, value, where, nested=True)
        elif name in _OPTIONS:
            is_valid = name in ("stop", "logit_bias") or isinstance(value, int if name == "seed" else int | float)
            require(is_valid, f"{where}: {name} must be a number, not {value!r:.40}.")
            request.options[_OPTIONS[name]] = value
        elif name == "logprobs":
            request.options.setdefault("top_logprobs", 0)
        elif name in ("response_format", "format") and (schema := _schema(name, value)) is not None:
            request.options |= {"schema": schema} if schema else {}
        else:
            request.left_out.append(str(name))


def _schema(name: str, value: Any) -> Any:
    """Empty for plain text, and `None` for what is not understood."""
    kind = value.get("type") if name == "response_format" and isinstance(value, Mapping) else value
    if kind in ("json", "json_object", "text"):
        return {} if kind == "text" else {"type": "object"}
    if kind == "json_schema" and isinstance(value, Mapping) and isinstance(value.get("json_schema"), Mapping):
        return value["json_schema"].get("schema")
    return value if name == "format" and isinstance(value, Mapping) else None

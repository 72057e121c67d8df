"""The bodies of requests. A field is used, or is known not to change the answer, or else is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mmdecode.server.errors import ApiError

MAX_CHOICES = 8  # `n`
MAX_BEAMS = 8
_MAX_VALUES = 200_000  # in a body. Parsed, a short one takes twenty times its size


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_url_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


def _as_top_k(top_k: int) -> int:
    return max(0, top_k)  # -1 is vLLM's word for no cut-off


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[tuple[str, ...]] = ()
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {}  # fields that are served only with one of these values

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > 100:
            raise ValueError("this has too many fields")
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.ignored and value not in cls.harmless.get(name, ())
        }

    @classmethod
    def read(cls, body: bytes) -> Self:
        if sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
            raise ApiError(413, f"The body has over {_MAX_VALUES:,} values.")
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        if first["type"] == "extra_forbidden":
            values = " or ".join(map(json.dumps, cls.harmless.get(str(param), ())))
            message = f"{param} is not supported by this server{f', except as {values}' if values else ''}."
            raise ApiError(400, message, param, "unsupported_parameter")
        raise ApiError(400, f"{param or 'The body'}: {first['msg'].removeprefix('Value error, ')}.", param)


class TextPart(Body):
    ignored = ("cache_control", "prompt_cache_breakpoint")

    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Body):
    ignored = TextPart.ignored

    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_as_url_object)]


class VideoUrl(Body):
    url: str


class VideoPart(Body):
    ignored = TextPart.ignored

    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, BeforeValidator(_as_url_object)]


Part = Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]


class Message(Body):
    ignored = ("name", "annotations", "parsed")  # clients send a reply back whole
    harmless: ClassVar = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], BeforeValidator(_as_parts), Field(max_length=1000)]


class JsonSchema(Body):
    ignored = ("name", "description", "strict")

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, needs the field json_schema")
        return self

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class Generation(Body):
    """What chats and pictures have in common."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1, le=10**6), AfterValidator(_as_top_k)] | None = None
    methods: Annotated[list[str] | None, BeforeValidator(_listed), Field(max_length=8)] = None


class ChatRequest(Generation):
    ignored = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prediction",
        "parallel_tool_calls",
    )
    harmless: ClassVar = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field(min_length=1, max_length=1000)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[str] | None, BeforeValidator(_listed), Field(max_length=16)] = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, float] | None = Field(None, max_length=1024)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # As in vLLM.
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    # As in `ask`.
    regex: str | None = None
    choices: list[str] | None = None
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
    max_side: int | None = Field(None, ge=16)
    frames: int | None = Field(None, ge=1)
    fps: float | None = Field(None, gt=0)
    whole_sentences: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        continues = self.messages[-1].role == "assistant"
        if self.continue_final_message is (not continues) or self.add_generation_prompt is continues:
            raise ValueError("a last message is continued if, and only if, it is the assistant's")
        return self


class ImageRequest(Generation):
    ignored = ("user",)
    harmless: ClassVar = {
        "response_format": ("b64_json",),
        "stream": (False,),
        "partial_images": (0,),
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "moderation": ("auto",),
        "size": ("auto",),
    }

    prompt: str = Field("", max_length=32_000)
    size: str | None = Field(None, pattern=r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$")
    output_format: Literal["png", "jpeg", "webp"] = "png"

    # As in `draw`.
    guidance: float | None = Field(None, ge=0, le=100)
    negative_prompt: str | None = Field(None, max_length=32_000)

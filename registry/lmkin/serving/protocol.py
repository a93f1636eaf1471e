"""OpenAI's requests. A parameter that is not here, or a value that cannot be honoured, is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 16
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_MESSAGES = 8192


class Refusal(Exception):
    """An answer in OpenAI's error shape."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"only text parts can be read, and this one is {kind!r:.40}")
    return "".join(part["text"] for part in content)


def _listed(value: Any) -> Any:
    """One stop string, one text or one list of token ids, as a list of such."""
    is_ids = isinstance(value, list) and value and type(value[0]) is int
    return [value] if is_ids or isinstance(value, str) else value


class _CalledFunction(BaseModel):
    """Clients send back what they have added to a call, so more fields are allowed."""

    name: str
    arguments: str


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: list[Any] = Field([], max_length=0, exclude=True)

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class _Function(_Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _TextFormat(_Strict):
    type: Literal["text"]


class Body(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}

    user: str | None = None
    """This and its like below are labels, which ask for nothing."""

    @model_validator(mode="after")
    def _has_one_limit(self) -> "Body":
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    response_format: _TextFormat | None = None
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def template_options(self) -> dict[str, Any]:
        named = self.model_dump(include={"enable_thinking", "reasoning_effort"}, exclude_none=True)
        return self.chat_template_kwargs | named


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_listed)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in fault["loc"]).lstrip(".")
    param = str(fault["loc"][0])[:60] if fault["loc"] else "max_tokens"
    if fault["type"] == "extra_forbidden":
        raise Refusal(400, f"The parameter {path} is not supported.", param=param, code="unsupported_parameter")
    cause = fault["msg"].removeprefix("Value error, ")
    raise Refusal(400, f"{path or param} cannot be honoured: {cause[0].lower()}{cause[1:]}.", param=param)

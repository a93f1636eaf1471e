"""What every protocol is made of. A parameter that no body lists, or a value that cannot be honoured, is refused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import to_json

from lmkin.generation.model import TextModel
from lmkin.generation.options import SAMPLING_OPTIONS
from lmkin.generation.request import Progress, Reply, Request

Json = dict[str, Any]

MAX_BODY_BYTES = 8 * 2**20
MAX_VALUES = 2**18
MAX_ITEMS = 8192
MAX_TOOLS = 1024
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_BIASES = 2**14
_MAX_FIELDS = 100

TEXT_ONLY = "this server reads only text, and no images, audio or files"
NO_HOSTED_TOOLS = "this server takes only functions that the client runs, and has no hosted tools"
NOTHING_STORED = "this server stores nothing, so send the whole conversation each time"


class Refusal(Exception):
    """Each protocol gives it a shape of its own."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    hints: ClassVar[Sequence[str]] = ()
    """Fields that cannot change a reply. They are passed over, as nulls are, and as `cache_control` is anywhere."""

    @model_validator(mode="before")
    @classmethod
    def _without_hints(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        idle = [name for name in ("cache_control", *cls.hints) if name in given and name not in cls.model_fields]
        return {key: value for key, value in given.items() if value is not None and key not in idle}


class Echoed(Strict):
    """A piece of the conversation so far, which clients send back with fields of their own."""

    model_config = ConfigDict(extra="ignore")


class Text(Echoed):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Item = TypeVar("_Item")
# A fault in every item of a list would cost far more to report than the list did to send.
Many = Annotated[list[_Item], Field(max_length=MAX_ITEMS, fail_fast=True)]


def by_type(kinds: Mapping[str, type[Strict]], why_no_other: str, default: str | None = None) -> PlainValidator:
    """Reads an object as the class that its `type` names."""

    def read(given: Any) -> Strict:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        if not isinstance(kind := given.get("type") or default, str):
            raise ValueError("it needs a type")
        if kind not in kinds:
            raise ValueError(f"its type is {kind[:60]!r}, but {why_no_other}")
        return kinds[kind].model_validate(given)

    return PlainValidator(read)


def refused(why: str) -> PlainValidator:
    """For a parameter that is known, so that its refusal can name the way out."""

    def read(given: Any) -> None:
        if given:
            raise ValueError(why)

    return PlainValidator(read)


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_stops(given: Any) -> Any:
    stops = [given] if isinstance(given, str) else given
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > MAX_BIASES:
        raise ValueError(f"it names more than {MAX_BIASES:,} tokens")
    return given


Content = Annotated[Many[_Item], BeforeValidator(_as_parts)]
"""A text, or a list of parts."""
Texts = Content[
    Annotated[Text, by_type(dict.fromkeys(("text", "input_text", "output_text", "refusal"), Text), TEXT_ONLY)]
]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_as_stops),
]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class Body(Strict):
    """The parameters that every protocol takes, also where its maker lacks them."""

    hints: ClassVar[Sequence[str]] = (
        *("metadata", "service_tier", "verbosity", "prediction", "keep_alive"),
        *("prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
    )
    max_values: ClassVar[int] = MAX_VALUES
    names: ClassVar[Mapping[str, str]] = {}
    """The protocol's own for the fields of a `Request`."""

    model: str | None = None
    stream: bool = False
    store: Annotated[None, refused(NOTHING_STORED)] = None
    num_ctx: int = Field(1, ge=1)

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_few_biases),
    ] = {}

    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""

    def requests(self, model: TextModel) -> list[Request]:
        """One for each prompt. `orders.answers` adds the sampling options and the owner."""
        raise NotImplementedError

    @property
    def choices_each(self) -> int:
        return 1

    @property
    def labels(self) -> list[str]:
        """Whose request it says it is."""
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]

    @property
    def options(self) -> Json:
        options = self.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True)
        options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if penalty := self.either("repetition_penalty", "repeat_penalty"):
            options["repetition_penalty"] = penalty
        return options | {"top_k": 0} if self.top_k == -1 else options

    def either(self, name: str, other_name: str) -> Any:
        given = {getattr(self, name), getattr(self, other_name)} - {None}
        if len(given) > 1:
            raise Refusal(400, f"{name} and {other_name} differ. Give one.", param=name)
        return next(iter(given), None)


class Responder:
    """The replies to one body, whole or as server-sent events. Its errors are in OpenAI's shape."""

    slow = False
    """Its events take too long to make on the event loop."""

    def __init__(self, body: Any, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        self._body, self._name, self._replies = body, name, replies

    def whole(self) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterable[bytes]:
        return ()

    def events(self, index: int, progress: Progress) -> Iterable[bytes]:
        raise NotImplementedError

    def closing(self) -> Iterable[bytes]:
        raise NotImplementedError

    def sign_of_life(self) -> bytes:
        """Clients and proxies give up on a silent stream, and a long prompt takes minutes."""
        return b": waiting\n\n"

    def failure(self, refusal: Refusal) -> Iterator[bytes]:
        yield event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def as_json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def event(data: Json) -> bytes:
    """Named after its type, if it has one. Some clients end a line wherever Unicode does."""
    line = as_json(data)
    for character in "" if line.isascii() else "\x85\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return (b"event: %s\n" % data["type"].encode() if "type" in data else b"") + b"data: %s\n\n" % line

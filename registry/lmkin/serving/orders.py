"""From a protocol's body to the pipeline's answers, or to the reason why it cannot be served."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, AliasPath, Field, model_validator

from lmkin.errors import LmkinError
from lmkin.generation.model import TextModel
from lmkin.generation.options import with_seed_moved
from lmkin.generation.pipeline import Answer
from lmkin.generation.prompts import prompt_for, prompt_ids
from lmkin.generation.request import Request, RequestError
from lmkin.serving.protocol import MAX_TOOLS, Body, Json, Name, Refusal, Strict, Text
from lmkin.serving.reading import read_arguments
from lmkin.text.encoding import dialect_of, reply_format
from lmkin.text.reply_parts import begun_in, stage
from lmkin.text.template import template_variables

MAX_COUNTED_TOKENS = 2**18


def answers(body: Body, model: TextModel, key: str) -> list[Answer]:
    """`key` is the API key that came with the body."""
    if body.num_ctx > model.context_length:
        raise Refusal(400, f"num_ctx is more than this model's {model.context_length:,} tokens.", param="num_ctx")
    owner, options = hashlib.sha256(json.dumps([key, *body.labels]).encode()).hexdigest(), body.options
    with _refusing(body.names):
        requests = [replace(request, options=options, owner=owner) for request in body.requests(model)]
        return [answer for request in requests for answer in choices(model, request, body.choices_each)]


def choices(model: TextModel, request: Request, count: int) -> list[Answer]:
    """Answers that differ in their seeds."""
    prompt, seeded = prompt_for(model, request), (with_seed_moved(request.options, i) for i in range(count))
    return [Answer(model, replace(request, options=options), prompt) for options in seeded]


def count_tokens(body: Body, model: TextModel) -> int:
    """Also beyond the context, since a client asks in order to learn how much it must leave out."""
    limit = max(MAX_COUNTED_TOKENS, model.context_length)
    with _refusing(body.names):
        count = len(prompt_ids(replace(model, context_length=limit), body.requests(model)[0]))
    if count > limit:
        raise Refusal(400, f"The prompt has more than {limit:,} tokens.", code="context_length_exceeded")
    return count


@contextmanager
def _refusing(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        code = "context_length_exceeded" if error.too_long else None
        raise Refusal(400, str(error), param=names.get(error.about, error.about) or None, code=code) from None
    except LmkinError as error:
        raise Refusal(400, str(error)) from None


class Function(Strict):
    hints: ClassVar[Sequence[str]] = ("type", "defer_loading", "allowed_callers", "output_schema")

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def as_tool(self) -> Json:
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        stated = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": stated | {"strict": self.strict}}


class OutputFormat(Strict):
    hints: ClassVar[Sequence[str]] = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    given_schema: Json | None = Field(
        default=None, validation_alias=AliasChoices("schema", AliasPath("json_schema", "schema"))
    )

    @model_validator(mode="before")
    @classmethod
    def _is_wrapped(cls, given: Any) -> Any:
        """Or else the refusal would say that `json_schema` is not supported."""
        match given:
            case {"json_schema": {"schema": _} | None}:
                pass
            case {"json_schema": _}:
                raise ValueError('its json_schema must look like {"name": "...", "schema": {...}}')
        return given

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.given_schema is None:
            raise ValueError("it needs a schema")
        return self

    @property
    def schema_(self) -> Json | None:
        """A schema is always enforced, strict or not."""
        if self.type == "text":
            return None
        return {"type": "object"} if self.given_schema is None else self.given_schema


def call_of(call_id: str | None, name: str, arguments: Any) -> Json:
    """As an assistant's message holds it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def joined(parts: Iterable[Text]) -> str:
    return "\n".join(part.text for part in parts)


def as_turns(pieces: Iterable[Json]) -> list[Json]:
    """Where a protocol sends a turn in pieces, those of one role in a row are one message. A result stays its own."""
    turns: list[Json] = []
    for role, group in groupby(pieces, lambda piece: piece["role"]):
        row = list(group)
        texts = {key: "\n".join(one[key] for one in row if one.get(key)) for key in ("content", "reasoning_content")}
        fields = texts | {"tool_calls": [piece["call"] for piece in row if "call" in piece]}
        turn = {"role": role, "content": ""} | {key: value for key, value in fields.items() if value}
        turns += row if role == "tool" else [turn]
    return turns


class ConversationBody(Body):
    names: ClassVar[Mapping[str, str]] = {"template_options": "chat_template_kwargs", "must_call": "tool_choice"}

    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None

    def request_for(
        self,
        model: TextModel,
        messages: Sequence[Json],
        functions: Sequence[Function],
        *,
        tool_choice: str,
        chosen: Sequence[str] | None,
        thinks: bool | None = None,
        effort: str | None,
        **fields: Any,
    ) -> Request:
        """`tool_choice` is `auto`, `none` or `required`, among the `chosen` functions or else among all."""
        about = self.names.get("messages", "messages")
        if not model.tokenizer.chat_template:
            raise Refusal(400, "This model has no chat template. Give it a prompt at /v1/completions.", param=about)
        if not messages:
            raise Refusal(400, f"There is no text in {about}.", param=about)
        calls = (call for message in messages for call in message.get("tool_calls", ()))
        read_arguments([call["function"] for call in calls], about)
        tools, must_call = _tools(functions, tool_choice, chosen)
        options = dict(self.chat_template_kwargs)
        asked = (self.enable_thinking, thinks, options.pop("enable_thinking", None))
        thinks = next((one for one in asked if one is not None), None)
        effort = next(filter(None, (effort, options.pop("reasoning_effort", None))), None)
        options = _reasoning_options(model, bool(tools), thinks, effort) | options
        return Request(messages=messages, tools=tools, must_call=must_call, template_options=options, **fields)


def _tools(functions: Sequence[Function], choice: str, chosen: Sequence[str] | None) -> tuple[list[Json], list[str]]:
    """Those that the model is shown, and the names of those of which it must call one."""
    offered = {function.name: function for function in functions}
    if len(functions) > MAX_TOOLS:
        raise Refusal(400, f"There may be at most {MAX_TOOLS:,} tools.", param="tools")
    for function in functions:
        if offered[function.name] != function:
            raise Refusal(400, f"Two tools have the name {function.name!r}.", param="tools")
    allowed = dict.fromkeys(offered if chosen is None else chosen)
    for name in allowed.keys() - offered:
        raise Refusal(400, f"tool_choice names {name!r}, which is not among the tools.", param="tool_choice")
    if choice != "required":
        return [function.as_tool() for name, function in offered.items() if name in allowed and choice == "auto"], []
    if not allowed:
        raise Refusal(400, "tool_choice asks for a call, but there is no tool to call.", param="tool_choice")
    return [function.as_tool() for function in offered.values()], [*allowed]


def _reasoning_options(model: TextModel, with_tools: bool, thinks: Any, effort: Any) -> Json:
    """The template's own variables for what is asked. To a model that does not reason, both are mere hints."""
    if thinks is None and effort is None:
        return {}
    dialect = dialect_of(model.tokenizer, with_tools=with_tools)
    read, form = template_variables(dialect.template), reply_format(model.tokenizer)
    has_levels = "reasoning_effort" in read
    # Many a template knows how to write reasoning, though its model never does.
    opening = begun_in(form, dialect.probe({"role": "user", "content": "Hello"}, prompt=True))
    reasons = form.reasoning and (dialect.switches or has_levels or stage(form, opening) == "reasoning")
    if thinks is None:
        thinks = effort not in ("none", "minimal")
    options = dict.fromkeys(read & {"enable_thinking", *dialect.switches}, thinks)
    if has_levels and effort is not None:
        options["reasoning_effort"] = effort
    if reasons and not thinks and not options:
        raise RequestError("This model's reasoning cannot be turned off. Leave that parameter out.", "thinks")
    if reasons and thinks and effort == "low" and not has_levels:
        raise RequestError("This model reasons as long as it needs, and has no low effort. Leave it out.", "effort")
    return options

"""OpenAI's `/v1/responses`, without stored state."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lmkin.generation.model import TextModel
from lmkin.generation.request import Reply, Request
from lmkin.serving.blocks import Block, BlockResponder
from lmkin.serving.orders import ConversationBody, Function, OutputFormat, as_turns, call_of, joined
from lmkin.serving.protocol import (
    NO_HOSTED_TOOLS,
    NOTHING_STORED,
    Echoed,
    Json,
    Many,
    Name,
    Refusal,
    Strict,
    Text,
    Texts,
    by_type,
    event,
    refused,
)
from lmkin.text.reply_parts import ToolCall

_NO_LOGPROBS = "ask /v1/chat/completions for log-probabilities"
_NO_HOSTED_TOOLS = f'{NO_HOSTED_TOOLS}. For Codex, set web_search = "disabled" in its config.toml'
_ECHOED = (
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
    *("temperature", "top_p", "truncation", "metadata"),
)
_TEXTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _Message(Echoed):
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class _Reasoning(Echoed):
    content: Many[Text] = []
    summary: Many[Text] = []


class _Named(Echoed):
    name: Name
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """What the model calls it, since templates know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class _Call(_Named):
    call_id: str
    arguments: str


class _Result(Echoed):
    call_id: str | None = None
    output: Texts


_ITEMS = {"message": _Message, "reasoning": _Reasoning, "function_call": _Call, "function_call_output": _Result}
_Item = Annotated[
    Echoed, by_type(_ITEMS, f"{NOTHING_STORED}, as messages, reasoning and calls of functions", "message")
]


class _Namespace(Strict):
    type: str
    name: Name
    description: str = ""
    tools: Many[Annotated[Function, by_type({"function": Function}, NO_HOSTED_TOOLS)]]


class _ToolChoice(Strict):
    type: Literal["function", "allowed_tools"] = "allowed_tools"
    mode: Literal["auto", "none", "required"]
    tools: Many[_Named] | None = None


def _as_choice(given: Any) -> Any:
    if not isinstance(given, dict):
        return {"mode": given}
    return given if "mode" in given else {"type": given.get("type"), "mode": "required", "tools": [given]}


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _TextOptions(Strict):
    hints: ClassVar[Sequence[str]] = ("verbosity",)

    format: OutputFormat = OutputFormat(type="text")


class _ReasoningOptions(Strict):
    hints: ClassVar[Sequence[str]] = ("summary", "generate_summary", "context")

    effort: str | None = None


class ResponsesBody(ConversationBody):
    hints: ClassVar[Sequence[str]] = (*ConversationBody.hints, "client_metadata", "stream_options", "max_tool_calls")
    names: ClassVar[Mapping[str, str]] = {
        **ConversationBody.names,
        "messages": "input",
        "json_schema": "text.format",
        "effort": "reasoning",
        "thinks": "reasoning",
    }

    # These come first, since a request that uses them may lack an input.
    previous_response_id: Annotated[None, refused(NOTHING_STORED)] = None
    conversation: Annotated[None, refused(NOTHING_STORED)] = None
    background: Annotated[None, refused(NOTHING_STORED)] = None
    prompt: Annotated[None, refused(NOTHING_STORED)] = None
    top_logprobs: Annotated[None, refused(_NO_LOGPROBS)] = None

    input: Annotated[Many[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[Annotated[Strict, by_type({"function": Function, "namespace": _Namespace}, _NO_HOSTED_TOOLS)]] = []
    tool_choice: Annotated[_ToolChoice, BeforeValidator(_as_choice)] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Many[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    """A prompt that is too long is refused either way."""
    _echo: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keeping_echo(cls, given: Json, read: Callable[[Json], Self]) -> Self:
        body = read(given)
        body._echo = {name: given[name] for name in _ECHOED if given.get(name) is not None}
        return body

    @property
    def echo(self) -> Json:
        """A response repeats how it was asked for."""
        return {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": False} | self._echo

    def requests(self, model: TextModel) -> list[Request]:
        if "message.output_text.logprobs" in self.include:
            raise Refusal(400, f"include cannot be honoured: {_NO_LOGPROBS}.", param="include")
        choice = self.tool_choice
        request = self.request_for(
            model,
            as_turns(self._pieces()),
            [function.model_copy(update={"name": named.full_name}) for named, function in self.functions()],
            tool_choice=choice.mode,
            chosen=None if choice.tools is None else [tool.full_name for tool in choice.tools],
            effort=self.reasoning.effort,
            one_call=choice.type == "function" or not self.parallel_tool_calls,
            json_schema=self.text.format.schema_,
            max_tokens=self.max_output_tokens,
        )
        return [request]

    def functions(self) -> Iterator[tuple[_Named, Function]]:
        for tool in self.tools:
            if isinstance(tool, Function):
                yield _Named(name=tool.name), tool
            elif isinstance(tool, _Namespace):
                for place, function in enumerate(tool.tools):
                    # What is said of a namespace is said once, with its first function.
                    about = "\n".join(filter(None, ["" if place else tool.description, function.description]))
                    yield (
                        _Named(name=function.name, namespace=tool.name),
                        function.model_copy(update={"description": about}),
                    )

    def _pieces(self) -> Iterator[Json]:
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        for item in self.input:
            if isinstance(item, _Message):
                yield {"role": "system" if item.role == "developer" else item.role, "content": joined(item.content)}
            elif isinstance(item, _Call):
                yield {"role": "assistant", "call": call_of(item.call_id, item.full_name, item.arguments)}
            elif isinstance(item, _Result):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
            elif isinstance(item, _Reasoning) and (reasoning := joined(item.content or item.summary)):
                yield {"role": "assistant", "reasoning_content": reasoning}


class ResponsesResponder(BlockResponder):
    _body: ResponsesBody

    def __init__(self, body: ResponsesBody, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        super().__init__(body, name, model, replies)
        self._created, self._numbers = int(time.time()), count()
        self._called = {named.full_name: named.model_dump(exclude_defaults=True) for named, _ in body.functions()}
        self._output: list[Json] = []

    def opening(self) -> Iterator[bytes]:
        yield self._event({"type": "response.created", "response": self._response("in_progress")})
        yield self.sign_of_life()

    def sign_of_life(self) -> bytes:
        """Codex counts only events."""
        return self._event({"type": "response.in_progress", "response": self._response("in_progress")})

    def closing(self) -> Iterator[bytes]:
        response = self._summary()
        yield self._event({"type": f"response.{response['status']}", "response": response})

    def failure(self, refusal: Refusal) -> Iterator[bytes]:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        yield self._event({"type": "response.failed", "response": self._response("failed") | {"error": error}})
        yield self._event({"type": "error", **error, "param": refusal.param, **self.error(refusal)})

    def _event(self, data: Json) -> bytes:
        return event(data | {"sequence_number": next(self._numbers)})

    def _summary(self) -> Json:
        reply = self._reply
        prompt, written = len(reply.prompt_ids), len(reply.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.reused, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": prompt + written,
        }
        ending = {"incomplete_details": {"reason": "max_output_tokens"}} if reply.cut_short else {}
        return self._response("incomplete" if reply.cut_short else "completed") | {"usage": usage} | ending

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._body.echo,
        }

    def _item(self, block: Block, status: str) -> Json:
        """With no content while it is in progress."""
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            called = self._called.get(block.name, {"name": block.name})
            return item | {"type": "function_call", "call_id": f"call_{block.id}", **called, "arguments": block.text}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        yield _text_event(block, "delta") | {"delta": text}

    def _closed(self, block: Block, *, last: bool) -> Iterator[Json]:
        if block.kind == "call":
            is_whole = ToolCall(block.name, block.text) in self._reply.parts.calls
            yield _text_event(block, "done") | {"name": block.name, "arguments": block.text}
        else:
            is_whole = not (last and self._reply.cut_short)
            yield _text_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        self._output.append(self._item(block, "completed" if is_whole else "incomplete"))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._output[-1]}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    part = {"type": _TEXTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _text_event(block: Block, stage: str) -> Json:
    data = {"type": f"response.{_TEXTS[block.kind]}.{stage}", **_place(block)}
    return data | {"logprobs": []} if block.kind == "text" else data

"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasPath, BeforeValidator, Field, model_validator

from lmkin.generation.model import TextModel
from lmkin.generation.request import Progress, Request, message_fields, new_call_id
from lmkin.serving.orders import ConversationBody, Function, call_of
from lmkin.serving.protocol import NO_HOSTED_TOOLS, Echoed, Json, Many, Name, Refusal, Strict, Texts, by_type, refused
from lmkin.serving.protocols.choices import MAX_ALTERNATIVES, ChoicesBody, ChoicesResponder
from lmkin.text.reply_parts import CallPiece


class _Call(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    name: Name = Field(validation_alias=AliasPath("function", "name"))
    arguments: str | Json = Field(validation_alias=AliasPath("function", "arguments"))


class _Message(Strict):
    hints: ClassVar[Sequence[str]] = ("id", "annotations", "parsed", "provider_specific_fields", "reasoning_details")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Texts | None = None
    refusal: str = ""
    name: str | None = None
    tool_calls: Many[_Call] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and makes no calls")
        return self

    def for_template(self) -> Json:
        message = self.model_dump(exclude={"content", "refusal", "tool_calls"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "".join(part.text for part in self.content or ()) or self.refusal
        calls = [call_of(call.id, call.name, call.arguments) for call in self.tool_calls]
        return message | {"tool_calls": calls} if calls else message


class _Tool(Strict):
    type: str
    function: Function


class _Named(Echoed):
    name: str = Field(validation_alias=AliasPath("function", "name"))


class _ToolChoice(Strict):
    mode: Literal["auto", "none", "required"]
    tools: Many[_Named] | None = None
    just_once: bool = False


def _as_choice(given: Any) -> Any:
    if not isinstance(given, dict):
        return {"mode": given}
    return given.get("allowed_tools") or {"mode": "required", "tools": [given], "just_once": True}


class ChatBody(ChoicesBody, ConversationBody):
    names: ClassVar[Mapping[str, str]] = {
        **ConversationBody.names,
        "json_schema": "response_format",
        "effort": "reasoning_effort",
        "thinks": "enable_thinking",
    }

    messages: Many[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: Many[Annotated[_Tool, by_type({"function": _Tool}, NO_HOSTED_TOOLS)]] = []
    tool_choice: Annotated[_ToolChoice, BeforeValidator(_as_choice)] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    functions: Annotated[None, refused("send them as tools")] = None
    reasoning_effort: str | None = None
    modalities: Many[Literal["text"]] = []

    def requests(self, model: TextModel) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        choice = self.tool_choice
        request = self.request_for(
            model,
            [message.for_template() for message in self.messages],
            [tool.function for tool in self.tools],
            tool_choice=choice.mode,
            chosen=None if choice.tools is None else [tool.name for tool in choice.tools],
            effort=self.reasoning_effort,
            one_call=choice.just_once or not self.parallel_tool_calls,
            json_schema=self.response_format.schema_,
            max_tokens=self.token_limit,
            stops=self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [request]


class ChatResponder(ChoicesResponder):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def opening(self) -> Iterator[bytes]:
        for index in range(len(self._replies)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        message = message_fields(progress.parts)
        if "reasoning_content" in message:  # Clients are divided over its name.
            message["reasoning"] = message["reasoning_content"]
        if whole:
            message = {"role": "assistant", "content": None if progress.parts.calls else "", "refusal": None} | message
        else:
            message.pop("tool_calls", None)
            if progress.parts.call_pieces:
                message["tool_calls"] = [*map(_call_delta, progress.parts.call_pieces)]
        scored = [
            self._token(token, score.logprob) | {"top_logprobs": [self._token(*other) for other in score.likeliest]}
            for token, score in progress.scores
        ]
        logprobs = {"content": scored, "refusal": None} if self._body.logprobs else None
        body = "message" if whole else "delta"
        return {"index": index, body: message, "logprobs": logprobs, "finish_reason": progress.finish}


def _call_delta(piece: CallPiece) -> Json:
    if piece.name:
        return {"index": piece.index, **call_of(new_call_id(), piece.name, piece.arguments)}
    return {"index": piece.index, "function": {"arguments": piece.arguments}}

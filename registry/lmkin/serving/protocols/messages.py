"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, Field

from lmkin.generation.model import TextModel
from lmkin.generation.request import Request
from lmkin.serving.blocks import Block, BlockResponder
from lmkin.serving.orders import ConversationBody, Function, OutputFormat, as_turns, call_of, joined
from lmkin.serving.protocol import (
    NO_HOSTED_TOOLS,
    NOTHING_STORED,
    TEXT_ONLY,
    Content,
    Echoed,
    Json,
    Many,
    Name,
    Refusal,
    Stops,
    Strict,
    Text,
    Texts,
    as_json,
    by_type,
    event,
    refused,
)

# Claude Code's first system block is for the vendor's accounts. It differs between requests, and would spoil the cache.
_BILLING = "x-anthropic-billing-header:"
# Reasoning that the client does not want to see travels in the signature, so that it still comes back as history.
_SIGNATURE = "lmkin:"
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class _Tool(Function):
    hints: ClassVar[Sequence[str]] = (*Function.hints, "eager_input_streaming")

    parameters: Json = Field(alias="input_schema")
    input_examples: Many[Json] = []
    defer_loading: bool = False
    """The model is shown it only once the conversation refers to it."""

    def as_tool(self) -> Json:
        tool = super().as_tool()
        if self.input_examples:
            examples = f"Examples of its input: {as_json(self.input_examples).decode()}"
            tool["function"]["description"] = "\n".join(filter(None, [self.description, examples]))
        return tool


_AnyTool = Annotated[_Tool, by_type({"custom": _Tool}, NO_HOSTED_TOOLS, "custom")]


class _Thinking(Echoed):
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        return self.thinking or self.signature.partition(_SIGNATURE)[2]


class _Use(Echoed):
    id: str
    name: Name
    input: Json


class _Reference(Text):
    text: str = Field(alias="tool_name")


class _Result(Echoed):
    tool_use_id: str
    content: Content[Annotated[Text, by_type({"text": Text, "tool_reference": _Reference}, TEXT_ONLY)]] = []
    is_error: bool = False


class _ToolChange(Echoed):
    type: str
    name: str = Field(validation_alias=AliasChoices(AliasPath("tool", "name"), AliasPath("tool", "definition", "name")))
    definition: _AnyTool | None = Field(None, validation_alias=AliasPath("tool", "definition"))


_BLOCKS = {
    "text": Text,
    "thinking": _Thinking,
    "redacted_thinking": _Thinking,
    "tool_use": _Use,
    "tool_result": _Result,
    "tool_addition": _ToolChange,
    "tool_removal": _ToolChange,
}


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: Content[Annotated[Echoed, by_type(_BLOCKS, f"{TEXT_ONLY}, and has no hosted tools")]]


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = ""


class _OutputOptions(Strict):
    effort: str | None = None
    format: OutputFormat | None = None


class _IdleEdit(Strict):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextOptions(Strict):
    edits: Many[_IdleEdit] = []


class _Metadata(Echoed):
    user_id: str = ""


class MessagesBody(ConversationBody):
    hints: ClassVar[Sequence[str]] = (*ConversationBody.hints, "speed", "inference_geo", "diagnostics")
    names: ClassVar[Mapping[str, str]] = {
        **ConversationBody.names,
        "json_schema": "output_config.format",
        "effort": "output_config.effort",
        "thinks": "thinking",
        "reasoning_budget": "thinking.budget_tokens",
    }

    messages: Many[_Message] = Field(min_length=1)
    system: Texts = []
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = []
    tools: Many[_AnyTool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: OutputFormat | None = None
    context_management: _ContextOptions | None = None
    metadata: _Metadata = _Metadata()
    thread: Annotated[None, refused(NOTHING_STORED)] = None

    @property
    def labels(self) -> list[str]:
        return [*super().labels, self.metadata.user_id] if self.metadata.user_id else super().labels

    def requests(self, model: TextModel) -> list[Request]:
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        request = self.request_for(
            model,
            as_turns(self._pieces()),
            self._functions(),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            chosen=[choice.name] if choice.type == "tool" else None,
            thinks=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            one_call=choice.type == "tool" or choice.disable_parallel_tool_use,
            json_schema=shape.schema_ if shape else None,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
        )
        return [request]

    def _pieces(self) -> Iterator[Json]:
        if system := joined(part for part in self.system if not part.text.startswith(_BILLING)):
            yield {"role": "system", "content": system}
        for message in self.messages:
            for block in sorted(message.content, key=lambda block: not isinstance(block, _Result)):
                if isinstance(block, Text):
                    yield {"role": message.role, "content": block.text}
                elif isinstance(block, _Result):
                    content = "Error: " * block.is_error + joined(block.content)
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
                elif isinstance(block, _Use):
                    yield {"role": "assistant", "call": call_of(block.id, block.name, block.input)}
                elif isinstance(block, _Thinking) and block.text:
                    yield {"role": "assistant", "reasoning_content": block.text}

    def _functions(self) -> list[_Tool]:
        """Those that are on offer by the conversation's end."""
        tools, shown = list(self.tools), {self.tool_choice.name: True}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, _Result):
                shown |= {part.text: True for part in block.content if isinstance(part, _Reference)}
            elif isinstance(block, _ToolChange):
                shown[block.name] = block.type == "tool_addition"
                if block.definition:
                    tools = [*(tool for tool in tools if tool.name != block.name), block.definition]
        return [tool for tool in tools if shown.get(tool.name, not tool.defer_loading)]


class MessagesResponder(BlockResponder):
    _body: MessagesBody

    def opening(self) -> Iterator[bytes]:
        usage = {"input_tokens": len(self._reply.prompt_ids), "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        yield event({"type": "message_start", "message": message})

    def sign_of_life(self) -> bytes:
        return event({"type": "ping"})

    def closing(self) -> Iterator[bytes]:
        yield event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield event({"type": "message_stop"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        # By these words Claude Code knows that it must shorten the conversation.
        message = f"prompt is too long. {refusal}" if refusal.code == "context_length_exceeded" else str(refusal)
        error: Json = {"type": _ERRORS.get(refusal.status, "invalid_request_error"), "message": message}
        if refusal.param == "thread":  # By this code the client's tool runner knows to go on without one.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def _summary(self) -> Json:
        return self._message([*map(self._content, self._blocks)]) | self._ending() | {"usage": self._usage()}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": content,
        }

    def _ending(self) -> Json:
        reply = self._reply
        reason = {"tool_calls": "tool_use", "length": "max_tokens"}.get(reply.finish or "")
        if reason or reply.stop_string is None:
            return {"stop_reason": reason or "end_turn", "stop_sequence": None}
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "input_tokens": len(reply.prompt_ids) - reply.reused,
            "cache_read_input_tokens": reply.reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }

    @property
    def _hides_reasoning(self) -> bool:
        return self._body.thinking is not None and self._body.thinking.display == "omitted"

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_reasoning else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": _SIGNATURE + hidden if block.text else ""}
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": json.loads(block.text or "{}"),
        }

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif not self._hides_reasoning:
            yield _delta(block, type="thinking_delta", thinking=text)

    def _closed(self, block: Block, *, last: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}

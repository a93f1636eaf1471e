"""How one chat template wants tools, calls and reasoning, found by trying, and messages put that way.

Callers give messages in OpenAI's shape. Nothing here knows a family.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from lmkin.errors import UsageError
from lmkin.text.template import Span, render_template

Message = Mapping[str, Any]

THINK_TAGS = ("<think>", "</think>")
_RESULT_TAGS = ("<tool_response>", "</tool_response>")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NO_PLACE = (
    "The model's chat template has no place for {}. Write them into the messages' text, or use a model that was made "
    "for tools."
)

_USER = {"role": "user", "content": "QuestionProbe"}
_REPLY = {"role": "assistant", "content": "AnswerProbe"}
_THOUGHT = {**_REPLY, "reasoning_content": "ThoughtProbe"}
_CALL_ID = "probe0001"
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "name_probe", "arguments": {"key": "ValueProbe"}}}
_RESULT = {"role": "tool", "content": "ResultProbe", "tool_call_id": _CALL_ID, "name": "name_probe"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "name_probe", "description": "ToolProbe", "parameters": _SCHEMA}}]


@dataclass(frozen=True)
class CallStyle:
    arguments_as_text: bool = False
    no_content: str | None = ""
    """What a message that only calls has as its content."""
    in_metadata: bool = False
    """A call is a reply of its own, with the name as its `metadata`. Its result has the role `observation`."""


_CALL_STYLES = (
    CallStyle(),
    CallStyle(no_content=None),
    CallStyle(arguments_as_text=True),
    CallStyle(arguments_as_text=True, no_content=None),
    CallStyle(in_metadata=True),
)


class Dialect:
    def __init__(self, template: str, special_tokens: Mapping[str, Any]) -> None:
        self.template, self._special_tokens = template, special_tokens

    def render(self, messages: Sequence[Message], prompt: bool = False, **variables: Any) -> tuple[str, list[Span]]:
        given = {**self._special_tokens, **variables, "messages": messages, "add_generation_prompt": prompt}
        return render_template(self.template, given)

    def probe(self, *messages: Message, **variables: Any) -> str:
        """The text, which is empty if the template refuses."""
        try:
            return self.render(messages, **variables)[0]
        except UsageError:
            return ""

    @cached_property
    def marks_replies(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.template) is not None

    @cached_property
    def marks_only_last_reply(self) -> bool:
        """As where everything before the reply is a prompt that sees itself."""
        try:
            return self.marks_replies and len(self.render([_USER, _REPLY] * 2)[1]) == 1
        except UsageError:
            return False

    @cached_property
    def space_before_reply(self) -> str:
        """White space that the model writes, since the prompt lacks it, but that the template does not mark."""
        try:
            (text, spans), prompt = self.render([_USER, _REPLY]), self.render([_USER], True)[0]
        except UsageError:
            return ""
        between = text[len(prompt) : spans[0][0]] if spans and text.startswith(prompt) else ""
        return between if between.isspace() else ""

    @cached_property
    def takes_reasoning(self) -> bool:
        return "ThoughtProbe" in self.probe(_USER, _THOUGHT)

    @cached_property
    def keeps_reasoning(self) -> Literal["always", "until a user speaks", "in the last reply"]:
        """How long a reply's reasoning stays in what the model sees."""
        thought = _THOUGHT if self.takes_reasoning else _inline_reasoning(_THOUGHT)
        if "ThoughtProbe" in self.probe(_USER, thought, _USER, _REPLY):
            return "always"
        calls = self._calls({**thought, "tool_calls": [_CALL]}, self.call_style) if self.call_style else []
        in_turn = calls and "ThoughtProbe" in self.probe(_USER, *calls, _RESULT, _REPLY, tools=_TOOLS)
        return "until a user speaks" if in_turn else "in the last reply"

    def moves_context(self, messages: Sequence[Message], tools: Sequence[Any] | None) -> bool:
        """Whether the system prompt or the tools go with the last question, so that every reply sees another past."""
        return (bool(messages) and messages[0].get("role") == "system" and self._moves_system) or (
            bool(tools) and self._moves_tools
        )

    @cached_property
    def _moves_system(self) -> bool:
        return self._opening_changes({"role": "system", "content": "SystemProbe"})

    @cached_property
    def _moves_tools(self) -> bool:
        return self._opening_changes(tools=_TOOLS)

    def _opening_changes(self, *system: Message, **variables: Any) -> bool:
        turns = [_USER, _REPLY, {"role": "user", "content": "Again"}]
        texts = (self.probe(*system, *turns[:count], prompt=True, **variables) for count in (1, 3))
        return len({text.partition(_USER["content"])[0] for text in texts if text}) > 1

    def leaves_out(self, role: str) -> bool:
        """Some templates pass over a role that they do not know."""
        message = {"role": role, "content": "RoleProbe"}
        text = self.probe(*([message, _USER] if role == "system" else [_USER, _REPLY, message]))
        return bool(text) and "RoleProbe" not in text

    @cached_property
    def shows_names(self) -> bool:
        return "NameProbe" in self.probe({**_USER, "name": "NameProbe"})

    @cached_property
    def call_style(self) -> CallStyle | None:
        for style in _CALL_STYLES:
            text = self.probe(_USER, *self._calls({"role": "assistant", "content": "", "tool_calls": [_CALL]}, style))
            # Given the wrong type, a template prints Python's spelling of the arguments, or quotes their JSON.
            if "name_probe" in text and "ValueProbe" in text and "{'key'" not in text and '\\"key' not in text:
                return style
        return None

    @cached_property
    def _place_of_tools(self) -> Literal["variable", "system"] | None:
        if "ToolProbe" in self.probe(_USER, tools=_TOOLS):
            return "variable"
        return (
            "system" if "ToolProbe" in self.probe({"role": "system", "content": "", "tools": _TOOLS}, _USER) else None
        )

    def adapt(
        self, messages: Sequence[Message], tools: Sequence[Any] | None
    ) -> tuple[list[tuple[int, dict[str, Any]]], Sequence[Any] | None]:
        """What to give the template: messages, each beside the index of the one that it came from, and tools."""
        adapted = [(index, new) for index, message in enumerate(messages) for new in self._message(message)]
        if adapted and adapted[0][1].get("tools") and not self._reads_tools_of_messages:
            tools = [*(tools or ()), *map(as_tool, adapted[0][1].pop("tools"))]
        if tools and self._place_of_tools is None:
            raise UsageError(_NO_PLACE.format("tool definitions"))
        if tools and self._place_of_tools == "system":
            if not adapted or adapted[0][1]["role"] != "system":
                adapted.insert(0, (0, {"role": "system", "content": ""}))
            adapted[0][1]["tools"], tools = tools, None
        if any("tool_calls" in message for _, message in adapted):
            _link_results([message for _, message in adapted], keep_ids=self._takes_any_id)
        return adapted, tools or None

    @cached_property
    def _reads_tools_of_messages(self) -> bool:
        return "ToolProbe" in self.probe({"role": "system", "content": "Hello", "tools": _TOOLS}, _USER)

    @cached_property
    def _takes_any_id(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [{**_CALL, "id": "call_of_another_length"}]}
        return bool(self.probe(_USER, *self._calls(call, self.call_style or CallStyle())))

    @cached_property
    def _reads_metadata(self) -> bool:
        return "name_probe" in self.probe(_USER, {**_REPLY, "metadata": "name_probe"})

    def _message(self, given: Message) -> list[dict[str, Any]]:
        # Templates ask whether a key is there, not whether it has a value.
        message = {"content": ""} | {key: value for key, value in given.items() if value not in (None, [])}
        if message.get("role") == "tool":
            return self._results(message)
        if message.get("role") != "assistant":
            return [message]
        message = self._reasoning(message)
        if message.get("metadata") and not self._reads_metadata:
            call = {"name": message.pop("metadata"), "arguments": message["content"]}
            message |= {"content": "", "tool_calls": [call]}
        if "tool_calls" not in message:
            return [message]
        if self.call_style is None:
            raise UsageError(_NO_PLACE.format("tool calls"))
        return self._calls(message, self.call_style)

    def _reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        reasoning = next(filter(None, [message.pop(key, None) for key in REASONING_KEYS]), None)
        if reasoning is not None:
            message["reasoning_content"] = reasoning
            return message if self.takes_reasoning else _inline_reasoning(message)
        if isinstance(content := message["content"], str) and THINK_TAGS[1] in content and self.takes_reasoning:
            thought, _, answer = content.partition(THINK_TAGS[1])
            thought = thought.lstrip().removeprefix(THINK_TAGS[0]).strip("\n")
            return message | {"reasoning_content": thought, "content": answer.lstrip("\n")}
        return message

    def _results(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.call_style and self.call_style.in_metadata:
            return [message | {"role": "observation"}]
        if not self._shows_results:
            raise UsageError(_NO_PLACE.format("tool results"))
        # Some files wrap each result as the template is going to.
        (opening, closing), content = _RESULT_TAGS, str(message["content"]).strip()
        if opening in self.template and content.startswith(opening) and content.endswith(closing):
            parts = re.split(rf"{closing}\s*{opening}", content[len(opening) : -len(closing)])
            return [message | {"content": part.strip("\n")} for part in parts]
        return [message]

    @cached_property
    def _shows_results(self) -> bool:
        calls = (
            self._calls({**_REPLY, "content": "", "tool_calls": [_CALL]}, self.call_style) if self.call_style else []
        )
        return "ResultProbe" in self.probe(_USER, *(calls or [_REPLY]), _RESULT)

    @staticmethod
    def _calls(message: Message, style: CallStyle) -> list[dict[str, Any]]:
        calls = [as_call(call) for call in message["tool_calls"]]
        if style.arguments_as_text or style.in_metadata:
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if not style.in_metadata:
            return [{**message, "content": message["content"] or style.no_content, "tool_calls": calls}]
        said = [{key: value for key, value in message.items() if key != "tool_calls"}] if message["content"] else []
        functions = (call["function"] for call in calls)
        return said + [{"role": "assistant", "metadata": one["name"], "content": one["arguments"]} for one in functions]


def as_tool(tool: Any) -> Any:
    """A definition in OpenAI's shape, from a bare function or Anthropic's."""
    if not isinstance(tool, Mapping) or "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": renamed}


def as_call(call: Any) -> dict[str, Any]:
    """A call in OpenAI's shape, but with its arguments as an object."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise UsageError("a tool call needs a 'name' and its 'arguments'")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    arguments = _parse_arguments(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise UsageError(f"the arguments of the call to {function['name'][:60]!r} are not a JSON object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_arguments(text: str) -> Any:
    """JSON, or a Python call with keywords in a code fence, as some models write."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        call = ast.parse(text.strip().removeprefix("```python").removesuffix("```").strip(), mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return None


def _inline_reasoning(message: Message) -> dict[str, Any]:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    thought = str(message["reasoning_content"]).strip("\n")
    return rest | {"content": f"{THINK_TAGS[0]}\n{thought}\n{THINK_TAGS[1]}\n\n{message['content']}"}


def _link_results(messages: list[dict[str, Any]], *, keep_ids: bool) -> None:
    """Some templates insist on an id of nine characters for each call, and on that id and the name in its result."""
    waiting: dict[str, dict[str, Any]] = {}
    number = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = {}
            for call in message["tool_calls"]:
                number += 1
                given = str(call.setdefault("id", f"call{number:05}"))
                if not keep_ids and len(given) != len(_CALL_ID):
                    call["id"] = f"call{number:05}"
                waiting[given] = call
        elif message.get("role") == "tool" and waiting:
            answered = waiting.pop(str(message.get("tool_call_id", next(iter(waiting)))), None)
            if answered is not None:
                message["tool_call_id"] = answered["id"]
                message.setdefault("name", answered["function"]["name"])

"""How one chat template wants tools, calls and reasoning, found by trying, and messages put that way.

Callers give messages in OpenAI's shape. Nothing here knows a family.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from lmkin.errors import UsageError
from lmkin.text import turns
from lmkin.text.formats import THINK_TAGS
from lmkin.text.template import Span, render_template
from lmkin.text.thoughts import inline_reasoning, split_reasoning, tags_in
from lmkin.text.tool_messages import as_call, as_shown, as_tool, check_json, link_results

Message = Mapping[str, Any]

_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_SWITCHES = ("enable_thinking", "thinking", "enable_reasoning", "reasoning", "think")
_NO_PLACE = (
    "The model's chat template has no place for {}. Write them into the messages' text, or use a model that was made "
    "for tools."
)

_USER = {"role": "user", "content": "QuestionProbe"}
_SYSTEM = {"role": "system", "content": "SystemProbe"}
_REPLY = {"role": "assistant", "content": "AnswerProbe"}
_THOUGHT = {**_REPLY, "reasoning_content": "ThoughtProbe"}
_CALL_ID = "probe0001"
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "name_probe", "arguments": {"key": "ValueProbe"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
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
    def __init__(self, template: str, special_tokens: Mapping[str, Any], tags: tuple[str, str] | None = None) -> None:
        self.template, self.special_tokens = template, special_tokens
        self.tags = tags or tags_in(template)
        """Those of reasoning that a plugin states or the template mentions, for a template that does not write any."""
        self._shown: dict[tuple[str, ...], bool] = {}

    def render(self, messages: Sequence[Message], prompt: bool = False, **variables: Any) -> tuple[str, list[Span]]:
        given = {**self.special_tokens, **variables, "messages": messages, "add_generation_prompt": prompt}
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
        """Some templates write it only before a call, or only with their switch on."""
        on: dict[str, Any] = dict.fromkeys(self.switches, True)
        if "ThoughtProbe" in self.probe(_USER, _THOUGHT, **on):
            return True
        mentions = re.search("reasoning|thinking", self.template) and self.call_style
        return bool(mentions) and "ThoughtProbe" in self._with_calls({**_THOUGHT, **_CALLING}, **on)

    @cached_property
    def switches(self) -> list[str]:
        """The template's variables that turn reasoning on and off."""
        named = (name for name in _SWITCHES if re.search(rf"\b{name}\b", self.template))
        return [
            name for name in named if len({self.probe(_USER, prompt=True, **{name: on}) for on in (True, False)}) > 1
        ]

    @cached_property
    def _needs_reasoning(self) -> bool:
        return not self.probe(_USER, _REPLY) and bool(self.probe(_USER, {**_REPLY, "reasoning_content": ""}))

    def moves_context(self, messages: Sequence[Message], tools: Sequence[Any] | None) -> bool:
        """Whether the system prompt or the tools go with the last question, so that every reply sees another past."""
        return (bool(messages) and messages[0].get("role") == "system" and self._moves_system) or (
            bool(tools) and self._moves_tools
        )

    @cached_property
    def _moves_system(self) -> bool:
        return self._opening_changes(_SYSTEM)

    @cached_property
    def _moves_tools(self) -> bool:
        return self._opening_changes(tools=_TOOLS)

    def _opening_changes(self, *system: Message, **variables: Any) -> bool:
        messages = [_USER, _REPLY, {"role": "user", "content": "Again"}]
        texts = (self.probe(*system, *messages[:count], prompt=True, **variables) for count in (1, 3))
        return len({text.partition(_USER["content"])[0] for text in texts if text}) > 1

    def _leaves_out(self, role: str) -> bool:
        """Some templates pass over a role that they do not know."""
        text = self.probe(_USER, _REPLY, {"role": role, "content": "RoleProbe"})
        return bool(text) and "RoleProbe" not in text

    def shows_all(self, *roles: str) -> bool:
        """Whether a prompt with these roles is accepted, and has every message. `call` is a reply with a call."""
        if roles not in self._shown:
            messages: list[Message] = []
            for place, role in enumerate(roles):
                given = {**(_RESULT if role == "tool" else {}), "role": role, "content": f"Probe{place}"}
                new = _CALLING if role == "call" else given
                messages += self._message(new) if new["role"] == "assistant" or role == "tool" else [new]
            text = self.probe(*messages, prompt=True)
            self._shown[roles] = all(f"Probe{place}" in text for place, role in enumerate(roles) if role != "call")
        return self._shown[roles]

    @cached_property
    def shows_names(self) -> bool:
        return "NameProbe" in self.probe({**_USER, "name": "NameProbe"})

    @cached_property
    def call_style(self) -> CallStyle | None:
        texts = {style: self._with_calls(_CALLING, style=style) for style in _CALL_STYLES}
        # Given the wrong type, a template prints Python's spelling of the arguments, or quotes their JSON.
        fitting = [
            style
            for style, text in texts.items()
            if "name_probe" in text and "ValueProbe" in text and "{'key'" not in text and '\\"key' not in text
        ]
        # Given the wrong lack of content, it prints `None`, or an empty turn.
        return min(fitting, key=lambda s: (s.in_metadata, s.arguments_as_text, len(texts[s])), default=None)

    @cached_property
    def takes_several_calls(self) -> bool:
        other = {"id": "probe0002", "function": {"name": "other_probe", "arguments": {}}}
        text = self._with_calls({**_CALLING, "tool_calls": [_CALL, other]})
        return "name_probe" in text and "other_probe" in text

    @cached_property
    def _takes_text_with_calls(self) -> bool:
        return "name_probe" in self._with_calls({**_CALLING, **_REPLY})

    @cached_property
    def _takes_all_with_calls(self) -> bool:
        return "name_probe" in self._with_calls({**_CALLING, **_THOUGHT})

    def _with_calls(self, message: Message, *later: Message, style: CallStyle | None = None, **variables: Any) -> str:
        """What follows the question."""
        message = {"reasoning_content": "", **message} if self._needs_reasoning else message
        calls = self._calls(message, style or self.call_style or CallStyle())
        tools = _TOOLS if self._place_of_tools == "variable" else None
        return self.probe(_USER, *calls, *later, tools=tools, **variables).partition(_USER["content"])[2]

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
        check_json(tools, "the tools' definitions")
        given = list(enumerate(messages))
        if any(len(message.get("tool_calls") or ()) > 1 for message in messages) and not self.takes_several_calls:
            given = turns.one_call_at_a_time(given)
        adapted = [(index, new) for index, message in given for new in self._message(message)]
        if adapted and adapted[0][1].get("tools") and not self._reads_tools_of_messages:
            tools = [*(tools or ()), *map(as_tool, adapted[0][1].pop("tools"))]
        tools = [*map(as_shown, tools or ())]
        if tools and self._place_of_tools is None:
            raise UsageError(_NO_PLACE.format("tool definitions"))
        adapted = turns.in_accepted_order(adapted, self.shows_all)
        if tools and self._place_of_tools == "system":
            if not adapted or adapted[0][1]["role"] != "system":
                adapted.insert(0, (0, {"role": "system", "content": ""}))
            adapted[0][1]["tools"], tools = tools, None
        if any("tool_calls" in message for _, message in adapted):
            link_results([message for _, message in adapted], keep_ids=self._takes_any_id)
        return adapted, tools or None

    @cached_property
    def _reads_tools_of_messages(self) -> bool:
        return "ToolProbe" in self.probe({"role": "system", "content": "Hello", "tools": _TOOLS}, _USER)

    @cached_property
    def _takes_any_id(self) -> bool:
        return bool(self._with_calls({**_CALLING, "tool_calls": [{**_CALL, "id": "call_of_another_length"}]}))

    @cached_property
    def _reads_metadata(self) -> bool:
        return "name_probe" in self.probe(_USER, {**_REPLY, "metadata": "name_probe"})

    def _message(self, given: Message) -> list[dict[str, Any]]:
        # Templates ask whether a key is there, not whether it has a value.
        message = {"content": ""} | {key: value for key, value in given.items() if value not in (None, [])}
        if message.get("role") == "tool":
            return self._results(message)
        if (role := message.get("role")) != "assistant":
            if isinstance(role, str) and role not in ("system", "user") and self._leaves_out(role):
                raise UsageError(f"The model's chat template leaves out {role!r} messages. Give them another role.")
            return [message]
        message = self._reasoning(message)
        if message.get("metadata") and not self._reads_metadata:
            call = {"name": message.pop("metadata"), "arguments": message["content"]}
            message |= {"content": "", "tool_calls": [call]}
        if "tool_calls" not in message:
            return [message]
        if self.call_style is None:
            raise UsageError(_NO_PLACE.format("tool calls"))
        if message["content"] and not self._takes_text_with_calls:
            message["content"] = ""  # As in the many templates that pass over it.
        elif message["content"] and message.get("reasoning_content") and not self._takes_all_with_calls:
            message |= {"content": "", "reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}"}
        return self._calls(message, self.call_style)

    def _reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        reasoning, bare = split_reasoning(message, self.tags or THINK_TAGS)
        if reasoning is None:
            return bare | {"reasoning_content": ""} if self._needs_reasoning else bare
        if self.takes_reasoning:
            return bare | {"reasoning_content": reasoning}
        is_inline = bare["content"] != message["content"]
        return message if is_inline else inline_reasoning(bare | {"reasoning_content": reasoning}, self.tags)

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
        text = self._with_calls(_CALLING, _RESULT) if self.call_style else self.probe(_USER, _REPLY, _RESULT)
        return "ResultProbe" in text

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

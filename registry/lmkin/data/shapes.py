"""Records of every common shape, as conversations or plain text."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from lmkin.data.messages import Message, add_message, is_blank, plain, reply, text_of, tools_of
from lmkin.data.records import BadRecord, fields_of, parse_cell
from lmkin.text.tool_messages import as_tool

SHAPES = "messages, conversations, instruction and output, prompt and completion, query and response, or text"

_LISTS = ("messages", "conversations", "conversation")
# These name text as often as a list, so they count only in a record that has no other shape.
_RARE_LISTS = ("dialog", "dialogue", "turns", "chat")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_RARE_PAIRS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("user", "bot"), ("src", "tgt"))
_PAIR_NAMES = {name for pair in _PAIRS for name in pair}
_QUESTIONS = tuple(dict.fromkeys(ask for ask, _ in _PAIRS))
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_OPTIONS = "chat_template_kwargs"
_REPLY_FIELDS = ("reasoning_content", "tool_calls", "function_call")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "response_rejected")
KNOWN_FIELDS = frozenset({*_LISTS, *_PAIR_NAMES, *_CONTEXTS, *_SYSTEMS, *_TOOLS, *_REPLY_FIELDS, "history", "text"})

PREFERENCE_ADVICE = (
    "That is preference data, and `lmkin tune` teaches every reply that it gets. Keep only the good replies, or "
    "train on both kinds with TRL, as examples/dpo.py does"
)


@dataclass(frozen=True)
class Example:
    """A conversation, or else plain text."""

    messages: tuple[Message, ...] = ()
    text: str = ""
    tools: tuple[Any, ...] = field(default=(), hash=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Variables of the chat template."""
    line: int = field(default=0, compare=False)
    unit: str = field(default="line", compare=False)

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


def is_header(names: Set[str], *, needs_reply: bool = True) -> bool:
    single = (*_LISTS, "text", *_REJECTED, *(() if needs_reply else _QUESTIONS))
    return not names.isdisjoint(single) or any(names >= set(pair) for pair in (*_PAIRS, *_RARE_PAIRS))


class Reading:
    """One record. It keeps track of the fields that nothing has used."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._record = record
        # A table has every column in every row, so an empty field counts as an absent one.
        self._fields = {name: value for name, value in record.items() if not is_blank(value) and value != "[]"}
        self._fields |= {name: "[]" for name in _PAIR_NAMES if record.get(name) == "[]"}
        self.unused = set(record) - KNOWN_FIELDS - {_OPTIONS, ""}
        self.unused_in_messages: set[str] = set()
        for name in KNOWN_FIELDS & self._fields.keys():
            if isinstance(problem := self._fields[name], BadRecord):
                raise problem

    def example(self) -> Example:
        fields = self._fields
        if rejected := next((name for name in _REJECTED if name in fields), None):
            raise BadRecord(f"{rejected!r} holds a reply not to give. {PREFERENCE_ADVICE}")
        messages = self._conversation()
        if messages is None:
            if "text" in fields and fields.keys().isdisjoint(_PAIR_NAMES):
                return Example(text=text_of(fields["text"], "text"))
            raise BadRecord(self._what_is_missing())
        if [message.role for message in messages] == ["text"]:
            return Example(text=messages[0].content)
        _refuse_empty(messages)
        replies = [place for place, message in enumerate(messages) if message.role == "assistant" and message.trained]
        if not replies:
            raise BadRecord("no assistant message to learn from")
        # What follows the last reply teaches nothing.
        return self._with_tools(messages[: replies[-1] + 1])

    def prompt(self) -> Example:
        """The conversation without its last reply, which need not be there."""
        fields = self._fields
        for question, answer in _PAIRS:
            if isinstance(fields.get(question), str) and _is_answer_key(fields.get(answer)):
                del fields[answer]
        messages = self._conversation()
        if messages is None:
            ask = next((name for name in (*_QUESTIONS, "text") if name in fields), None)
            if ask is None:
                raise BadRecord(self._what_is_missing(*((name,) for name in _QUESTIONS)))
            messages = self._with_system(self._question(fields, ask))
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if not any(message.role == "user" for message in messages):
            raise BadRecord("no user message to reply to")
        _refuse_empty(messages)
        return self._with_tools(messages)

    def _conversation(self) -> list[Message] | None:
        fields = self._fields
        readings = {name: self._messages(fields[name], name) for name in _LISTS if name in fields}
        pairs = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
        for ask, answer in pairs:
            # Beside an instruction, `input` is its context and not the question.
            if ask != "input" or len(pairs) == 1:
                readings[f"{ask} and {answer}"] = self._exchange(ask, answer)
        if not pairs:
            self.unused.update(fields.keys() & _REPLY_FIELDS)
        if not readings and "text" not in fields:
            readings = self._rare_reading()
        if not readings:
            return None
        first, *others = map(self._with_system, readings.values())
        if any(_up_to_last_reply(other) != _up_to_last_reply(first) for other in others):
            raise BadRecord(f"two different conversations, in {' and in '.join(readings)}; keep one")
        return first

    def _rare_reading(self) -> dict[str, list[Message]]:
        for name in _RARE_LISTS:
            if isinstance(self._fields.get(name), list):
                self.unused.discard(name)
                return {name: self._messages(self._fields[name], name)}
        for ask, answer in _RARE_PAIRS:
            if self._fields.keys() >= {ask, answer}:
                self.unused -= {ask, answer}
                return {ask: self._exchange(ask, answer)}
        return {}

    def _exchange(self, ask: str, answer: str) -> list[Message]:
        questions, answers = self._fields[ask], self._fields[answer]
        if _is_list_of_texts(questions) and _is_list_of_texts(answers):
            if len(questions) != len(answers):
                raise BadRecord(f"{ask!r} has {len(questions)} items, and {answer!r} has {len(answers)}")
            return self._messages([list(pair) for pair in zip(questions, answers, strict=True)], ask)
        context = self._question(self._fields, ask)
        if isinstance(answers, list):
            return context + self._messages(answers, answer)
        return [*context, reply(answers, answer, {name: self._fields.get(name) for name in _REPLY_FIELDS})]

    def _question(self, fields: dict[str, Any], ask: str) -> list[Message]:
        if isinstance(fields[ask], list):
            return [replace(m, trained=m.role != "assistant") for m in self._messages(fields[ask], ask)]
        parts = [ask, *(name for name in _CONTEXTS if name in fields and name != ask)]
        question = "\n\n".join(text_of(fields[name], name) for name in parts)
        return [*self._messages(fields.get("history", []), "history"), Message("user", question)]

    def _messages(self, value: Any, name: str) -> list[Message]:
        items = parse_cell(value) if isinstance(value, str) else value
        if not isinstance(items, list):
            raise BadRecord(f"{name!r} must be a list")
        messages: list[Message] = []
        for item in items:
            if isinstance(item, list) and len(item) == 2:
                messages += [Message("user", text_of(item[0], name)), Message("assistant", text_of(item[1], name))]
                continue
            fields = fields_of(item) if isinstance(item, dict) else {}
            if fields.keys().isdisjoint(("role", "from")):
                messages += self._pair(fields, name, is_alone=len(items) == 1)
            else:
                add_message(messages, fields)
            self.unused_in_messages.update(key for key, left in fields.items() if not is_blank(left))
        return messages

    def _pair(self, fields: dict[str, Any], name: str, *, is_alone: bool) -> list[Message]:
        pair = next((pair for pair in (*_PAIRS, *_RARE_PAIRS) if fields.keys() >= set(pair)), None)
        if pair is None:
            raise BadRecord(
                f"{name!r} must hold messages with 'role' and 'content' or with 'from' and 'value', or pairs of a "
                "question and its answer"
            )
        ask, answer = pair
        system = [Message("system", text_of(fields.pop(n), n)) for n in _SYSTEMS if not is_blank(fields.get(n))]
        if is_alone and pair == ("input", "output") and not system and is_blank(fields[ask]):
            return [Message("text", text_of(fields.pop(answer), answer))]  # XTuner's way to write plain text.
        parts = [ask, *(part for part in _CONTEXTS if part != ask and not is_blank(fields.get(part)))]
        question = "\n\n".join(text_of(fields.pop(part), part) for part in parts)
        return [*system, Message("user", question), reply(fields.pop(answer), answer, fields)]

    def _with_system(self, given: list[Message]) -> list[Message]:
        messages: list[Message] = []
        for message in given:
            # Lists of pairs may repeat the system prompt in each.
            if message.role != "system" or not (message.is_empty or messages[:1] == [message]):
                messages.append(message)
        for name in _SYSTEMS:
            if name in self._fields and messages:
                system = Message("system", text_of(self._fields[name], name))
                if messages[0].role != "system":
                    messages.insert(0, system)
                elif messages[0].content != system.content:
                    raise BadRecord(f"{name!r} and the first message give two different system prompts; keep one")
        return messages

    def _with_tools(self, messages: list[Message]) -> Example:
        fields = self._fields
        tools = tuple(as_tool(tool) for name in _TOOLS if name in fields for tool in tools_of(fields[name], name))
        options = fields.get(_OPTIONS, {})
        options = parse_cell(options) if isinstance(options, str) else options
        if not isinstance(options, dict):
            raise BadRecord(f"{_OPTIONS!r} must be an object")
        return Example(tuple(messages), tools=tools, options=plain(options, _OPTIONS) if options else {})

    def _what_is_missing(self, *more_shapes: tuple[str, ...]) -> str:
        for shape in [*((name,) for name in _LISTS), *_PAIRS, *_RARE_PAIRS, *more_shapes, ("text",)]:
            empty = [name for name in shape if name not in self._fields]
            if empty and self._record.keys() >= set(shape):
                return f"{empty[0]!r} is empty"
        for pair in _PAIRS:
            for present, absent in (pair, pair[::-1]):
                if present in self._fields:
                    return f"{present!r} has no {absent!r} beside it"
        if empty := [name for name in self._record if name in _PAIR_NAMES or name in _RARE_LISTS]:
            return f"{empty[0]!r} is empty" if empty[0] not in self._fields else f"{empty[0]!r} must be a list"
        found = ", ".join(map(repr, list(self._record)[:8])) or "no fields"
        return f"expected {SHAPES}; found {found}. --columns THEIRS=OURS gives fields these names"


def _is_answer_key(value: Any) -> bool:
    """What test sets have in place of a reply: a truth value, the accepted answers, or an object that holds them."""
    if isinstance(value, list):
        return not any(isinstance(item, dict | list) for item in value)
    return isinstance(value, bool | dict)


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _up_to_last_reply(messages: list[Message]) -> list[Message]:
    return messages[: max((place + 1 for place, m in enumerate(messages) if m.role == "assistant"), default=0)]


def _refuse_empty(messages: list[Message]) -> None:
    for number, message in enumerate(messages, 1):
        if message.is_empty:
            raise BadRecord(f"message {number} ({message.role}) is empty")

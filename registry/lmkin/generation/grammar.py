"""What a request demands of its reply, as a grammar of the reply's text in the model's own format."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lmkin.errors import UsageError
from lmkin.generation.argument_grammar import Arguments, first_mark
from lmkin.generation.lark import ANY_TEXT, Lark, one_of, quoted, spelled
from lmkin.generation.request import Request, RequestError
from lmkin.generation.schemas import Schema, check_size
from lmkin.text.formats import ARGUMENTS, ID, NAME, SLOTS, CallFormat, ReplyFormat, units

LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)

_BYTES = LLTokenizer("byte")
_SPACE = '(" " | "\\n"){0,2}'
_ANY_SPACE = r"/\s*/"
_ID = "/[A-Za-z0-9_-]{1,32}/?"
_COUNT = "/0|[1-9][0-9]{0,3}/"
_SLOT = re.compile(f"({'|'.join(SLOTS)})")
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# llguidance's complaints that do not name their keyword.
_BLAMED = {
    "Unsatisfiable": "",
    "range": "'minimum' or 'maximum'",
    "multiple": "'multipleOf'",
    "(?i)regex|lookaround|fuel": "'pattern'",
    "too large|too big|stack level": "'allOf' or 'anyOf'",
}


def reply_grammar(request: Request, form: ReplyFormat, stage: str) -> str:
    """`stage` is how far the prompt has begun the reply. Raises `RequestError`."""
    return _Grammar(request, form, stage).text()


def json_grammar(schema: Any) -> str:
    prepared = Schema(schema)
    return Lark().text(prepared.as_rule(prepared.root))


def complaint(error: str) -> str:
    """llguidance's error, without the grammar that it quotes."""
    cause = re.split(r"\n\s*\d+ \||<non-verbose", error.rpartition("failed to compile JSON schema: ")[2])[0]
    cause = " ".join(re.sub(r"(?m)^\s*\^+$|\. Enable 'coerce_one_of'.*", "", cause).split())
    cause = cause if len(cause) < 240 else f"{cause[:100]} ... {cause[-120:]}"
    if "symbols.len()" in cause:
        return "The schema has more 'properties' and alternatives than can be enforced."
    if "oneOf" in cause:
        return "The schema's 'oneOf' cannot be enforced, since a value might fit two of its parts. Use 'anyOf'."
    blamed = next((f"'s {keyword}" * bool(keyword) for sign, keyword in _BLAMED.items() if re.search(sign, cause)), "")
    return f"The schema{blamed} cannot be enforced: {cause.rstrip('.')}."


class _Grammar:
    def __init__(self, request: Request, form: ReplyFormat, stage: str) -> None:
        self._request, self._form, self._stage, self._lark = request, form, stage, Lark()
        self._next_calls: dict[str, str] = {}
        functions = request.functions
        if unknown := [name for name in request.must_call if name not in functions]:
            raise RequestError(f"The tool {unknown[0]!r:.80} must be called, but is not among the tools.", "must_call")
        if functions and form.calls is None:
            raise RequestError(form.refusal or "It is not known how this model writes calls.", "tools")
        functions = {name: functions[name] for name in request.must_call or functions}
        with _blaming("tools"):
            check_size([function.get("parameters") for function in functions.values()])
        self._arguments = {name: self._arguments_of(function) for name, function in functions.items()}

    def text(self) -> str:
        is_free = not self._request.is_bound
        reply = self._lark.rule(self._free_reply() if is_free else self._bound_reply())
        if self._form.reasoning is None or self._stage not in ("start", "reasoning"):
            return self._lark.text(reply)
        opener, closer = (text.strip() for text in self._form.reasoning)
        mark = first_mark(closer, self._form.controls) or closer
        thought = f"{self._until(mark)} {spelled(closer[len(mark) :])} {'' if is_free else _SPACE} {reply}"
        thought = one_of([thought, ANY_TEXT]) if is_free else thought
        if self._stage == "reasoning":
            return self._lark.text(thought)
        opening = self._until(opener, _ANY_SPACE) if is_free else None
        return self._lark.text(f"{opening or f'{_SPACE} {spelled(opener)}'} {thought} | {reply}")

    def _bound_reply(self) -> str:
        options, calls = [], self._form.calls
        if calls and self._arguments:
            lead = calls.after_text if self._stage == "answer" and self._form.has_channels else None
            first = (calls.opening if lead is None else lead) + calls.call
            options.append(self._calls(calls, first.lstrip(), self._arguments))
        if not self._request.must_call:
            opener, closer = self._form.answers[0]
            with _blaming("json_schema"):
                schema = Schema(self._request.json_schema)
                _check(Lark().text(rule := schema.as_rule(schema.root)))
            opener = "" if self._stage == "answer" else opener.lstrip()
            options.append(f"{spelled(opener)} {self._lark.rule(rule)} {spelled(closer.rstrip())}")
        return f"{_SPACE} {one_of(options)}"

    def _free_reply(self) -> str:
        """Any text, until it has begun a call."""
        form, options = self._form, [ANY_TEXT + "?"]
        assert form.calls is not None
        elsewhere = "".join(text for pair in (form.reasoning or (), *form.answers) for text in pair)
        alike = [one for one in (form.calls, *form.variants) if one.style == form.calls.style]
        leads = ((lead, one) for one in alike for lead in (one.opening, one.after_text) if lead is not None)
        for text, calls in {(lead + one.call).lstrip(): one for lead, one in leads}.items():
            mark = first_mark(text, form.controls)
            if mark and mark not in elsewhere:
                options.append(f"{self._until(mark)} {self._calls(calls, text[len(mark) :], self._arguments)}")
                continue
            # With no mark of its own, only a tool's name tells a call from an answer that looks like one.
            head, _, rest = text.partition(NAME)
            marks = one_of([r"/\s/", *map(quoted, sorted(form.controls))])
            before = ANY_TEXT if form.has_channels else f"{marks}*"
            words = (f"{_ID if word == ID else quoted(word)} {_ANY_SPACE}" for word in filter(str.strip, units(head)))
            before, close = f"{before} {' '.join(words)}", "" if rest.startswith(SLOTS) else rest[:1]
            for name, arguments in self._arguments.items():
                begun = self._until(name + close, before)
                options.append(f"{begun} {self._calls(calls, rest[len(close) :], {name: arguments})}")
        return one_of(options)

    def _until(self, text: str, before: str = ANY_TEXT) -> str:
        """Once this has come, any free text that it began as is over."""
        return self._lark.rule(f"{before} {quoted(text)}", kind="lazy")

    def _calls(self, calls: CallFormat, first: str, names: Mapping[str, str]) -> str:
        """`first` is what is left to write of the first call, which is to one of `names`."""
        closing = spelled(calls.closing.rstrip())
        if calls.separator is None or self._request.one_call:
            return f"{self._call(first, names)} {closing}"
        if (later := calls.separator + calls.call) not in self._next_calls:
            self._next_calls[later] = self._call(later, self._arguments)
        # A model that writes white space before it stops must not be forced into another call.
        return f"{self._call(first, names)} {self._next_calls[later]}* {closing} {_SPACE}"

    def _call(self, text: str, names: Mapping[str, str]) -> str:
        pieces = _SLOT.split(text)

        def to(name: str) -> str:
            slots = {NAME: spelled(name), ID: _ID, ARGUMENTS: names[name]}
            return " ".join(
                _COUNT if piece == ID and before.rstrip().endswith('":') else slots.get(piece) or spelled(piece)
                for before, piece in pairwise(["", *pieces])
            )

        return self._lark.rule(one_of(map(to, names)))

    def _arguments_of(self, function: Mapping[str, Any]) -> str:
        """A tool that is not strict is held to its parameters too, if it can be."""
        parameters = function.get("parameters") or _NO_ARGUMENTS
        if parameters in ({"type": "object", "properties": {}}, {"type": "object", "properties": {}, "required": []}):
            parameters = _NO_ARGUMENTS
        if function.get("strict"):
            with _blaming("tools", f"In the tool {function['name']!r:.80}: "):
                return self._compiled(parameters)
        with suppress(UsageError):
            return self._compiled(parameters)
        return self._compiled(_ANY_ARGUMENTS)

    def _compiled(self, parameters: Any) -> str:
        assert self._form.calls is not None
        schema, trial = Schema(parameters), Lark()
        _check(trial.text(Arguments(trial, schema, self._form.calls, self._form.controls).grammar()))
        arguments = Arguments(self._lark, schema, self._form.calls, self._form.controls).grammar()
        return self._lark.rule(arguments, kind="capture")  # By this, one can tell that a call was held to it.


def _check(grammar: str) -> None:
    """`validate_grammar` would keep other threads waiting."""
    if error := LLMatcher(_BYTES, grammar, log_level=0, limits=LIMITS).get_error():
        raise UsageError(complaint(error))


@contextmanager
def _blaming(about: str, where: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        message = str(error)
        raise RequestError(f"{where}{message[0].lower()}{message[1:]}" if where else message, about) from None

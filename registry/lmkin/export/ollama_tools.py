"""Tools and calls in Ollama, which reads JSON after any tag, and other forms only with a parser of its own."""

import json
import re
from dataclasses import dataclass

from lmkin.export.go_syntax import action, branches, literal
from lmkin.host import dispatch
from lmkin.text.call_learning import NAMES
from lmkin.text.formats import ARGUMENTS, ID, KEY, MARKER, NAME, SLOTS, VALUE, CallFormat, ReplyFormat

ARGUMENT = {"keyone": "ValueProbe"}
_SCHEMA = {"type": "object", "properties": {"keyone": {"type": "string", "description": "A key"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": name, "description": "A", "parameters": _SCHEMA}} for name in NAMES]


@dataclass(frozen=True)
class Listing:
    """How a prompt lists its tools."""

    text: str
    """For `TOOLS`."""
    go: str


def built_in(form: ReplyFormat, *, with_prompts: bool) -> str | None:
    written = repr((form.calls, form.ends))
    parsers = (one for answer in dispatch.ask_all("ollama_parsers") for one in answer.items())
    wanted = {name: markers if with_prompts else markers[:-1] for name, markers in parsers}
    return next((name for name, markers in wanted.items() if all(marker in written for marker in markers)), None)


def find_listing(prompt: str) -> Listing | None:
    """`None` unless the tools stand in it as JSON."""
    for field, (first, second) in ((".", TOOLS), (".Function", [tool["function"] for tool in TOOLS])):
        patterns = (r"\s*".join(map(re.escape, re.findall(r'"[^"]*"|\S', json.dumps(one)))) for one in (first, second))
        if found := re.search("(?s)({})(.*?){}".format(*patterns), prompt):
            each = branches([("$n", literal(found[2]))]) + _json(field, found[1])
            return Listing(found[0], action("range $n, $tool := $.Tools") + each + action("end"))
    return None


def can_write(form: ReplyFormat) -> bool:
    """Whether Go can write the calls, and Ollama read them."""
    if form.calls is None or form.has_channels:
        return False
    if form.calls.style == "json":
        return bool(MARKER.search(form.calls.opening + form.calls.call)) or form.calls.call.startswith("{")
    is_uniform = form.calls.style == "tagged" and len(set(form.calls.arguments.values())) == 1
    return is_uniform and built_in(form, with_prompts=False) is not None


def tag(calls: CallFormat) -> str:
    """Ollama looks for calls after the first plain text that it finds under a test of `.ToolCalls`."""
    marker = MARKER.search((calls.opening + calls.call).replace(NAME, "\n"))
    return action("if and false .ToolCalls") + (marker[0] if marker else "") + action("end")


def call_pattern(calls: CallFormat) -> str:
    """For one call with `ARGUMENT`."""
    arguments = r"[^\n]{0,40}\s*.{0,40}?ValueProbe.*?" + r"\}" * (calls.style == "json")
    slots = {NAME: f"(?:{'|'.join(NAMES)})", ID: r"\w*", ARGUMENTS: arguments}
    return "(?s:" + "".join(slots.get(piece, re.escape(piece)) for piece in _pieces(calls.call)) + ")"


def written_calls(calls: CallFormat, sample: str) -> str:
    """Those of the current message. `sample` is a call as the template writes it."""
    arguments = _json(".Function.Arguments", sample)
    if calls.style == "tagged":
        value = branches([('eq (printf "%T" $value) "string"', action("$value"))], _json("$value", ": "))
        one = _filled(calls.arguments["string"], {KEY: action("$key"), VALUE: value})
        arguments = action("range $key, $value := .Function.Arguments") + one + action("end")
    slots = {NAME: action(".Function.Name"), ARGUMENTS: arguments}
    slots[ID] = literal("idprobe01") if "idprobe01" in sample else action("$n")
    each = branches([("$n", literal(calls.separator or ""))]) + _filled(calls.call, slots)
    return action("range $n, $call := .ToolCalls") + each + action("$name = .Function.Name") + action("end")


def _json(value: str, sample: str) -> str:
    return action(f'template "spaced" json {value}' if ": " in sample else f"json {value}")


def _filled(text: str, slots: dict[str, str]) -> str:
    return "".join(slots.get(piece) or literal(piece) for piece in _pieces(text))


def _pieces(text: str) -> list[str]:
    return re.split(f"({'|'.join(SLOTS)})", text)

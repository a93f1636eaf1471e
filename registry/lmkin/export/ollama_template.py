"""A chat template in Go's syntax, which is Ollama's. It is worked out from what the Jinja template writes."""

import logging
import re
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from lmkin.errors import UsageError
from lmkin.export import ollama_tools
from lmkin.export.go_syntax import SPACED_JSON, action, branches, date, for_each_case, literal, protected
from lmkin.export.model import ExportedModel
from lmkin.gguf.vocabulary_writing import added_start_token, respelled
from lmkin.text.call_learning import NAMES, calling
from lmkin.text.encoding import dialect_of, reply_format
from lmkin.text.template import clock_stopped_at

logger = logging.getLogger(__name__)

_TEXT, _SYSTEM, _RESULT = "\U000f0000", "\U000f0001", "\U000f0002"
_GAP = "\n\n"
# The shortest conversation that ends in each kind of message.
_LEADING_TO = {"": [], "user": ["user"], "reply": ["user", "reply"], "call": ["user", "call"]}
_LEADING_TO |= {"result": ["user", "call", "result"]}


def format_lines(model: ExportedModel) -> list[str] | None:
    """The Modelfile's lines for the chat format. `None` if the turns differ by more than their contents."""
    if not model.tokenizer.chat_template:
        return [template_line(action(".Prompt"))]
    family = model.resolved.chat_format
    if model.mapping.ollama_template and family and family.template == model.tokenizer.chat_template:
        return [template_line(protected(model.mapping.ollama_template))]
    form, turns = reply_format(model.tokenizer, with_tools=True), _Turns(model)
    if form.calls and turns.listing is None:
        if name := ollama_tools.built_in(form, with_prompts=True):
            return [template_line(action(".Prompt")), f"RENDERER {name}", f"PARSER {name}"]
        logger.info("Ollama cannot write or read this model's form of tools and calls, so it will refuse tools.")
    pieces = turns.pieces(["user", "reply"] * 3 + ["user"])
    if not pieces or pieces[1:3] != pieces[3:5]:
        return None
    parser = (
        turns.listing and form.calls and form.calls.style != "json" and ollama_tools.built_in(form, with_prompts=False)
    )
    return [template_line(turns.template()), *([f"PARSER {parser}"] if parser else [])]


def template_line(template: str) -> str:
    return f'TEMPLATE """{template}"""'


class _Day(datetime):
    """A day that is no template's own, to be known again in the text. Some count back from it to yesterday."""

    code: dict[str, str]

    def strftime(self, pattern: str) -> str:
        today = datetime(self.year, self.month, self.day)
        for day, source in ((today - timedelta(1), "yesterdayDate"), (today, "currentDate")):
            if "87" in (text := day.strftime(pattern)) or (day is today and len(text) > 2):
                self.code[text] = date(pattern, source)
        return today.strftime(pattern)


class _Turns:
    """What the template writes between one message and the next, for each kind of the two."""

    def __init__(self, model: ExportedModel) -> None:
        self._model, form = model, reply_format(model.tokenizer, with_tools=True)
        self._calls = form.calls if ollama_tools.can_write(form) else None
        self._code: dict[str, str] = {_SYSTEM: action("$.System")}
        """The Go for each text that stands for something."""
        self._day = _Day(2087, 11, 23)
        self._day.code = self._code
        start = added_start_token(model.tokenizer)  # Ollama adds it.
        self._start = "" if start is None else model.tokenizer.convert_ids_to_tokens(start)
        self.listing = ollama_tools.find_listing(self._render(["user"], tools=True)) if self._calls else None
        if self.listing:
            self._code |= {self.listing.text: self.listing.go} | dict.fromkeys(NAMES, action("$name"))
            # Whatever else names a tool in a prompt would have to be made for each.
            opening = self._render(["user"], tools=True).replace(self.listing.text, "")
            if any(name in opening for name in NAMES) or not self.pieces(_LEADING_TO["result"], tools=True):
                self.listing = None

    def template(self) -> str:
        """When the context is full Ollama drops single messages, so a reply to nothing is left out."""
        is_wanted = "or $last (eq (len (slice $.Messages $index)) 1)"
        reply = self._lead("reply") + action(".Content") + action('$last = "reply"')
        cases = [('eq .Role "system"', action('""'))]
        opening = action('$last := ""') + action('$name := ""') + action("$final := 0")
        if self.listing and self._calls:
            text = self._render(_LEADING_TO["result"], tools=True, result=_RESULT + '"')
            said = self._lead("reply") + action(".Content") + literal(self._calls.after_text or "")
            lead = branches([(".Content", said)] * (self._calls.after_text is not None), self._lead("call"))
            sample = re.findall(ollama_tools.call_pattern(self._calls), text)[-1]
            call = lead + ollama_tools.written_calls(self._calls, sample) + action('$last = "call"')
            reply = branches([(".ToolCalls", call)], reply)
            content = action('template "spaced" json .Content' if _RESULT + '\\"' in text else ".Content")
            result = action("$name = or .ToolName $name") + self._lead("result") + content + action('$last = "result"')
            cases += [('and $last (eq .Role "tool")', result)]
            opening = ollama_tools.tag(self._calls) + SPACED_JSON + opening
        cases += [('eq .Role "assistant"', branches([(is_wanted, reply)]))]
        each = branches(cases, self._lead("user") + action(".Content") + action('$last = "user"'))
        finding = branches([('eq .Role "user"', action("$final = $index"))])
        loops = (action("range $index, $message := .Messages") + body + action("end") for body in (finding, each))
        return opening + "".join(loops) + branches([('ne $last "reply"', self._lead("prompt"))])

    def _lead(self, kind: str) -> str:
        """What leads from the message before, whose kind is in `$last`, to one of this `kind`."""
        earlier = ["", "reply", *(("call", "result") if self.listing else ())]
        conditions = [
            "$.System",
            "$.Tools" if self.listing else "false",
            "eq $index $final" if kind == "user" else "false",
        ]
        asked = [condition for condition in conditions if condition != "false"]

        def text(previous: str, *holding: bool) -> str:
            is_so = dict(zip(asked, holding, strict=True))
            return self._go(self._between(previous, kind, *(is_so.get(condition, False) for condition in conditions)))

        cases = [(f'eq $last "{previous}"', for_each_case(asked, partial(text, previous))) for previous in earlier]
        return branches(cases, for_each_case(asked, partial(text, "user")))

    def _between(self, previous: str, kind: str, system: bool, tools: bool, is_final: bool) -> str:
        if not previous and kind != "user":
            return "".join(self._between(*pair, system, tools, True) for pair in (("", "user"), ("user", kind)))
        if previous == kind and kind != "result":
            return _GAP
        before = _LEADING_TO[previous]
        later = {"user": [] if is_final else ["reply", "user"], "reply": ["user"], "call": ["result"]}.get(kind, [])
        kinds = [*before, *[kind] * (kind != "prompt"), *later]
        pieces = self.pieces(kinds, system=system, tools=tools)
        return pieces[len(before)] if pieces else _GAP

    def pieces(self, kinds: list[str], *, system: bool = False, tools: bool = False) -> list[str]:
        """The texts around the messages of a prompt. There are none if the template refuses it, or joins messages."""
        text = self._render(kinds, system=system, tools=tools)
        if self._calls and "call" in kinds:
            text = re.sub(ollama_tools.call_pattern(self._calls), _TEXT, text)
        if "result" in kinds:
            is_quoted = _RESULT + '\\"' in self._render(kinds, result=_RESULT + '"', system=system, tools=tools)
            text = text.replace(f'"{_RESULT}"' if is_quoted else _RESULT, _TEXT)
        pieces = text.split(_TEXT)
        return pieces if len(pieces) == len(kinds) + 1 else []

    def _render(self, kinds: list[str], *, system: bool = False, tools: bool = False, result: str = _RESULT) -> str:
        samples: dict[str, Any] = {
            "system": {"role": "system", "content": _SYSTEM},
            "user": {"role": "user", "content": _TEXT},
            "reply": {"role": "assistant", "content": _TEXT},
            "call": calling(ollama_tools.ARGUMENT),
            "result": {"role": "tool", "content": result, "tool_call_id": "idprobe01", "name": NAMES[0]},
        }
        dialect = dialect_of(self._model.tokenizer, with_tools=tools or "call" in kinds or "result" in kinds)
        try:
            messages = [samples[kind] for kind in ["system"] * system + kinds]
            adapted, listed = dialect.adapt(messages, ollama_tools.TOOLS if tools else None)
        except UsageError:
            return ""
        with clock_stopped_at(self._day):
            text = dialect.probe(*(one for _, one in adapted), prompt=True, tools=listed)
        return respelled(text.removeprefix(self._start), self._model.mapping.gguf_spellings)

    def _go(self, text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, sorted(self._code, key=len, reverse=True)))})", text)
        return "".join(self._code[piece] if place % 2 else literal(piece) for place, piece in enumerate(pieces))

"""Reading calls in one `CallFormat`, and passing on their arguments as JSON while they are written."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lmkin.text.formats import ARGUMENTS, ID, MARKER, NAME, CallFormat, units
from lmkin.text.literals import Literals, parse_literal
from lmkin.text.scanning import END, SPACE, Mismatch, Reading, Scanner, loosely, one_of
from lmkin.text.tagged_arguments import TaggedArguments

_MEMBER = rf'\s*"\w+"\s*:\s*(?:"[^"]*"|{ID}|{ARGUMENTS}|\w+)\s*,?\s*'
_OBJECT = re.compile(rf"\{{(?:{_MEMBER})+\}}")
_OPTIONAL_ID = re.compile(rf"(?<={NAME})(?:{MARKER.pattern}|:){ID}")
_UNBRACED = ("python", "tagged")
_BRACE = SPACE + r"(?=\{)"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


class Draft:
    """A call that is being read. Its closing brace comes last of all, so that a broken one is never valid JSON."""

    def __init__(self, tell: Callable[[str, str], object], *, is_marked: bool) -> None:
        """`tell` gets the name with the first of the arguments, and then no name with each further piece."""
        self.name, self.pieces = "", list[str]()
        self.is_open_ended = False
        """More arguments might have followed, since nothing closed the last."""
        self._tell, self._is_marked, self._told = tell, is_marked, 0

    def write(self, piece: str) -> None:
        self.pieces += [piece] * bool(piece)
        # With no marker before it, it may yet be prose until it has a first key.
        if self.name and len(self.pieces) > max(self._told, not self._is_marked):
            self._tell("" if self._told else self.name, "".join(self.pieces[self._told :]))
            self._told = len(self.pieces)

    def finish(self) -> ToolCall:
        self.write("" if self.pieces else "{")
        self.write("}")
        return ToolCall(self.name, "".join(self.pieces))


class CallReader:
    """`schemas` are the parameters of each tool. With no marker before a call, only a name tells it from text."""

    def __init__(self, form: CallFormat, schemas: Mapping[str, Any]) -> None:
        self._form, self._schemas = form, schemas
        before, _, after = form.call.partition(ARGUMENTS)
        opening, after_text, closing = form.opening, form.after_text, form.closing
        self._keys: tuple[str, str] | None = None
        """Those of the name and the arguments, where a call is a JSON object. Its members may come in any order."""
        body = "" if form.style in _UNBRACED else _BRACE
        whole = next((found for found in _OBJECT.finditer(form.call) if ARGUMENTS in found[0]), None)
        keys = [re.search(rf'"(\w+)"\s*:\s*"?{slot}', whole[0]) for slot in (NAME, ARGUMENTS)] if whole else [None]
        if whole and keys[0] and keys[1]:
            self._keys, before, after = (keys[0][1], keys[1][1]), form.call[: whole.start()], form.call[whole.end() :]
            body = rf"(?:{SPACE}(?P<list>\[))?{_BRACE}"
            if not before.strip() and opening.rstrip().endswith("[") and closing.lstrip().startswith("]"):
                opening, closing = opening.rstrip()[:-1], closing.lstrip()[1:]
                after_text = after_text and after_text.rstrip().removesuffix("[")
        self.is_marked = bool(MARKER.search(opening + before))
        self._slots = {ID: r"[\w.:-]*"}
        known = one_of(schemas) + (r"(?=[ \t]*\n)" if f"{NAME}\n" in before else r"(?![\w.-])(?=.)")
        unusual = one_of(name for name in schemas if not re.fullmatch(r"[\w.-]+", name))
        self._slots[NAME] = rf"(?P<name>{unusual}|[\w.-]++(?=.))" if self.is_marked else f"(?P<name>{known})"

        heads = [opening + before, *_without_first_marker(opening + before)]
        self.first_heads = [self._pattern(head) + body for head in heads]
        """Patterns for all that comes before the arguments, at the start of a reply."""
        self.later_heads = [] if after_text is None else [self._pattern(after_text + before) + body]
        """The same after some text."""
        self.later_heads += [head for head in self.first_heads if self.is_marked and head not in self.later_heads]
        self._next_head = SPACE + self._pattern((form.separator or "") + before) + body
        self._after, self._closing = SPACE + self._pattern(after), SPACE + self._pattern(closing)
        self._is_closed = bool((after + closing).strip())
        ending = self._after
        if not MARKER.search(after):
            ending += f"(?:{self._next_head}|{self._closing if closing.strip() else SPACE + END})"
        self._tagged = TaggedArguments(form, ending) if form.style == "tagged" else None

    def read(
        self, scan: Scanner, heads: list[str], draft: Callable[[bool], Draft], done: Callable[[Draft], object]
    ) -> Reading[None]:
        """All the calls that follow, if one of `heads` opens them. `done` gets each that is whole."""
        head = yield from scan.take(*(SPACE + one for one in heads))
        if head is None:
            return
        is_marked = self.is_marked or bool(MARKER.search(head[0]))
        in_list = False
        while head:
            call, in_list = draft(is_marked), in_list or bool(head.groupdict().get("list"))
            call.name = head.groupdict().get("name") or call.name
            yield from self._body(scan, call, is_marked)
            if self._keys and (head := (yield from scan.take(rf"{SPACE}[,;]?{_BRACE}"))):
                done(call)
                continue
            if in_list and (yield from scan.take(SPACE + r"\]")):
                in_list = False
            call.is_open_ended = not (yield from self._close(scan, is_marked)) and self._form.style in _UNBRACED
            done(call)
            head = yield from scan.take(self._next_head)
        if not (yield from scan.take(self._closing)) and scan.ends_within(self._closing):
            scan.at = len(scan.text) - 1

    def _close(self, scan: Scanner, is_marked: bool) -> Reading[bool]:
        """Whether the call's closer was there. It may be missing before another call, and at the end of the reply."""
        # JSON that prose goes on from is an example, not a call.
        is_bare = not (self._is_closed or is_marked)
        if not is_bare and (yield from scan.take(self._after)):
            return True
        if not (yield from scan.peek(self._next_head, *(SPACE + head for head in self.later_heads))):
            if not scan.ends_within(self._after):
                raise Mismatch
            scan.at = len(scan.text) - 1
        return False

    def _body(self, scan: Scanner, call: Draft, is_marked: bool) -> Reading[None]:
        literals = Literals(scan, self._form.style == "python", self._form.quote)
        if self._tagged:
            yield from self._tagged.read(scan, call.write, self._schemas.get(call.name))
        elif literals.python:
            yield from literals.keywords(call.write)
        else:
            yield from scan.expect(r"\{")
            yield from self._object(literals, call, is_marked) if self._keys else literals.members(call.write)
        if not call.name:
            raise Mismatch

    def _object(self, literals: Literals, call: Draft, is_marked: bool, *, is_inner: bool = False) -> Reading[None]:
        assert self._keys
        scan, count, has_arguments = literals.scan, 0, False
        while (yield from literals.goes_on("{", count)):
            key, count = (yield from literals.key()), count + 1
            is_arguments = key in (self._keys[1], "arguments", "parameters", "input") and not has_arguments
            has_arguments |= is_arguments
            if is_arguments and (yield from scan.take(SPACE + r"\{")):
                yield from literals.members(call.write)
            elif key == "function" and not (is_inner or call.name) and (yield from scan.take(SPACE + r"\{")):
                yield from self._object(literals, call, is_marked, is_inner=True)
                has_arguments = True
            elif is_arguments:
                call.write(_as_open_object((yield from literals.whole_value())))
            elif key in (self._keys[0], "name") or not (is_marked or "id" in key or key == "type"):
                name = yield from literals.whole_value()
                is_name = key in (self._keys[0], "name") and isinstance(name, str) and name.strip()
                if not is_name or call.name not in ("", name) or not (is_marked or name in self._schemas):
                    raise Mismatch
                call.name = name
            else:
                value = yield from literals.whole_value()
                if not has_arguments and isinstance(value, dict) and value:
                    raise Mismatch  # Arguments under a key that nobody knows would be lost.

    def _pattern(self, text: str) -> str:
        """Models leave out an id that a server gives only afterwards."""
        first, *rest = _OPTIONAL_ID.split(text, maxsplit=1)
        if not rest:
            return loosely(text, self._slots)
        optional = text[len(first) : len(text) - len(rest[0])]
        first, optional, last = (loosely(one, self._slots) for one in (first, optional, rest[0]))
        return f"{first}(?:{SPACE}{optional})?{SPACE}{last}"


def _without_first_marker(head: str) -> list[str]:
    """Models forget an outer marker where an inner one follows."""
    first, *others = units(head.lstrip()) or [""]
    rest = "".join(others).lstrip()
    return [rest] if MARKER.fullmatch(first) and NAME not in first and MARKER.match(rest) else []


def _as_open_object(arguments: Any) -> str:
    """Some models write the arguments as a string of JSON, as OpenAI's protocol has them."""
    text = parse_literal(arguments, python=False) if isinstance(arguments, str) and arguments else None
    if arguments and not (text and isinstance(json.loads(text), dict)):
        raise Mismatch
    return text[:-1] if text else "{"

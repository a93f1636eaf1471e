"""Values in JSON, in Python or with a format's own quotes, turned into JSON as they are written."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex

from lmkin.errors import UsageError
from lmkin.text.scanning import END, SPACE, Mismatch, Reading, Scanner
from lmkin.text.tool_messages import MAX_NESTING

Write = Callable[[str], object]

_CLOSERS = {"[": r"\]", "(": r"\)", "{": r"\}"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPED = dict(zip("\"'\\bfnrt", "\"'\\\b\f\n\r\t", strict=True))
_HEX = "[0-9a-fA-F]"
_JSON_ESCAPES = (rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}", rf"\\u{_HEX}{{4}}", rf"\\[^{END}]")
_PYTHON_ESCAPES = (*_JSON_ESCAPES, rf"\\x{_HEX}{{2}}", rf"\\U00(?:0{_HEX}|10){_HEX}{{4}}")


@dataclass(frozen=True)
class Literals:
    """Each syntax also takes what the others spell without ambiguity, such as `True` or a comma too many."""

    scan: Scanner
    python: bool = False
    quote: str = ""

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        if depth > MAX_NESTING:
            raise UsageError(f"its arguments are nested more than {MAX_NESTING} deep")
        if (yield from self.string(write)):
            return
        token = (yield from self.scan.expect(r"[\[({]", r"[\w.+-]++(?=.)"))[0]
        if token == "{":
            yield from self.members(write, depth)
            write("}")
        elif token in _CLOSERS:
            write("[")
            count = 0
            while (yield from self.goes_on(token, count)):
                write(", " * bool(count))
                yield from self.value(write, depth + 1)
                count += 1
            write("]")
        else:
            try:
                write(json.dumps(json.loads(_CONSTANTS.get(token, token)), allow_nan=False))
            except ValueError:
                raise Mismatch from None

    def members(self, write: Write, depth: int = 0) -> Reading[None]:
        """An object whose opening brace has been read. Its closing one is read and not written."""
        write("{")
        count = 0
        while (yield from self.goes_on("{", count)):
            write(member_start((yield from self.key()), count))
            yield from self.value(write, depth + 1)
            count += 1

    def keywords(self, write: Write) -> Reading[None]:
        """Those of a Python call, as an object without its closing brace."""
        write("{")
        count = 0
        while key := (yield from self.scan.take(rf"{SPACE}{',' * bool(count)}{SPACE}([\w.-]++){SPACE}=")):
            write(member_start(key[1], count))
            yield from self.value(write, 1)
            count += 1
        yield from self.scan.take(SPACE + ",")

    def goes_on(self, opener: str, count: int) -> Reading[bool]:
        """Whether another item follows the `count` that a list or an object has so far."""
        if (yield from self.scan.take(rf"{SPACE},?{SPACE}{_CLOSERS[opener]}")):
            return False
        if count:
            yield from self.scan.expect(SPACE + ",")
        return True

    def key(self) -> Reading[str]:
        pieces: list[str] = []
        if (yield from self.string(pieces.append)):
            key = json.loads("".join(pieces))
        elif self.quote:
            key = (yield from self.scan.expect(rf"[^:,{{}}\n{END}]++(?=:)"))[0].strip()
        else:
            raise Mismatch
        yield from self.scan.expect(SPACE + ":")
        return str(key)

    def whole_value(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def string(self, write: Write) -> Reading[bool]:
        """Whether one comes after any white space."""
        scan = self.scan
        yield from scan.take(SPACE + "(?=.)")
        quotes = ['"', "'", *(['"""', "'''"] * self.python), *filter(None, [regex.escape(self.quote)])]
        if not (opened := (yield from scan.take(*quotes))):
            return False
        closer = regex.escape(opened[0])
        stops = [closer] if opened[0] == self.quote else [closer, r"\\"]
        write('"')
        while (yield from scan.until(stops, lambda start, end: write(escaped(scan.text[start:end])))):
            if (yield from scan.take(closer)):
                write('"')
                return True
            escape = yield from scan.expect(*(_PYTHON_ESCAPES if self.python else _JSON_ESCAPES))
            write(escaped(self._unescaped(escape[0])))
        raise Mismatch

    def _unescaped(self, escape: str) -> str:
        if len(escape) == 2:  # An unknown one keeps its backslash, as in a regular expression.
            return "/" if escape == r"\/" and not self.python else _ESCAPED.get(escape[1], escape)
        character: str = json.loads(f'"{escape}"') if escape[1] == "u" else chr(int(escape[2:], 16))
        if "\ud800" <= character <= "\udfff":
            raise UsageError(f"its arguments hold half of a character, the lone surrogate {escape}")
        return character


def parse_literal(text: str, *, python: bool) -> str | None:
    """The JSON of a text that is one value."""
    scan, pieces = Scanner(), list[str]()
    scan.add(text.strip(), last=True)
    with suppress(Mismatch):
        list(Literals(scan, python).value(pieces.append, 1))
        return "".join(pieces) if scan.text[scan.at] == END else None
    return None


def member_start(key: str, count: int) -> str:
    return f'{", " * bool(count)}"{escaped(key)}": '


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]

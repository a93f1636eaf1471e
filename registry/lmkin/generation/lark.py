"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Sequence

from lmkin.errors import UsageError

_MAX_SIZE = 2**22
ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def rule(self, body: str = "", *, kind: str = "") -> str:
        """The name of a new rule. Without a body, `define` must follow. A lazy one is a lexeme that ends early."""
        self.count(len(body))
        self._lines.append(f"r{len(self._lines)}{kind and f'[{kind}]'}: {body}")
        return f"r{len(self._lines) - 1}"

    def count(self, size: int) -> None:
        """Parts that refer to each other can multiply out, though the schema is small."""
        self._size += size
        if self._size > _MAX_SIZE:
            raise UsageError("The schema's 'anyOf' and '$ref' multiply out to more than can be enforced.")

    def lexeme(self, body: str) -> str:
        self._lines.append(f"R{len(self._lines)}: {body}")
        return f"R{len(self._lines) - 1}"

    def any_order(self, required: Sequence[str], optional: Sequence[str], separator: str) -> str:
        """Each at most once. The rules' parameter has a bit for each that has come."""
        if not (members := [*map(self.rule, (*required, *optional))]):
            return '""'
        one, rest = f"r{len(self._lines)}", f"r{len(self._lines) + 1}"
        options = (f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members))
        ending = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self._lines.append(f"{one}::_: {' | '.join(options)}")
        self._lines.append(f"{rest}::_: {ending} | {separator} {one}::_ %if not(is_ones([0:{len(members)}]))")
        return self.rule(f"{one}::0x0" + ("" if required else ' | ""'))

    def define(self, name: str, body: str) -> None:
        self._lines[int(name[1:])] += body

    def text(self, start: str) -> str:
        # The option puts these lexemes in one class with those of %json, so that both may come at one place.
        return "\n".join(['%llguidance {"ignore_once": true}', f"start: {start}", *self._lines])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def spelled(text: str) -> str:
    """A letter at a time. The lexer never goes back, so a longer lexeme would hide one that it begins with."""
    return " ".join(map(quoted, text)) or '""'


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def text_without(lexeme: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {lexeme} {ANY_TEXT}))"

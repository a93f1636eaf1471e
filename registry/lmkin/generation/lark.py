"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def rule(self, body: str = "", *, lazy: bool = False) -> str:
        """The name of a new rule. Without a body, `define` must follow. A lazy one is a lexeme that ends early."""
        self._lines.append(f"r{len(self._lines)}{'[lazy]' * lazy}: {body}")
        return f"r{len(self._lines) - 1}"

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


def text_without(marks: Iterable[str]) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {one_of(map(quoted, marks))} {ANY_TEXT}))"

"""Reading a text that is still being written. A reader is a generator, which yields when it needs more."""

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TypeAlias, TypeVar

import regex

from lmkin.text.formats import SLOTS, units

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Match: TypeAlias = "regex.Match[str]"

END = "\udfff"
"""Follows the last piece. No decoded text holds it."""
SPACE = r"\s*+"
_SLOT = regex.compile(f"({'|'.join(SLOTS)})")


class Mismatch(Exception):
    """The text is not what it began as."""


class Scanner:
    """A pattern that could go on matching must end in a lookahead, so that it waits for the next character."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def add(self, piece: str, *, last: bool = False) -> None:
        self.text += piece + END * last
        self.ended = last

    def peek(self, *patterns: str) -> Reading[tuple[int, Match] | None]:
        """Which of `patterns` matches here, and the match. The longest wins, and then the first."""
        while True:
            found = [_compiled(one).match(self.text, self.at, partial=not self.ended) for one in patterns]
            if not any(match and match.partial for match in found):
                matches = [(place, match) for place, match in enumerate(found) if match]
                return max(matches, key=lambda pair: pair[1].end(), default=None)
            yield

    def take(self, *patterns: str) -> "Reading[Match | None]":
        if found := (yield from self.peek(*patterns)):
            self.at = found[1].end()
        return found[1] if found else None

    def expect(self, *patterns: str) -> Reading[Match]:
        if (match := (yield from self.take(*patterns))) is None:
            raise Mismatch
        return match

    def take_optional(self, text: str) -> Reading[None]:
        """As much of `text` as comes next."""
        for character in text:
            yield from self.take(regex.escape(character))

    def until(self, patterns: list[str], passed: Callable[[int, int], object]) -> Reading[bool]:
        """Go to the first match, or to the end if there is none. `passed` gets each stretch that is surely before."""
        while True:
            found = (_compiled(one).search(self.text, self.at, partial=not self.ended) for one in patterns)
            end = len(self.text) - self.ended
            first = min((match for match in found if match), key=lambda m: (m.start(), m.partial), default=None)
            start, self.at = self.at, min(first.start(), end) if first else end
            if self.at > start:
                passed(start, self.at)
            if self.ended or (first and not first.partial):
                return first is not None
            yield

    def ends_within(self, pattern: str) -> bool:
        """Whether the text has ended, and what is left of it is a beginning of `pattern`."""
        return self.ended and bool(_compiled(pattern).fullmatch(self.text[self.at : -1], partial=True))


def loosely(text: str, slots: Mapping[str, str] | None = None) -> str:
    """A pattern for a piece of a format. Models do not keep to a template's white space, so any will do, or none."""

    def pattern(part: str) -> str:
        return (slots or {}).get(part) or r"\s+".join(map(regex.escape, part.split(" ")))

    return SPACE.join("".join(map(pattern, _SLOT.split(unit))) for unit in units(text) if not unit.isspace())


def one_of(texts: Iterable[str]) -> str:
    return "(?:" + ("|".join(map(regex.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")"


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.DOTALL)

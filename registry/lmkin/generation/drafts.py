"""Guessing the next tokens from where the latest ones stood before, so that one step can verify several."""

from collections.abc import Iterable
from itertools import cycle, islice

MAX_DRAFT = 31
TOKEN_COST = 0.2
"""What one more token adds to a step, as a share of a step with one. Too high a guess costs less than too low."""

# By the length of the match, the chance that its next token comes again, until the sequence itself has shown better.
_PRIORS = (0.0, 0.1, 0.3, 0.5, 0.65, 0.75, 0.8, 0.85, 0.88, 0.92, 0.96)
_LONGEST_SEARCH = 16
_PRIOR_WEIGHT = 8.0
_MEMORY = 64.0


class Drafter:
    """Follows the longest earlier match of the latest tokens.

    Its guess is marked against every token that comes, also when no draft was verified. So it learns for nothing how
    far to trust a match of each length in this sequence.
    """

    def __init__(self, prompt: Iterable[int]) -> None:
        # One character a token, which lets `rfind` search at the speed of C with no index to keep.
        self._text = "".join(map(chr, prompt))
        self._chances = list(_PRIORS)
        self._trials = [_PRIOR_WEIGHT] * len(_PRIORS)
        self._next = self._matched = 0
        """Where the match goes on, and how long it is."""
        self._search()

    def add(self, token: int) -> None:
        hit = bool(self._matched) and self._text[self._next] == chr(token)
        if self._matched:
            kind = _kind(self._matched)
            self._trials[kind] = min(self._trials[kind] + 1, _MEMORY)
            self._chances[kind] += (hit - self._chances[kind]) / self._trials[kind]
            # Matches of three are too rare to learn from in free text, so until one comes they follow those of two.
            if self._trials[3] == _PRIOR_WEIGHT:
                self._chances[3] = _PRIORS[3] * min(1.0, self._chances[2] / _PRIORS[2])
        self._text += chr(token)
        if hit:
            self._next, self._matched = self._next + 1, self._matched + 1
        else:
            self._search()

    def draft(self, room: int, neighbours: int = 0) -> list[int]:
        """The guess that promises the most tokens a second, in a step that `neighbours` other sequences share."""
        length, chance = 0, 1.0
        tokens, cost = 1.0 + neighbours, 1 + TOKEN_COST * neighbours
        while self._matched and length < min(room, MAX_DRAFT):
            chance *= self._chances[_kind(self._matched + length)]
            if chance / TOKEN_COST <= tokens / cost:
                break
            length, tokens, cost = length + 1, tokens + chance, cost + TOKEN_COST
        # A match that runs into the present is a loop, which goes on.
        return list(islice(cycle(map(ord, self._text[self._next : self._next + length])), length))

    def _search(self) -> None:
        self._next = self._matched = 0
        end = len(self._text) - 1
        for length in range(1, _LONGEST_SEARCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            self._next = end = start + length  # A longer match cannot end later than this one.
            self._matched = length


def _kind(matched: int) -> int:
    """Matches of 1 to 8 tokens are told apart, then those under 16, then the rest."""
    return matched if matched <= 8 else 9 + (matched >= 16)

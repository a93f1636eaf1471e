"""Sorting a reply, as it arrives, into reasoning, text and calls of tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import regex

from lmkin.errors import UsageError
from lmkin.text.call_reading import CallReader, Draft, ToolCall
from lmkin.text.formats import THINK_TAGS, ReplyFormat
from lmkin.text.scanning import END, SPACE, Mismatch, Reading, Scanner, loosely
from lmkin.text.streaming import Stops

__all__ = ["CallPiece", "Parts", "ReplySorter", "ToolCall", "begun_in", "stage"]


@dataclass(frozen=True)
class CallPiece:
    index: int
    name: str
    """Only in a call's first piece."""
    arguments: str


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    """Those that are whole."""
    call_pieces: list[CallPiece] = field(default_factory=list, compare=False, repr=False)
    """The same as they are written. The arguments of one that is cut short or broken never become valid JSON."""

    def extend(self, more: "Parts") -> None:
        self.reasoning += more.reasoning
        self.text += more.text
        self.calls += more.calls
        self.call_pieces += more.call_pieces


class ReplySorter:
    """Holds text back while it may still turn out to be markup. What looks like a call but is none stays text."""

    def __init__(
        self,
        form: ReplyFormat,
        schemas: Mapping[str, Any] | None = None,
        *,
        begun: str = "",
        stops: Sequence[str] = (),
        one_call: bool = False,
        json_answer: bool = False,
    ) -> None:
        """`schemas` are the parameters of each tool, and `begun` is what the prompt holds of the reply.

        `stops` end only an answer. A `json_answer` holds no calls, whatever its strings spell.
        """
        self.stops, self.in_reasoning = Stops(stops), False
        self.fault = ""
        """Why a call cannot be passed on, which ends the reply."""
        formats = [form.calls, *form.variants] if form.calls and schemas else []
        self._form, self._readers = form, [CallReader(one, schemas or {}) for one in formats]
        self._one_call, self._json_answer, self._is_cut = one_call, json_answer, False
        self._scan, self._parts, self._begun = Scanner(), Parts(), len(begun)
        self._transcript, self._shown_to = "", len(begun)
        self._controls: set[int] = set()
        self._space, self._holds_space = "", False
        self._announced = self._whole = self._resume = 0
        self._reading = self._reply()
        self.add(begun)

    @property
    def is_over(self) -> bool:
        """The model need write no more."""
        return self.stops.found is not None or bool(self.fault) or (self._one_call and self._whole > 0)

    def add(self, piece: str, *, control: str = "", last: bool = False, cut: bool = False) -> Parts:
        """`control` is a control token that `piece` ends in. With `cut`, the model had not finished."""
        if not self.is_over:
            self._scan.add(piece, last=last)
            end, self._is_cut = len(self._scan.text) - last, cut
            self._controls.update(range(end - len(control), end) if piece.endswith(control) else ())
            try:
                next(self._reading, None)
            except UsageError as error:
                self.fault = f"The model wrote a call that cannot be used: {error}."
        parts, self._parts = self._parts, Parts()
        return parts

    def transcript(self) -> str:
        """What has been sorted since it was last asked for, as one text with the markup of reasoning and calls."""
        text, self._transcript = self._transcript, ""
        return text

    def _reply(self) -> Reading[None]:
        scan = self._scan
        closer = yield from self._openings(may_reason=True)
        heads = [head for reader in self._readers for head in reader.later_heads if not self._json_answer]
        while (yield from self._text([*heads, *filter(None, [closer])])):
            start = scan.at
            if (heads and (yield from self._calls(at_start=False))) or (yield from self._closes(closer)):
                self._end_text(keep_space=False)
                closer = yield from self._openings(may_reason=self._form.has_channels)
            else:
                scan.at = start + 1
                self._say(start, scan.at)
        self._end_text(keep_space=True)

    def _openings(self, *, may_reason: bool) -> Reading[str]:
        """Read any reasoning and calls, up to where a text starts. Gives the pattern that would close that."""
        form, scan = self._form, self._scan
        while True:
            if may_reason and (yield from self._reasoning()):
                may_reason = form.has_channels
            elif not (yield from self._calls(at_start=True)):
                break
        marked = [(opener, closer) for opener, closer in form.answers if opener.strip()]
        opener, closer = form.answers[0]
        if found := (yield from scan.peek(*(SPACE + loosely(opener) for opener, _ in marked))):
            self._show(scan.at)
            (opener, closer), scan.at = marked[found[0]], found[1].end()
            self._shown_to = max(self._shown_to, scan.at)
        elif self._is_cut and any(scan.ends_within(SPACE + loosely(opener)) for opener, _ in marked):
            scan.at = len(scan.text) - 1
        # Empty lines and the format's own space go, and the first line keeps its indentation.
        space = (yield from scan.expect(SPACE + "(?=.)"))[0]
        indentation = space.rpartition("\n")[2].removeprefix(opener[len(opener.rstrip(" ")) :])
        if indentation != " " and scan.text[scan.at] != END:
            scan.at -= len(indentation)
        if self._shown_to == self._begun:
            self._shown_to = max(self._begun, scan.at)
        return loosely(closer)

    def _reasoning(self) -> Reading[bool]:
        if not self._form.reasoning:
            return False
        scan, (opener, closer) = self._scan, map(loosely, self._form.reasoning)
        if not (found := (yield from scan.peek(SPACE + opener, SPACE + closer))):
            return False
        self._shown_to = max(self._shown_to, found[1].end() - len(found[1][0].lstrip()))
        if found[0] == 0:
            scan.at, self.in_reasoning = found[1].end(), True
            self._show_marker(THINK_TAGS[0] + "\n")
            yield from scan.take(SPACE + "(?=.)")
            yield from scan.until([closer], self._think)
        if (yield from scan.take(SPACE + closer)):
            self._show_marker(f"\n{THINK_TAGS[1]}\n\n")
        self.in_reasoning, self._space = False, ""
        return True

    def _calls(self, *, at_start: bool) -> Reading[bool]:
        scan, before = self._scan, self._whole
        for reader in self._readers:
            heads = [*reader.first_heads, *reader.later_heads] if at_start else reader.later_heads
            self._resume = scan.at
            try:
                yield from reader.read(scan, heads, self._draft, self._done)
            except Mismatch:
                # Half a call is no text either, and the finish reason says what happened to it.
                is_half = self._is_cut and (reader.is_marked or self._announced > self._whole)
                scan.at = len(scan.text) - 1 if is_half else self._resume
                if is_half:
                    self._show(scan.at)
                    return False
                self._controls.clear()  # A broken call is shown as it was written.
            if self._whole > before:
                self._show(scan.at)
                return True
        return False

    def _closes(self, closer: str) -> Reading[bool]:
        """A text's closer is one only where the reply ends or another part opens."""
        scan, form = self._scan, self._form
        if scan.text[scan.at] == END:
            return True
        if not (closer and (yield from scan.take(closer))):
            return False
        openers = [loosely(pair[0]) for pair in (*form.answers, form.reasoning) if pair and pair[0].strip()]
        heads = [head for reader in self._readers for head in reader.first_heads]
        if not (yield from scan.peek(*(SPACE + one for one in (END, *openers, *heads)))):
            return False
        self._shown_to = scan.at
        return True

    def _text(self, markers: list[str]) -> Reading[bool]:
        self._holds_space = bool(markers)
        found = yield from self._scan.until(markers, self._say)
        return found and self._scan.text[self._scan.at] != END

    def _draft(self, is_marked: bool) -> Draft:
        def tell(name: str, arguments: str) -> None:
            if name:
                self._pass_on(self.stops.add("", last=True))
            if not self.is_over:
                self._announced += bool(name)
                self._parts.call_pieces.append(CallPiece(self._announced - 1, name, arguments))

        return Draft(tell, is_marked=is_marked)

    def _done(self, draft: Draft) -> None:
        # Without closing markers, nothing shows that more arguments were not to come.
        if self._is_cut and self._scan.text[self._scan.at] == END and draft.is_open_ended:
            raise Mismatch
        self._end_text(keep_space=False)
        call = draft.finish()
        self._parts.calls += [call] * (not self.is_over)
        self._whole, self._resume = self._whole + 1, self._scan.at
        self._show(self._scan.at)

    def _think(self, start: int, end: int) -> None:
        self._parts.reasoning += self._spaced(start, end)
        self._show(end)

    def _say(self, start: int, end: int) -> None:
        self._show(start)
        self._pass_on(self.stops.add(self._spaced(start, end) if self._holds_space else self._visible(start, end)))
        self._shown_to = max(end, self._shown_to)

    def _end_text(self, *, keep_space: bool) -> None:
        self._pass_on(self.stops.add(self._space * keep_space, last=True))
        self._transcript += "" if keep_space or self.is_over else self._space
        self._space = ""

    def _pass_on(self, text: str) -> None:
        self._parts.text += text
        self._transcript += text

    def _spaced(self, start: int, end: int) -> str:
        """Without its trailing white space, which waits to see whether a marker follows."""
        text = self._space + self._visible(start, end)
        sure = text.rstrip()
        self._space = text[len(sure) :]
        return sure

    def _visible(self, start: int, end: int) -> str:
        """A control token that marks nothing here is no text, and the prompt's own part is not repeated."""
        start, text = max(start, self._begun), self._scan.text
        if self._controls.isdisjoint(range(start, end)):
            return text[start:end]
        return "".join(text[place] for place in range(start, end) if place not in self._controls)

    def _show(self, end: int) -> None:
        if end > self._shown_to:
            self._transcript += self._scan.text[self._shown_to : end]
            self._shown_to = end

    def _show_marker(self, plain: str) -> None:
        """A channel's markers would mean nothing to a person."""
        if self._form.has_channels and self._scan.at > self._shown_to:
            self._transcript, self._shown_to = self._transcript + plain, self._scan.at
        self._show(self._scan.at)


def begun_in(form: ReplyFormat, prompt: str) -> str:
    """The markers of the reply with which a template has ended `prompt`, such as an open or an empty think block."""
    opener, closer = (loosely(one) for one in form.reasoning) if form.reasoning else ("(?!)", "(?!)")
    # Between channels, the closer is also what opens a turn.
    block = rf"{opener}\s*(?:{closer})?" + ("" if form.has_channels else f"|{closer}")
    answer = loosely(form.answers[0][0]) if form.has_channels else "(?!)"
    found = regex.search(rf"(?:(?:{block})\s*(?:{answer})?|{answer})\s*\Z", prompt)
    return found[0] if found else ""


def stage(form: ReplyFormat, begun: str) -> Literal["start", "reasoning", "reasoned", "answer"]:
    """Where in its reply the model is after `begun`."""
    rest = begun.lstrip()
    if form.reasoning:
        opener, closer = map(loosely, form.reasoning)
        if closed := regex.match(rf"(?s)(?:{opener}.*?)?{closer}\s*", rest):
            return "answer" if rest[closed.end() :] else "reasoned"
        if regex.match(opener, rest):
            return "reasoning"
    return "answer" if rest else "start"

"""A reply as a row of blocks, each of which opens, grows and closes. Two protocols stream it so."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lmkin.generation.model import TextModel
from lmkin.generation.request import Progress, Reply
from lmkin.serving.protocol import Json, Responder, event
from lmkin.text.reply_parts import CallPiece, ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""
    """Of the tool that it calls."""
    text: str = ""
    """For a call, its arguments."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockResponder(Responder):
    def __init__(self, body: Any, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        super().__init__(body, name, model, replies)
        self._id, self._reply = secrets.token_hex(12), replies[0]
        self._blocks: list[Block] = []

    def whole(self) -> Json:
        for _ in self._advance(self._reply, self._reply.parts.calls):
            pass
        return self._summary()

    def events(self, index: int, progress: Progress) -> Iterator[bytes]:
        return map(self._event, self._advance(progress, progress.parts.call_pieces))

    def _advance(self, progress: Progress, calls: Sequence[ToolCall | CallPiece]) -> Iterator[Json]:
        parts = progress.parts
        pieces: list[tuple[Kind, str, str]] = [("reasoning", "", parts.reasoning), ("text", "", parts.text)]
        pieces += [("call", call.name, call.arguments) for call in calls]
        for kind, name, text in pieces:
            if name or (text and not (self._blocks and self._blocks[-1].kind == kind)):
                yield from self._open(kind, name)
            if text:
                self._blocks[-1].text += text
                yield from self._grown(self._blocks[-1], text)
        if progress.finish:
            if all(block.kind == "reasoning" for block in self._blocks):  # Programs count on finding an answer.
                yield from self._open("text")
            yield from self._closed(self._blocks[-1], last=True)

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1], last=False)
        self._blocks.append(Block(len(self._blocks), kind, name))
        yield from self._opened(self._blocks[-1])

    def _event(self, data: Json) -> bytes:
        return event(data)

    def _summary(self) -> Json:
        raise NotImplementedError

    def _opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def _closed(self, block: Block, *, last: bool) -> Iterator[Json]:
        raise NotImplementedError

"""Examples as token ids, each position with the token that it should learn to predict."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkin.data.examples import Example, Message, report_bad_records
from lmkin.data.first_runs import sequence_lengths
from lmkin.data.windows import UNTRAINED, windows
from lmkin.errors import UsageError
from lmkin.progress import progress_bar
from lmkin.text.dialect import Dialect
from lmkin.text.encoding import (
    control_ids,
    dialect_of,
    encode_conversation,
    encode_prompt,
    encode_text,
    encode_turns,
    replies_stand_alone,
    reply_format,
    uses_tools,
)
from lmkin.text.formats import THINK_TAGS

if TYPE_CHECKING:
    from lmkin.data.chat_setup import ChatSetup

logger = logging.getLogger(__name__)

UNLIMITED = 2**31


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """`targets[i]` is what should follow `ids[i]`.

    That is `ids[i + 1]`, except after a reply in a format that goes straight on to the next turn. There the target is
    the stop token, while the input stays what the model will see in a real conversation.
    """

    ids: np.ndarray
    targets: np.ndarray
    source: int = 0
    """The index of its example. One conversation may be trained as several sequences."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_tokens(self) -> int:
        return int((self.targets != UNTRAINED).sum())


@dataclass(kw_only=True)
class Tokenizing:
    """Takes a file's examples one at a time, and judges them together at its end."""

    tokenizer: Any
    chat: ChatSetup | None
    path: Path
    max_length: int
    window: int | None = None
    """Plain text is split into sequences of this many tokens. Without it, it is cut as a conversation is."""
    refusal: str | None = None
    """What to say of an example beyond `max_length`. Without it, that is cut, or dropped if no reply is left."""
    as_first_version: bool = False
    """For a run of version 1 that resumes."""
    count: int = 0
    cut: int = 0
    dropped: int = 0
    problems: list[tuple[str, str]] = field(default_factory=list)

    def add(self, example: Example) -> list[TokenizedExample]:
        self.count += 1
        if self.chat and example.messages:
            sequences = _conversation(example, self.tokenizer, self.chat, self.max_length, self.as_first_version)
            sequences = sequences if self.as_first_version else _joined(sequences, self.max_length)
        elif self.window:
            sequences = _in_windows(example, self.tokenizer, self.window)
        else:
            sequences = iter([_text(example, self.tokenizer, self.max_length, self.as_first_version)])
        try:
            fitting, is_whole = _fit(sequences, self.max_length, self.count - 1)
        except UsageError as error:
            self.problems.append((example.place, str(error)))
            return []
        if self.refusal and example.messages and not is_whole:
            self.problems.append((example.place, self.refusal))
            return []
        self.dropped += not fitting
        self.cut += bool(fitting) and not is_whole
        return fitting

    def finish(self, *, skip_bad: bool | None) -> None:
        """`skip_bad` is None for a command that has no such option."""
        if skip_bad is None:
            report_bad_records(self.path, self.problems, skip=False, way_out="")
        report_bad_records(self.path, self.problems, skip=bool(skip_bad) and len(self.problems) < self.count)
        if self.dropped + len(self.problems) == self.count:
            raise UsageError(
                f"no example in {self.path} has a reply within its first {self.max_length} tokens; shorten them, or "
                "raise --max-length if the model has more positions"
            )
        if self.cut or self.dropped:
            logger.warning(
                "of %d examples, %d were cut to %d tokens and %d were dropped, as their replies begin later",
                *(self.count, self.cut, self.max_length, self.dropped),
            )


@dataclass(frozen=True)
class Tokenized:
    examples: list[TokenizedExample]
    cut: int
    dropped: int


def tokenize(
    examples: Sequence[Example], tokenizer: Any, chat: ChatSetup | None, *, skip_bad: bool, **options: Any
) -> Tokenized:
    """All at once. `options` are those of `Tokenizing`."""
    file = Tokenizing(tokenizer=tokenizer, chat=chat, **options)
    kept = [sequence for example in progress_bar("Tokenising", examples) for sequence in file.add(example)]
    file.finish(skip_bad=skip_bad)
    if chat:
        _say_what_the_template_leaves_out(examples, dialect_of(tokenizer))
    return Tokenized(kept, file.cut, file.dropped)


def prompt_ids(example: Example, tokenizer: Any, max_tokens: int | None = None) -> list[int]:
    """The ids after which the model is to write the example's last reply."""
    messages = [message.for_template() for message in example.messages[:-1]]
    return encode_prompt(tokenizer, messages, tools=example.tools, options=example.options, max_tokens=max_tokens)


def opening_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    return [token for token in encode_text(tokenizer, "") if token != tokenizer.eos_token_id]


def _in_windows(example: Example, tokenizer: Any, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    ids, targets = _text(example, tokenizer, None)
    if len(ids) < size:
        return iter([(ids, targets)])
    opening = opening_ids(tokenizer)
    opening = opening if ids[: len(opening)].tolist() == opening else []
    return windows([ids[len(opening) :].tolist(), targets[-1:].tolist()], opening, size)


def _fit(
    sequences: Iterator[tuple[np.ndarray, np.ndarray]], max_length: int, source: int
) -> tuple[list[TokenizedExample], bool]:
    """As much of each sequence as is trained and fits, and whether that is all."""
    kept: list[TokenizedExample] = []
    is_whole = True
    for ids, targets in sequences:
        # The last target is a token of the example too.
        trained = np.flatnonzero(targets != UNTRAINED)
        fitting = trained[trained < max_length - 1]
        if not len(fitting):
            return kept, False  # Later replies begin later still.
        is_whole &= len(fitting) == len(trained)
        end = fitting[-1] + 1
        kept.append(TokenizedExample(ids[:end].copy(), targets[:end].copy(), source))
    return kept, is_whole


def _text(
    example: Example, tokenizer: Any, max_length: int | None, as_letters: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    if not as_letters and (turns := encode_turns(tokenizer, example.text, max_tokens=max_length)):
        is_closed = example.text.rstrip().endswith(
            (*reply_format(tokenizer).ends, tokenizer.special_tokens_map["eos_token"])
        )
        turns += [] if is_closed else [tokenizer.eos_token_id]
        return np.array(turns[:-1], np.int32), np.array(turns[1:], np.int32)
    ids, opening = encode_text(tokenizer, example.text, max_tokens=max_length), opening_ids(tokenizer)
    if opening and ids[: len(opening)] != opening and ids[-len(opening) :] == opening:
        # Such a tokenizer makes a prompt, all of which sees itself. What is to be predicted must come after it.
        ids = [*opening, *ids[: -len(opening)]]
    if ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    inputs, targets = np.array(ids[:-1], np.int32), np.array(ids[1:], np.int32)
    # Of the tokens that open every text, the second says nothing about this one.
    targets[: max(len(opening) - 1, 0)] = UNTRAINED
    return inputs, targets


def _joined(
    sequences: Iterator[tuple[np.ndarray, np.ndarray]], max_length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One sequence in place of several, where each begins with the one before."""
    held: tuple[np.ndarray, np.ndarray] | None = None
    for ids, targets in sequences:
        end = int(np.flatnonzero(held[1] != UNTRAINED).max(initial=-1)) + 1 if held else 0
        # One that is too long stays apart, so that its reader sees what was lost.
        fits = held and len(ids) < max_length
        if held and fits and np.array_equal(held[0][:end], ids[:end]) and (targets[:end] == UNTRAINED).all():
            targets[:end] = held[1][:end]
        elif held:
            yield held
        held = ids, targets
    if held:
        yield held


def _conversation(
    example: Example, tokenizer: Any, chat: ChatSetup, max_length: int, as_first_version: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each reply is trained once, after the prompt that it would be served."""
    messages, done = example.messages, 0
    given = [message.for_template() for message in messages]
    dialect = dialect_of(tokenizer, with_tools=uses_tools(given, example.tools))
    stand_alone = not as_first_version and replies_stand_alone(tokenizer, given, example.tools, example.options)
    form = reply_format(tokenizer, with_tools=any("tool_calls" in one for one in given), options=example.options)
    # In a history, an answer's end may be the next speaker's token, in whose place the stop token is taught.
    stop_ids = (*chat.all_stop_ids, *control_ids(tokenizer, form.ends[not stand_alone :]).values())
    lengths = [len(messages)]
    if as_first_version:
        lengths, stop_ids = list(sequence_lengths(example, dialect)), chat.all_stop_ids
    elif stand_alone or dialect.marks_only_last_reply:
        lengths = [place for place, one in enumerate(messages, 1) if one.role == "assistant" and one.trained] or lengths
    for length in lengths:
        encoded = encode_conversation(
            tokenizer,
            given[:length],
            tools=example.tools,
            options=example.options,
            max_tokens=max_length,
            stop_ids=stop_ids,
            as_served=stand_alone,
        )
        replies = encoded.replies
        is_all_wanted = not done and all(message.trained for message in messages)
        if not replies or (replies[0].message is None and not is_all_wanted):
            raise UsageError("the replies cannot be told apart in what the chat template makes of them")
        ids = np.array(encoded.ids, np.int32)
        targets = np.full_like(ids, UNTRAINED)
        for reply, following in zip(replies, [*replies[1:], None], strict=True):
            if reply.message is None or (reply.message >= done and messages[reply.message].trained):
                goes_on = following and _leads_to_call(messages, reply.message, following.message)
                start, end = max(reply.start, 1), following.start if following and goes_on else reply.end
                targets[start - 1 : end - 1] = ids[start:end]
                if not goes_on and (start >= end or ids[end - 1] not in stop_ids):
                    targets[end - 1] = chat.taught_stop_id
        yield ids, targets
        done = length


def _leads_to_call(messages: Sequence[Message], first: int | None, second: int | None) -> bool:
    """Where a call is a message of its own, the model writes the marker between what it says and the call."""
    if first is None or second != first + 1:
        return False
    return messages[first + 1].trained and "metadata" in messages[first + 1].extras


def _say_what_the_template_leaves_out(examples: Sequence[Example], dialect: Dialect) -> None:
    messages = [message for example in examples for message in example.messages]
    if any("name" in message.extras and message.role != "tool" for message in messages) and not dialect.shows_names:
        logger.warning("the chat template has no place for a speaker's 'name', so that field has no effect")
    if any("reasoning_content" in message.extras for message in messages) and not dialect.takes_reasoning:
        logger.info(
            "The chat template has no place for reasoning, so it opens the reply, in %s tags.",
            (dialect.tags or THINK_TAGS)[0],
        )

"""Where a tuning run of version 1 ended its sequences. It resumes only on the very tokens that it began with."""

from collections.abc import Iterator

from lmkin.data.examples import Example
from lmkin.text.dialect import Dialect, Message
from lmkin.text.formats import THINK_TAGS
from lmkin.text.samples import REPLY, THOUGHT, USER

_THINKING = {**REPLY, "reasoning_content": THOUGHT}


def sequence_lengths(example: Example, dialect: Dialect) -> Iterator[int]:
    """In messages. A sequence ended where later turns would have hidden a reply's reasoning or changed its past."""
    messages = example.messages
    given = [message.for_template() for message in messages]
    moves, has_reasoning = dialect.marks_only_last_reply or dialect.moves_context(given, example.tools), False
    for length, message in enumerate(messages[:-1], 1):
        is_trained = message.role == "assistant" and message.trained
        has_reasoning |= is_trained and ("reasoning_content" in message.extras or THINK_TAGS[1] in message.content)
        if is_trained if moves else has_reasoning and not _keeps_reasoning(dialect, messages[length].role):
            has_reasoning = False
            yield length
    yield len(messages)


def _keeps_reasoning(dialect: Dialect, next_role: str) -> bool:
    def shows(*later: Message) -> bool:
        return THOUGHT in dialect.probe(*(message for _, message in dialect.adapt([USER, *later, REPLY], None)[0]))

    if shows(_THINKING, USER):
        return True
    call = {**_THINKING, "tool_calls": [{"name": "probe", "arguments": {}}]}
    return next_role != "user" and dialect.call_style is not None and shows(call, {"role": "tool", "content": "."})

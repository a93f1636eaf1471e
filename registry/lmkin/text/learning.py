"""Learning a `ReplyFormat` from a chat template, and proving it: what the template writes must be read back."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import regex

from lmkin.errors import UsageError
from lmkin.hookspecs import ToolCallFormat
from lmkin.text.call_learning import NAMES, as_call_format, calling, guesses, variants
from lmkin.text.dialect import Message
from lmkin.text.formats import MARKER, CallFormat, ReplyFormat
from lmkin.text.reply_parts import ReplySorter
from lmkin.text.samples import ANSWER, REPLY, THOUGHT, THOUGHT_MARKER, USER, Samples, shared_end, shared_start
from lmkin.text.scanning import loosely
from lmkin.text.thoughts import spaced

# One value of each kind, among them texts that would be taken for something else.
_ARGUMENTS = {
    "text": 'Say "hi", it\'s <b>é</b> & {x: 1} in C:\\new\n\n  y=2',
    "digits": "42",
    "count": 7,
    "ratio": -0.5,
    "flag": False,
    "list": ["a b", "c"],
    "nested": {"inner": [1, True], "label": "x"},
}
_TYPES = ("string", "string", "integer", "number", "boolean", "array", "object")
_PROPERTIES = {key: {"type": kind, "description": "A value"} for key, kind in zip(_ARGUMENTS, _TYPES, strict=True)}
_PROPERTIES["list"] |= {"items": {"type": "string"}}  # type: ignore[dict-item]
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": _SCHEMA}} for name in NAMES
]
_ANSWER_TAGS = regex.compile("</?(answer|response)>")
_REFUSAL = (
    "lmkin cannot read the calls that this model's chat template writes, so it does not offer the model tools: {}. "
    "Use a chat template that writes calls as the model does, or a plugin that states their format."
)


def learn_replies(samples: Samples) -> ReplyFormat:
    """All but calls."""
    if not samples.written(REPLY):  # A template for tools may fail without any.
        samples = samples.with_tools(TOOLS)
    before, found, tail = samples.written(REPLY).partition(ANSWER)
    reasoning = _reasoning(samples) or (samples.dialect.tags and _mentioned(samples.dialect.tags, samples.prompted))
    # Where it also closes the reasoning, it cannot end the reply.
    end = samples.end if found and not (reasoning and samples.end in reasoning[1]) else ""
    closer = tail.partition(end)[0] if end else samples.without_next_turn(tail) * bool(MARKER.search(tail))
    form = ReplyFormat(reasoning=reasoning, ends=(end,) if end else ())
    answers = [(without_empty_block(form, before) if found else "", closer)]
    if reasoning and _ANSWER_TAGS.search(samples.dialect.template):
        # Some ask in their system message for the answer in tags too.
        asked = samples.dialect.probe(USER, prompt=True, **samples.with_reasoning_on().options)
        answers += [(f"<{name}>", f"</{name}>") for name in dict.fromkeys(_ANSWER_TAGS.findall(asked))]
    return _with_controls(replace(form, answers=tuple(answers)), samples)


def learn_calls(
    samples: Samples, plain: ReplyFormat, stated: ToolCallFormat | None, *, guess: bool = True
) -> ReplyFormat:
    """`plain` with the first format of calls that the round trip proves, or else with the reason why none is."""
    try:
        samples.dialect.adapt([], TOOLS)
    except UsageError as error:
        return replace(plain, refusal=str(error))
    samples = samples.with_tools(TOOLS)
    if samples.dialect.call_style is None:
        return replace(plain, refusal=_REFUSAL.format("it does not write an assistant's tool_calls"))
    form = replace(plain, ends=tuple(dict.fromkeys(filter(None, (*plain.ends, _end_of_calls(samples, plain))))))

    def written(message: Message) -> str:
        return without_empty_block(form, up_to_end(form, samples.written(message))[0])

    # Words before a call may have a channel of their own.
    opener, found, rest = written(calling({}, content=ANSWER)).partition(ANSWER)
    if (
        found
        and NAMES[0] in rest
        and MARKER.search(opener)
        and opener not in (form.answers[0][0], *(form.reasoning or ()))
    ):
        form = replace(form, answers=(*form.answers, (opener, "")))
    candidates = [*guesses(written, several=samples.dialect.takes_several_calls)] if guess else []
    candidates += [as_call_format(stated)] if stated else []
    faults = {place: next(_faults(samples, replace(form, calls=one)), "") for place, one in enumerate(candidates)}
    proven = [candidates[place] for place, fault in faults.items() if not fault]
    if not proven:
        return replace(plain, refusal=_REFUSAL.format(next(iter(faults.values()), "its form is none that lmkin knows")))
    between_channels = form.reasoning[1] if form.reasoning else ""
    others = [one for one in proven[1:] if stated and one is candidates[-1]]
    others += variants(proven[0], samples.dialect.template, between_channels)
    if any("<|channel|>commentary" in one.call for one in others):
        form = replace(form, answers=(*form.answers, ("<|channel|>commentary<|message|>", between_channels)))
    return _with_controls(replace(form, calls=proven[0], variants=tuple(others)), samples)


def up_to_end(form: ReplyFormat, text: str) -> tuple[str, str]:
    """What comes before the first of the format's ends, and that end."""
    place, end = min(((text.find(end), end) for end in form.ends if end in text), default=(len(text), ""))
    return text[:place], end


def without_empty_block(form: ReplyFormat, text: str) -> str:
    """Some templates write the markers of reasoning, or only the closing one, for a reply that has none."""
    if not form.reasoning:
        return text
    opener, closer = map(loosely, form.reasoning)
    block = regex.match(rf"(?s)\s*(?:(?:{opener}\s*)?{closer}|{opener}(?!.*{closer}))\n*", text)
    return text[block.end() :] if block else text


def _reasoning(samples: Samples) -> tuple[str, str] | None:
    """From a reply with reasoning, beside the same without."""
    if not samples.dialect.takes_reasoning:
        return None
    thinking = samples.with_reasoning_on()
    for source, message, goal in ((thinking, REPLY, ANSWER), (thinking.with_tools(TOOLS), calling({}), NAMES[0])):
        opener, found, rest = source.written({**message, "reasoning_content": THOUGHT}).partition(THOUGHT)
        if not found or goal not in rest:
            continue
        between, plain = rest.partition(goal)[0], source.written(message).partition(goal)[0]
        if plain.strip().endswith(between.strip()):  # It writes the closer either way.
            marker = THOUGHT_MARKER.search(between)
            following = between[marker.end() :].lstrip() if marker else ""
        else:
            following = shared_end(between, plain).lstrip()
        closer, opener = between[: len(between) - len(following)], opener if opener.strip() else source.prompted
        if opener.strip() and closer.strip():
            return opener, closer
    return None


def _mentioned(tags: tuple[str, str], prompted: str) -> tuple[str, str]:
    opener, closer = spaced(tags)
    return prompted if prompted.strip() == tags[0] else opener, closer


def _end_of_calls(samples: Samples, plain: ReplyFormat) -> str:
    """Some formats end a reply that calls with a token of its own."""
    message = calling({"count": 73519})
    tail = samples.without_next_turn(samples.written(message).partition("73519")[2])
    if up_to_end(plain, tail)[1]:
        return ""
    result = {"role": "tool", "content": ANSWER}
    in_history = samples.written(message, result).partition("73519")[2]
    inside = samples.written(calling({"count": 1}, {"count": 73519})).partition("73519")[0]
    last = samples.controls.findall(tail)[-1:]
    is_final = (
        last and tail.rstrip().endswith(last[0]) and not (samples.dialect.takes_several_calls and last[0] in inside)
    )
    closes_turns = samples.written(REPLY).partition(ANSWER)[2].strip()
    if is_final and (
        closes_turns or not in_history.startswith(tail) or not samples.first_token(in_history[len(tail) :])
    ):
        return str(last[0])
    following = samples.first_token(in_history[len(shared_start(tail, in_history)) :])
    return following if following not in inside else ""


def _faults(samples: Samples, form: ReplyFormat) -> Iterator[str]:
    """The round trip."""
    cases: dict[str, Message] = {
        "a call with arguments of every type": calling(_ARGUMENTS),
        "a call without arguments": calling({}),
        "a call after some text": calling({"count": 1}, content=ANSWER),
        "a plain answer": REPLY,
    }
    if form.calls and form.calls.separator is not None and samples.dialect.takes_several_calls:
        cases["a reply with two calls"] = calling({"digits": "1"}, _ARGUMENTS)
    elif samples.dialect.takes_several_calls:
        yield "two calls cannot be told apart"
    if form.reasoning and samples.dialect.takes_reasoning:
        cases["a call after reasoning"] = calling({"count": 1}, reasoning_content=THOUGHT)
    for description, message in cases.items():
        text = up_to_end(form, samples.written(message))[0]
        if NAMES[0] not in text and message.get("content") and message is not REPLY:
            continue  # The text and the call are two turns.
        is_prompted = form.reasoning and THOUGHT in text and form.reasoning[0].strip() not in text
        parts = ReplySorter(form, dict.fromkeys(NAMES, _SCHEMA), begun=samples.prompted if is_prompted else "").add(
            text, last=True
        )
        calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in parts.calls]
        # A template may leave out the words beside a call, or write them as reasoning.
        words = "".join(word for word in (THOUGHT, ANSWER) if word in text)
        is_right = _exact(calls) == _exact([call["function"] for call in message.get("tool_calls", ())])
        if not is_right or (parts.reasoning + parts.text).strip() != words or THOUGHT in parts.text:
            yield f"{description} is not read back as it was given"


def _exact(value: Any) -> str:
    """Python takes 0 for false."""
    return json.dumps(value, sort_keys=True)


def _with_controls(form: ReplyFormat, samples: Samples) -> ReplyFormat:
    texts = [*(form.reasoning or ()), *(text for pair in form.answers for text in pair), *form.ends]
    texts += [text for one in (form.calls, *form.variants) if one for text in _texts(one)]
    return replace(form, controls=frozenset(token for text in texts for token in samples.controls.findall(text)))


def _texts(form: CallFormat) -> Iterator[str]:
    for value in vars(form).values():
        yield from value.values() if isinstance(value, Mapping) else [value or ""]

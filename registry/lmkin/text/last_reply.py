"""A reply as the model writes it after the prompt that it is served, which is not always how a history shows it."""

from collections.abc import Callable, Mapping
from typing import Any

from lmkin.errors import UsageError
from lmkin.text.dialect import Message
from lmkin.text.formats import ReplyFormat
from lmkin.text.learning import without_empty_block
from lmkin.text.reply_parts import begun_in, stage
from lmkin.text.samples import ANSWER, REPLY, Samples
from lmkin.text.thoughts import split_reasoning

Prompting = Callable[[Mapping[str, Any]], str]
"""The prompt, with some more of the template's options."""


def differs_in_history(samples: Samples, form: ReplyFormat) -> bool:
    """Whether even a plain answer is written otherwise in a history than after its prompt."""
    has_block = bool(form.reasoning and samples.prompted.strip()) or bool(_empty_block(samples, form).strip())
    return has_block or form.has_channels or bool(form.answers[0][1].strip() and not samples.dialect.marks_replies)


def parted(form: ReplyFormat, message: Message) -> tuple[str, dict[str, Any]]:
    """Its reasoning, which may be unfinished, and the rest."""
    if not form.reasoning:
        return "", dict(message)
    thought, bare = split_reasoning(message, form.reasoning)
    opener, content = form.reasoning[0].strip(), str(bare.get("content") or "")
    if thought is None and content.lstrip().startswith(opener):
        return content.lstrip().removeprefix(opener).lstrip("\n") or " ", bare | {"content": ""}
    return thought if thought and thought.strip() else "", bare


def whole_reply(
    samples: Samples, form: ReplyFormat, prompting: Prompting, thought: str, bare: Message
) -> tuple[str, str]:
    """The context, and what the model is to write after it, up to the token that ends it."""
    if len(bare.get("tool_calls") or ()) > 1 and not samples.dialect.takes_several_calls:
        raise UsageError("The model's chat template takes one call at a time. Give each call a reply of its own.")
    said = without_empty_block(form, samples.written(bare))
    if not said and (bare.get("content") or bare.get("tool_calls")):
        raise UsageError("The model's chat template leaves out one of the assistant's replies.")
    if ends := [said.rindex(end) + len(end) for end in form.ends if end in said]:
        said = said[: max(ends)]
    elif form.ends:
        said += form.ends[-1 if bare.get("tool_calls") or bare.get("metadata") else 0]
    return _after_prompt(samples, form, prompting, thought.strip("\n"), said)


def continued_reply(samples: Samples, form: ReplyFormat, prompting: Prompting, thought: str, content: str) -> str:
    """A prompt that ends in the middle of a reply. Without `content`, that is in its reasoning."""
    if not (thought or content):
        return prompting({})
    said = form.answers[0][0] + content if content else None
    return "".join(_after_prompt(samples, form, prompting, thought, said))


def _after_prompt(
    samples: Samples, form: ReplyFormat, prompting: Prompting, thought: str, said: str | None
) -> tuple[str, str]:
    def split(**options: Any) -> tuple[str, str, str]:
        begun = begun_in(form, prompt := prompting(options))
        return prompt.removesuffix(begun), begun, stage(form, begun)

    turn, begun, place = split()
    opener, closer = form.reasoning or ("", "")
    switches = [name for name in samples.dialect.switches if name not in samples.options]
    if thought:
        if switches and place in ("reasoned", "answer"):
            turn, begun, place = split(**dict.fromkeys(switches, True))
        thought += "" if said is None else closer + said.lstrip("\n")
        return (turn + begun, thought) if place == "reasoning" else (turn, opener + thought)
    said, block = said or "", _empty_block(samples, form)
    if place == "reasoning" and switches and (off := split(**dict.fromkeys(switches, False)))[0] == turn:
        _, begun, place = off
    if place == "reasoning":  # No prompt closes it, so the model must learn to.
        return turn + begun, closer.lstrip() + said
    if place == "answer":
        return turn + begun, said.removeprefix(form.answers[0][0])
    # An empty block is context. Trained, it would teach the model to stop reasoning.
    if place == "start":
        return turn + block, said.removeprefix(samples.prompted)
    return turn + begun, block.removeprefix(begun) * block.startswith(begun) + said


def _empty_block(samples: Samples, form: ReplyFormat) -> str:
    before = samples.written(REPLY).partition(ANSWER)[0]
    block = before[: len(before) - len(without_empty_block(form, before))]
    return block if stage(form, block) == "reasoned" else ""

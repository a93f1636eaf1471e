"""A reply's reasoning, which a message holds in a field of its own or between tags in its text."""

import re
from collections.abc import Mapping
from typing import Any

from lmkin.text.formats import THINK_TAGS

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THOUGHT_WORD = "(?i:think|thought|reason)"
_TAGS = {
    rf"</?((?:\w+[:|])?{THOUGHT_WORD}(?:ing|s)?(?::\w+)?)>": ("<{}>", "</{}>"),
    r"\[/?(THINK)\]": ("[{}]", "[/{}]"),
    rf"<\|(?:START|END)_({THOUGHT_WORD}\w*)\|>": ("<|START_{}|>", "<|END_{}|>"),
    rf"<\|(?:begin|end)_of_({THOUGHT_WORD})\|>": ("<|begin_of_{}|>", "<|end_of_{}|>"),
    r"◁/?(think)▷": ("◁{}▷", "◁/{}▷"),
}


def tags_in(template: str) -> tuple[str, str] | None:
    """Many templates only cut reasoning out of a history, open it in the prompt, or ask for it in a system message."""
    for pattern, (opener, closer) in _TAGS.items():
        if found := re.search(pattern, template):
            return opener.format(found[1]), closer.format(found[1])
    return None


def split_reasoning(message: Mapping[str, Any], tags: tuple[str, str]) -> tuple[str | None, dict[str, Any]]:
    """Any reasoning, and the message without it."""
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
        return str(reasoning), bare
    opener, closer = (tag.strip() for tag in tags)
    if not isinstance(content := message.get("content"), str) or closer not in content:
        return None, bare
    thought, _, answer = content.partition(closer)
    return thought.lstrip().removeprefix(opener).strip("\n"), bare | {"content": answer.lstrip("\n")}


def inline_reasoning(message: Mapping[str, Any], tags: tuple[str, str] | None) -> dict[str, Any]:
    """For a template that has no place for it."""
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    opener, closer = spaced(tags or THINK_TAGS)
    return rest | {"content": opener + str(message["reasoning_content"]).strip("\n") + closer + message["content"]}


def spaced(tags: tuple[str, str]) -> tuple[str, str]:
    """With the line breaks that models write around these tags."""
    return (tags[0] + "\n", f"\n{tags[1]}\n\n") if tags == THINK_TAGS else tags

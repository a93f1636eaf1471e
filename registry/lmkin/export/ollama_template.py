"""A chat template in Go's syntax, which is Ollama's. It is worked out from what the Jinja template writes."""

import re

from jinja2 import TemplateError

from lmkin.export.model import ExportedModel
from lmkin.gguf.vocabulary_writing import added_start_token, respelled

_CONTENT = "\U000f0000"
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}


def go_template(model: ExportedModel) -> str | None:
    """`None` if the turns differ by more than their contents."""
    if not model.tokenizer.chat_template:
        return "{{ .Prompt }}"
    family = model.resolved.chat_format
    if model.mapping.ollama_template and family and family.template == model.tokenizer.chat_template:
        return _protected(model.mapping.ollama_template)
    pieces = _between_contents(model, ["user", "assistant", "user", "assistant", "user"])
    if len(pieces) != 6 or pieces[1:3] != pieces[3:5]:
        return None
    opening, before_reply, between, _, _, prompt = map(_literal, pieces)
    gap, around = _literal("\n\n"), _between_contents(model, ["system", "user"])
    # A format without a system message gets it at the start of the first question.
    before, after = map(_literal, around[:2]) if len(around) == 3 else (opening, gap)
    # When the context is full Ollama drops single messages, so the history may begin with a reply to nothing, which
    # is left out. A reply at the end is to be continued.
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ $last := "" }}{{ range $index, $message := .Messages }}{{ if eq .Role "assistant" }}'
        "{{ if or $last (eq (len (slice $.Messages $index)) 1) }}"
        f'{{{{ if eq $last "reply" }}}}{gap}{{{{ else }}}}{before_reply}{{{{ end }}}}'
        '{{ .Content }}{{ $last = "reply" }}{{ end }}{{ else if ne .Role "system" }}'
        f'{{{{ if eq $last "reply" }}}}{between}{{{{ else if $last }}}}{gap}{{{{ end }}}}'
        '{{ .Content }}{{ $last = "question" }}{{ end }}{{ end }}'
        f'{{{{ if ne $last "reply" }}}}{prompt}{{{{ end }}}}'
    )


def _between_contents(model: ExportedModel, roles: list[str]) -> list[str]:
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    try:
        rendered = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return []
    start = added_start_token(model.tokenizer)
    if start is not None:  # Ollama adds it.
        rendered = rendered.removeprefix(model.tokenizer.convert_ids_to_tokens(start))
    return respelled(rendered, model.mapping.gguf_spellings).split(_CONTENT)


def _literal(text: str) -> str:
    return '{{ "' + "".join(_ESCAPES.get(one) or _visible(one) for one in text) + '" }}' if text else ""


def _visible(character: str) -> str:
    """Ollama's parser drops what does not print, such as U+3000, a no-break space or a joiner."""
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _protected(template: str) -> str:
    """A plugin's template with such characters escaped, within its actions and between them."""
    parts = re.split(r'(\{\{(?:"(?:[^"\\]|\\.)*"|[^"])*?\}\})', template)
    return "".join(
        "".join(
            one if one.isprintable() or one in "\n\t" else _visible(one) if place % 2 else _literal(one) for one in part
        )
        for place, part in enumerate(parts)
    )

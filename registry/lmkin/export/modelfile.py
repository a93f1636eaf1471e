"""An Ollama Modelfile. Ollama's templates are Go's, so ours is worked out from what the Jinja template writes."""

import json
import logging
from pathlib import Path

from jinja2 import TemplateError

from lmkin.export.gguf_vocabulary import added_start_token, respelled
from lmkin.export.model import ExportedModel

logger = logging.getLogger(__name__)

_PARAMETERS = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}
_CONTENT = "\U000f0000"


def path_beside(gguf: Path) -> Path:
    """`Modelfile`, which `ollama create` finds by itself, unless another model has that name in this folder."""
    plain = gguf.with_name("Modelfile")
    return (
        plain
        if plain != gguf and (not plain.exists() or is_for(plain, gguf))
        else gguf.with_name(f"{gguf.name}.Modelfile")
    )


def is_for(path: Path, gguf: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(f"{_from_line(gguf)}\n".encode())


def _from_line(gguf: Path) -> str:
    return f'FROM "./{gguf.name}"' if " " in gguf.name else f"FROM ./{gguf.name}"


def text(model: ExportedModel, gguf: Path, context_length: int) -> str:
    lines = [_from_line(gguf)]
    template = _go_template(model) if model.tokenizer.chat_template else "{{ .Prompt }}"
    if template is None:
        logger.warning(
            "The chat template has no simple Ollama form. Add a TEMPLATE to the Modelfile before you use it."
        )
    else:
        lines.append(f'TEMPLATE """{template}"""')
    stops = model.tokenizer.convert_ids_to_tokens(model.stop_ids)
    lines += [f'PARAMETER stop "{respelled(stop, model)}"' for stop in stops if stop]
    lines += [f"PARAMETER {name} {model.sampling[key]}" for key, name in _PARAMETERS.items() if key in model.sampling]
    lines.append(f"PARAMETER num_ctx {min(context_length, 4096)}")
    return "\n".join(lines) + "\n"


def _between_contents(model: ExportedModel, roles: list[str]) -> list[str]:
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    try:
        rendered = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return []
    start = added_start_token(model)
    if start is not None:  # Ollama adds it.
        rendered = rendered.removeprefix(model.tokenizer.convert_ids_to_tokens(start))
    return respelled(rendered, model).split(_CONTENT)


def _literal(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _go_template(model: ExportedModel) -> str | None:
    family = model.resolved.chat_format
    if model.mapping.ollama_template and family and family.template == model.tokenizer.chat_template:
        return model.mapping.ollama_template
    pieces = _between_contents(model, ["user", "assistant", "user", "assistant", "user"])
    if len(pieces) != 6 or pieces[1:3] != pieces[3:5]:
        return None
    opening, before_reply, between, _, _, prompt = pieces
    first_round = _literal(opening)
    with_system = _between_contents(model, ["system", "user"])
    if len(with_system) == 3:
        system = f"{_literal(with_system[0])}{{{{ $.System }}}}{_literal(with_system[1])}"
        first_round = f"{{{{ if $.System }}}}{system}{{{{ else }}}}{first_round}{{{{ end }}}}"
    return (
        '{{ $round := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ $round = print $round "." }}'
        f"{{{{ if eq (len $round) 1 }}}}{first_round}{{{{ else }}}}{_literal(between)}{{{{ end }}}}{{{{ .Content }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{_literal(before_reply)}{{{{ .Content }}}}{{{{ end }}}}{{{{ end }}}}'
        f"{_literal(prompt)}"
    )

"""The Ollama Modelfile beside a GGUF file."""

import logging
from pathlib import Path

from lmkin.checkpoints.atomic import atomic_file, check_target
from lmkin.export.go_syntax import action
from lmkin.export.model import ExportedModel
from lmkin.export.ollama_template import format_lines, template_line
from lmkin.gguf.vocabulary_writing import respelled

logger = logging.getLogger(__name__)

_PARAMETERS = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_PARAMETERS |= {"repetition_penalty": "repeat_penalty"}
_LONGEST = 2**20
_NO_TEMPLATE = "The chat template has no simple Ollama form. Write the TEMPLATE in the Modelfile before you use it."


class Modelfile:
    """Made before the GGUF file is written, so that it is refused early, and written after it."""

    def __init__(self, model: ExportedModel, gguf: Path, context_length: int, *, overwrite: bool) -> None:
        self._gguf, self._overwrite = gguf, overwrite
        self._content = _text(model, gguf, context_length).encode(errors="surrogateescape")
        if not self._is_current(path := self._path()):
            check_target(path, overwrite=overwrite, folder=False)

    @property
    def size(self) -> int:
        return len(self._content)

    def write(self) -> Path:
        path = self._path()
        if not self._is_current(path):
            with atomic_file(path, overwrite=self._overwrite and path.exists()) as staged:
                staged.write_bytes(self._content)
        if path.name != "Modelfile":
            logger.warning("The folder's Modelfile is left as it is. Run `ollama create NAME -f %s`.", path.name)
        return path

    def _path(self) -> Path:
        """`Modelfile`, which `ollama create` finds by itself, unless that one is another model's or has been edited."""
        plain = self._gguf.with_name("Modelfile")
        is_ours = self._overwrite and _from_line(self._gguf).encode(errors="surrogateescape") in _lines(plain)
        if plain != self._gguf and (not plain.exists() or is_ours or self._is_current(plain)):
            return plain
        return self._gguf.with_name(f"{self._gguf.name}.Modelfile")

    def _is_current(self, path: Path) -> bool:
        return _lines(path) == self._content.splitlines()


def _lines(path: Path) -> list[bytes]:
    """Whatever line ends and byte order mark an editor gave it."""
    is_readable = path.is_file() and path.stat().st_size <= _LONGEST
    return path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if is_readable else []


def _from_line(gguf: Path) -> str:
    return f'FROM "./{gguf.name}"' if " " in gguf.name else f"FROM ./{gguf.name}"


def _text(model: ExportedModel, gguf: Path, context_length: int) -> str:
    if not gguf.name.isprintable():
        logger.warning("A Modelfile cannot name %r. Rename the file for Ollama, and mend the FROM line.", gguf.name)
    lines = [_from_line(gguf)]
    if (chat := format_lines(model)) is None:
        logger.warning("%s", _NO_TEMPLATE)
    # With no template at all, Ollama would answer in a format of its own choice. One that is undefined makes it refuse.
    lines += chat or [template_line(action(f'template "{_NO_TEMPLATE}" .Prompt'))]
    family, tokens = model.resolved.chat_format, model.tokenizer.convert_ids_to_tokens(model.stop_ids)
    texts = family.stop_strings if family and model.tokenizer.chat_template else ()
    for stop in (*(respelled(token, model.mapping.gguf_spellings) for token in tokens if token), *texts):
        if stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            logger.warning("A Modelfile cannot spell the stop token %r, so Ollama may write past it.", stop)
    lines += [f"PARAMETER {name} {model.sampling[key]}" for key, name in _PARAMETERS.items() if key in model.sampling]
    lines.append(f"PARAMETER num_ctx {min(context_length, 4096)}")
    return "\n".join(lines) + "\n"

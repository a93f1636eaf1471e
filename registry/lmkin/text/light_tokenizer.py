"""A tokenizer that opens without transformers, from what a low-bit folder saves of the full one."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lmkin.checkpoints.checksum import size_and_crc
from lmkin.checkpoints.jsonfile import read_optional_json, write_json
from lmkin.checkpoints.side_files import (
    LIGHT_TOKENIZER_FILES,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    as_chat_template,
    read_templates,
    side_files,
    utf8_path,
)
from lmkin.checkpoints.textfile import read_text
from lmkin.errors import CheckpointError, LmkinError
from lmkin.host.resolve import ResolvedModel

_BACKEND, _RECORD = LIGHT_TOKENIZER_FILES
_TEMPLATE = "chat_template.jinja"
_FORMAT_VERSION = 1


@dataclass(eq=False)
class LightTokenizer:
    """As much of a transformers tokenizer as lmkin needs to converse."""

    backend_tokenizer: Tokenizer
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, Any]

    def convert_tokens_to_ids(self, token: str | None) -> int | None:
        return None if token is None else self.backend_tokenizer.token_to_id(token)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("_token"):
            self.special_tokens_map[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """`eos_token`, `eos_token_id` and their like."""
        if name.endswith("_token"):
            return self.special_tokens_map.get(name)
        if not name.endswith("_token_id"):
            raise AttributeError(name)
        return self.convert_tokens_to_ids(self.special_tokens_map.get(name.removesuffix("_id")))


def save_light_tokenizer(resolved: ResolvedModel, tokenizer: Any) -> None:
    """Write the `tokenizer` that was loaded from this folder into it, with checksums of all that it was made from."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    tokenizer.backend_tokenizer.save(str(utf8_path(resolved.folder) / _BACKEND), pretty=False)
    record = {
        "format_version": _FORMAT_VERSION,
        "made_from": _sources(resolved, resolved.folder),
        "family_template": _family_template(resolved),
        "template_file": _template_file(resolved.folder),
        "chat_template": tokenizer.chat_template,
        "special_tokens": dict(tokenizer.special_tokens_map),
    }
    write_json(resolved.folder / _RECORD, record)


def light_tokenizer(described: ResolvedModel, base: ResolvedModel) -> LightTokenizer | None:
    """That of `described`, where an adapter's files may lie over `base`'s. `None` unless it is surely the true one."""
    if base.gguf and (described is base or _checksums(described.folder) == _checksums(base.folder)):
        return _from_plain_files(described)
    return _from_saved_copy(described, base.folder)


def _from_saved_copy(described: ResolvedModel, saved_in: Path) -> LightTokenizer | None:
    try:
        record = read_optional_json(saved_in / _RECORD)
        if record.get("format_version") != _FORMAT_VERSION or record["made_from"] != _sources(described, saved_in):
            return None
        template, now = record["chat_template"], _template_file(described.folder)
        if now != record["template_file"]:
            # An edited or added template file wins, unless the plugin had its own ideas about the earlier one.
            if not now or isinstance(template, dict) or record["template_file"] not in (None, template):
                return None
            template = now
        elif now is None and record["family_template"] != _family_template(described):
            return None
        return LightTokenizer(_read_backend(saved_in, _BACKEND), template, dict(record["special_tokens"]))
    except (LmkinError, OSError, KeyError, TypeError, ValueError):
        return None  # The full tokenizer does not need these files.


def _from_plain_files(described: ResolvedModel) -> LightTokenizer | None:
    """From the files that lmkin has just made of a GGUF's vocabulary. `None` if the plugin may add a template."""
    folder = described.folder
    template, settings = as_chat_template(read_templates(folder)), read_optional_json(folder / TOKENIZER_CONFIG)
    settings |= (described.entry and described.entry.ask("special_tokens")) or {}
    named = {key: text for key, text in settings.items() if key.endswith("_token") and isinstance(text, str)}
    if "eos_token" not in named or (template is None and described.chat_format):
        return None
    return LightTokenizer(_read_backend(folder, "tokenizer.json"), template, {"pad_token": named["eos_token"]} | named)


def _read_backend(folder: Path, name: str) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(utf8_path(folder) / name))
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{folder / name} cannot be loaded: {error}") from error


def _template_file(folder: Path) -> str | None:
    return read_text(folder / _TEMPLATE) if (folder / _TEMPLATE).is_file() else None


def _family_template(resolved: ResolvedModel) -> str:
    return _checksum(resolved.chat_format.template.encode() if resolved.chat_format else b"")


def _sources(resolved: ResolvedModel, saved_in: Path) -> dict[str, Any]:
    files = _checksums(resolved.folder) | {_BACKEND: _checksum(saved_in / _BACKEND)}
    return {"model": resolved.model_type, "files": files}


def _checksums(folder: Path) -> dict[str, str]:
    files = side_files(folder, (*TOKENIZER_FILES, *TEMPLATE_FILES))
    return {name: _checksum(file) for name, file in files.items() if name != _TEMPLATE}


def _checksum(source: Path | bytes) -> str:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as stream:
        return "{}:{:08x}".format(*size_and_crc(stream))

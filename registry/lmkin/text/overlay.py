"""The side files of a base with an adapter on it. Chat loads its tokenizer from these, and a merge writes them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    copy_files,
    matches,
    side_files,
    temporary_folder,
)
from lmkin.host.resolve import ResolvedModel
from lmkin.text.profile import as_ids, stored_settings, with_stop_ids

_FROM_ADAPTER = (*TOKENIZER_FILES, "tokenization_*.py", "normalizer.json", *TEMPLATE_FILES, *PROCESSOR_FILES)


@dataclass
class SideFiles:
    copied: dict[str, Path]
    edited: dict[str, dict[str, Any]] = field(default_factory=dict)
    """JSON that is written in place of a copy."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.copied.values())

    def has(self, patterns: tuple[str, ...]) -> bool:
        return any(matches(name, patterns) for name in self.copied)

    def read(self, name: str) -> dict[str, Any]:
        return self.edited.get(name) or (read_json(self.copied[name]) if name in self.copied else {})

    def edit(self, name: str, content: dict[str, Any]) -> None:
        """A file whose content would not change stays a copy, byte for byte."""
        if content != self.read(name):
            self.edited[name] = content

    def write(self, folder: Path) -> None:
        copy_files({name: file for name, file in self.copied.items() if name not in self.edited}, folder)
        for name, content in self.edited.items():
            write_json(folder / name, content)

    def as_model(self, base: ResolvedModel) -> ResolvedModel:
        """`base` in a folder that has these files, and no weights."""
        self.write(folder := temporary_folder())
        return replace(base, folder=folder)


def with_adapter(base: ResolvedModel, adapter: Path, *, same_framework: bool = True) -> SideFiles:
    """The adapter's tokenizer, template, processor and generation settings win. The stop tokens are those of both."""
    ours, theirs = (
        SideFiles(side_files(base.folder)),
        SideFiles(side_files(adapter, _FROM_ADAPTER if same_framework else ())),
    )
    # A file of the base that is left beside the adapter's could outrank it on loading.
    stale: tuple[str, ...] = ()
    if theirs.has(VOCABULARY_FILES):
        stale += tuple(name for name in TOKENIZER_FILES if name != TOKENIZER_CONFIG)
    elif "eos_token" in theirs.read(TOKENIZER_CONFIG):
        stale += ("special_tokens_map.json",)
    if theirs.has(TEMPLATE_FILES) or theirs.read(TOKENIZER_CONFIG).get("chat_template"):
        stale += TEMPLATE_FILES
    files = SideFiles({name: file for name, file in ours.copied.items() if not matches(name, stale)} | theirs.copied)
    template = ours.read(TOKENIZER_CONFIG).get("chat_template")
    if template and not theirs.has(TEMPLATE_FILES) and not files.read(TOKENIZER_CONFIG).get("chat_template"):
        files.edit(TOKENIZER_CONFIG, {**files.read(TOKENIZER_CONFIG), "chat_template": template})

    own = SideFiles(side_files(adapter)).read(GENERATION_CONFIG)
    own = {key: value for key, value in own.items() if same_framework or key.endswith("_token_id")}
    inherited = stored_settings(base)
    stored = as_ids(inherited.get("eos_token_id", base.config.get("eos_token_id")))
    end, old_end = (token_text(side.read(TOKENIZER_CONFIG).get("eos_token")) for side in (theirs, ours))
    stops = as_ids(own.get("eos_token_id"), added_token_ids(files).get(end) if end and end != old_end else None, stored)
    if inherited | own != inherited or set(stops) != set(stored):
        ids = {} if ours.has((GENERATION_CONFIG,)) else _token_ids(base.config)
        files.edit(GENERATION_CONFIG, with_stop_ids(ids | inherited | own, stops) if stops else inherited | own)
    return files


def _token_ids(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}


def added_token_ids(files: SideFiles) -> dict[str, int]:
    listed = files.read(TOKENIZER_CONFIG).get("added_tokens_decoder")
    if isinstance(listed, dict) and listed:
        return {str(token_text(token)): int(index) for index, token in listed.items() if index.isdecimal()}
    entries = files.read("tokenizer.json").get("added_tokens")
    pairs = (
        [(e.get("content"), e.get("id")) for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []
    )
    return {str(text): i for text, i in pairs or files.read("added_tokens.json").items() if isinstance(i, int)}


def token_text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None

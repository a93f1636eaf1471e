"""The side files of a merged folder: the base's, except where the adapter brings its own."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.side_files import (
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    copy_files,
    matches,
    side_files,
    without_dead_auto_map,
)
from lmkin.merging.recipe import Plan

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_EXTRAS = ("tokenization_*.py", "normalizer.json")

logger = logging.getLogger(__name__)


@dataclass
class Companions:
    copied: dict[str, Path]
    edited: dict[str, dict[str, Any]] = field(default_factory=dict)
    """JSON that is written in place of a copy."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.copied.values())

    def read(self, name: str) -> dict[str, Any]:
        return self.edited[name] if name in self.edited else _read(self.copied, name)

    def edit(self, name: str, content: dict[str, Any]) -> None:
        """A file whose content would not change stays a copy, byte for byte."""
        if content != self.read(name):
            self.edited[name] = content

    def write(self, folder: Path) -> None:
        copy_files({name: file for name, file in self.copied.items() if name not in self.edited}, folder)
        for name, content in self.edited.items():
            write_json(folder / name, content)


def choose_companions(base: Path, adapter: Path, plan: Plan, same_framework: bool) -> Companions:
    ours = side_files(base)
    wanted = (*TOKENIZER_FILES, *_TOKENIZER_EXTRAS, *TEMPLATE_FILES, *PROCESSOR_FILES, GENERATION_CONFIG)
    theirs = {name: file for name, file in side_files(adapter).items() if matches(name, wanted)}
    if not same_framework:
        if any(matches(name, VOCABULARY_FILES) for name in theirs):
            logger.warning("The tokenizer in %s is saved for PaddleNLP, so the output keeps the base's", adapter)
        theirs = {name: file for name, file in theirs.items() if name == GENERATION_CONFIG}

    # A file of the base that is left beside the adapter's could outrank it on loading.
    stale: tuple[str, ...] = ()
    if any(matches(name, VOCABULARY_FILES) for name in theirs):
        stale += tuple(name for name in TOKENIZER_FILES if name != TOKENIZER_CONFIG)
    elif "eos_token" in _read(theirs, TOKENIZER_CONFIG):
        stale += ("special_tokens_map.json",)
    has_template = any(matches(name, TEMPLATE_FILES) for name in theirs)
    if has_template or _read(theirs, TOKENIZER_CONFIG).get("chat_template"):
        stale += TEMPLATE_FILES
    companions = Companions({name: file for name, file in ours.items() if not matches(name, stale)} | theirs)

    template = _read(ours, TOKENIZER_CONFIG).get("chat_template")
    if template and not has_template and not companions.read(TOKENIZER_CONFIG).get("chat_template"):
        companions.edit(TOKENIZER_CONFIG, {**companions.read(TOKENIZER_CONFIG), "chat_template": template})

    _settle_stop_tokens(companions, ours, theirs, plan, same_framework)
    added = list(_added_tokens(companions).values()) if theirs.keys() & TOKENIZER_FILES else []
    if plan.vocabulary and max(added, default=0) >= plan.vocabulary:
        logger.warning(
            "The adapter's tokenizer has ids up to %d, but the embedding has only %d rows",
            max(added),
            plan.vocabulary,
        )
    companions.edit("config.json", plan.config)
    for name in ("config.json", TOKENIZER_CONFIG, *PROCESSOR_FILES):
        companions.edit(name, without_dead_auto_map(companions.read(name), companions.copied))
    return companions


def _settle_stop_tokens(
    companions: Companions, ours: dict[str, Path], theirs: dict[str, Path], plan: Plan, same_framework: bool
) -> None:
    if GENERATION_CONFIG in theirs:
        own = {k: v for k, v in _read(theirs, GENERATION_CONFIG).items() if same_framework or k.endswith("_token_id")}
        # transformers would make a config with this mark again from config.json, and lose the stop tokens.
        inherited = {k: v for k, v in _read(ours, GENERATION_CONFIG).items() if k != "_from_model_config"}
        companions.edit(GENERATION_CONFIG, inherited | own)
        if not same_framework and GENERATION_CONFIG in ours and inherited | own == inherited:
            companions.copied[GENERATION_CONFIG] = ours[GENERATION_CONFIG]
            companions.edited.pop(GENERATION_CONFIG, None)
        return
    end = _token_text(_read(theirs, TOKENIZER_CONFIG).get("eos_token"))
    if end is None or end == _token_text(_read(ours, TOKENIZER_CONFIG).get("eos_token")):
        return
    generation = companions.read(GENERATION_CONFIG) or {
        key: plan.config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in plan.config
    }
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    token = _added_tokens(companions).get(end)
    if token is not None and token not in stops:
        kept = {key: value for key, value in generation.items() if key != "_from_model_config"}
        companions.edit(GENERATION_CONFIG, {**kept, "eos_token_id": [token, *stops]})


def _added_tokens(companions: Companions) -> dict[str, int]:
    listed = companions.read(TOKENIZER_CONFIG).get("added_tokens_decoder")
    if isinstance(listed, dict) and listed:
        return {str(_token_text(token)): int(index) for index, token in listed.items() if index.isdecimal()}
    entries = companions.read("tokenizer.json").get("added_tokens")
    pairs = (
        [(e.get("content"), e.get("id")) for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []
    )
    return {str(text): i for text, i in pairs or companions.read("added_tokens.json").items() if isinstance(i, int)}


def _token_text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read(files: dict[str, Path], name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}

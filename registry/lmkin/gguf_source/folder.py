"""The folder that stands for a GGUF file, so that every job finds the side files that it finds in any other model."""

import json
import os
from pathlib import Path
from typing import Any

from lmkin.checkpoints.gguf_header import is_gguf_name, part_names
from lmkin.checkpoints.jsonfile import write_json
from lmkin.checkpoints.layout import GGUF_LINK
from lmkin.checkpoints.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, temporary_folder
from lmkin.errors import UsageError
from lmkin.gguf_source.config import read_gguf_config, target_of
from lmkin.gguf_source.metadata import Metadata
from lmkin.gguf_source.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def gguf_in(path: Path) -> Path | None:
    """`path` if it is a GGUF file, or the one that a folder without a config.json holds."""
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on over-long names)
        return path if is_gguf_name(path) else None
    if not os.path.isdir(path) or any((path / name).exists() for name in ("config.json", "adapter_config.json")):  # noqa: PTH112
        return None
    names = sorted({part_names(file.name)[0] for file in path.iterdir() if is_gguf_name(file)})
    if len(names) > 1:
        raise UsageError(f"{path} holds several GGUF files. Name one: {', '.join(names[:40])}.")
    return path / names[0] if names else None


def folder_for(file: Path) -> tuple[Path, dict[str, Any]]:
    """A temporary folder under the file's own name, and the config in it."""
    config, metadata = read_gguf_config(file, warn=True), Metadata(file)
    vocabulary = Vocabulary(Metadata(file, "tokenizer.ggml."), config["vocab_size"])
    template = metadata.text("tokenizer.chat_template", "")
    stops = vocabulary.stop_ids(template)
    ids: dict[str, Any] = {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "pad")}
    ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    config |= ids

    folder = temporary_folder() / file.name
    folder.mkdir()
    (folder / GGUF_LINK).symlink_to(file)
    write_json(folder / "config.json", config)
    write_json(folder / GENERATION_CONFIG, {k: v for k, v in ids.items() if v is not None} | _sampling(file))
    title = metadata.text("general.name", "").lower()
    tokenizer = vocabulary.tokenizer_json(strips_spaces=any(word in title for word in target_of(file).stripping_names))
    # Without an indent, Python's encoder is ten times as fast.
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / TOKENIZER_CONFIG, settings | vocabulary.named_tokens())
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8", newline="")
    return folder, config


def _sampling(file: Path) -> dict[str, Any]:
    stored = Metadata(file, "general.sampling.")
    settings: dict[str, Any] = {name: stored.number(key) for key, name in _SAMPLING.items() if key in stored}
    if type(stored.get("top_k")) is int and stored["top_k"] > 0:
        settings["top_k"] = stored["top_k"]
    if settings.get("temperature") == 0:
        return {}
    return {"do_sample": True, **settings} if settings.keys() - {"repetition_penalty"} else settings

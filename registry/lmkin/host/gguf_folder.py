"""The folder that stands for a GGUF file, so that every job finds the side files that it finds in any other model."""

import json
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import write_json
from lmkin.checkpoints.layout import GGUF_LINK
from lmkin.checkpoints.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, temporary_folder
from lmkin.gguf.network import read_config, target_of
from lmkin.gguf.sampling import read_sampling
from lmkin.gguf.vocabulary import Splitters
from lmkin.gguf.vocabulary_reading import Vocabulary
from lmkin.hookspecs import ExportTarget
from lmkin.host import dispatch


def gguf_target(file: Path) -> ExportTarget:
    return target_of(file, (target for answer in dispatch.ask_all("export_targets") for target in answer))


def gguf_splitters() -> Splitters:
    return {name: steps for answer in dispatch.ask_all("gguf_splitters") for name, steps in answer.items()}


def folder_for(file: Path) -> tuple[Path, dict[str, Any]]:
    """A temporary folder under the file's own name, and the config in it."""
    target = gguf_target(file)
    config = read_config(file, target, warn=True)
    vocabulary = Vocabulary(file, config["vocab_size"])
    stops = vocabulary.stop_ids()
    ids: dict[str, Any] = {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "pad")}
    ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    config |= ids

    folder = temporary_folder() / file.name
    folder.mkdir()
    (folder / GGUF_LINK).symlink_to(file)
    write_json(folder / "config.json", config)
    write_json(folder / GENERATION_CONFIG, {k: v for k, v in ids.items() if v is not None} | read_sampling(file))
    tokenizer = vocabulary.tokenizer_json(target, gguf_splitters())
    # Without an indent, Python's encoder is ten times as fast.
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / TOKENIZER_CONFIG, settings | vocabulary.named_tokens())
    if vocabulary.template:
        (folder / "chat_template.jinja").write_text(vocabulary.template, "utf-8", newline="")
    return folder, config

"""The folder that stands for a GGUF file, so that every job finds the side files that it finds in any other model."""

import json
import os
from pathlib import Path
from typing import Any

from lmkin.checkpoints.config_edits import LEAST_DTYPE_KEY
from lmkin.checkpoints.jsonfile import write_json
from lmkin.checkpoints.layout import GGUF_LINK
from lmkin.checkpoints.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, temporary_folder, write_templates
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf.files import first_parts, is_gguf_name
from lmkin.gguf.metadata import Metadata
from lmkin.gguf.network import read_config, target_of
from lmkin.gguf.sampling import read_sampling
from lmkin.gguf.vocabulary import Splitters
from lmkin.gguf.vocabulary_reading import Vocabulary
from lmkin.hookspecs import ExportTarget
from lmkin.host import dispatch

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pdparams", ".pt", ".pth", ".npz")
_POINTER_BYTES = 1024


def gguf_in(path: Path) -> Path | None:
    """`path` if it is a GGUF file, or the one model in a folder that has no other weights."""
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on over-long names)
        return path if is_gguf_name(path) else None
    if not os.path.isdir(path) or (path / "adapter_config.json").exists():  # noqa: PTH112
        return None
    files = list(path.glob("[!.]*"))
    if (path / "config.json").exists() and any(file.suffix in _OTHER_WEIGHTS for file in files):
        return None
    # The parts of a large file lie in a folder that is named for its type.
    names = first_parts(file.relative_to(path).as_posix() for file in (*files, *path.glob("[!.]*/[!.]*-of-*")))
    if len(names) > 1:
        names = [name for name in names if _may_be_a_model(path / name)] or names
    if len(names) > 1:
        raise UsageError(f"{path} holds several GGUF files. Name one: {', '.join(names[:40])}.")
    return path / names[0] if names else None


def _may_be_a_model(file: Path) -> bool:
    """Not a projector for images, an importance matrix or an adapter, nor a file that Git LFS has not fetched."""
    if "mmproj" in file.name.lower() or not file.is_file() or file.stat().st_size < _POINTER_BYTES:
        return False
    try:
        metadata = Metadata(file)
    except CheckpointError:
        return True
    return metadata.get("general.type", "model") == "model" and metadata.get("general.architecture") != "clip"


def gguf_target(file: Path) -> ExportTarget:
    return target_of(file, (target for answer in dispatch.ask_all("export_targets") for target in answer))


def gguf_splitters() -> Splitters:
    return {name: steps for answer in dispatch.ask_all("gguf_splitters") for name, steps in answer.items()}


def folder_for(file: Path) -> tuple[Path, dict[str, Any]]:
    """A temporary folder under the file's own name, and the config in it."""
    target = gguf_target(file)
    config = read_config(file, target)
    vocabulary = Vocabulary(file, config["vocab_size"])
    stops = vocabulary.stop_ids()
    ids: dict[str, Any] = {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "pad")}
    ids["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    metadata = Metadata(file)
    config |= ids | ({LEAST_DTYPE_KEY: least} if (least := metadata.text(LEAST_DTYPE_KEY, "")) else {})
    config |= {dispatch.GUESSED_TEMPLATE_KEY: True} if metadata.text(dispatch.GUESSED_TEMPLATE_KEY, "") else {}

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
    write_templates(folder, vocabulary.templates(tokenizer))
    return folder, config

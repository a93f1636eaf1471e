"""The files of a model folder that are not weights: tokenizer, generation config, licence and the like."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.textfile import read_text

LIGHT_TOKENIZER_FILES = ("lmkin_tokenizer.json", "lmkin_chat.json")
"""A low-bit folder's converted tokenizer. It is made anew for each such folder, and never copied."""
# Weights in any format, adapters, and what a trainer leaves behind. None of it describes a model made from this one.
_NOT_SIDE_FILES = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data"),
    *("*.gguf", "*.ggml", "*.tflite", "*.mlmodel", "*.pdparams", "*.pdiparams", "*.pdopt", "*.index.json"),
    *("adapter_*", "lora_*", "peft_*", "lmkin_adapter.json", "quantize_config.json", "quant_config.json"),
    *("trainer_state.json", "*_results.json", "events.out.*", "*.incomplete", ".*"),
    *LIGHT_TOKENIZER_FILES,
)
SIDE_FOLDERS = ("additional_chat_templates",)
VOCABULARY_FILES = (
    *("tokenizer.json", "*.model", "*.tiktoken", "*.spm", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
)
TOKENIZER_FILES = (*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
LICENCE_FILES = ("*license*", "notice*")
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
DOWNLOADED_FILES = ("*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja", "*.spm", "*.codes", *LICENCE_FILES)
"""What is fetched from a hub beside the weights: no code."""
_temporary: dict[Path, int] = {}
"""Each folder with the id of the process that made it, since a forked child must leave its parent's alone."""


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def side_files(folder: str | Path, patterns: Collection[str] = ("*",)) -> dict[str, Path]:
    """The side files that match, config.json included, by their paths within `folder`."""
    folder = Path(folder)
    found = [*folder.iterdir(), *(file for name in SIDE_FOLDERS for file in (folder / name).glob("*"))]
    found = [file for file in found if not matches(file.name, _NOT_SIDE_FILES)]
    if (folder / "modules.json").is_file():
        # sentence-transformers keeps the layers that follow the model, weights and all, in folders such as 1_Pooling.
        found += folder.glob("[0-9]_*/*")
    named = {file.relative_to(folder).as_posix(): file for file in sorted(found) if file.is_file()}
    return {name: file for name, file in named.items() if matches(name, patterns)}


def has_tokenizer_files(folder: Path) -> bool:
    return any(matches(file.name, TOKENIZER_FILES) for file in folder.iterdir())


def copy_files(files: dict[str, Path], target: str | Path) -> None:
    for name, file in files.items():
        Path(target, name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, Path(target, name))


def temporary_folder() -> Path:
    """It lasts as long as the process, since a model or tokenizer may go on reading from it."""
    folder = Path(tempfile.mkdtemp(prefix="lmkin-"))
    _temporary[folder] = os.getpid()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # A forked worker ends without `atexit`.
        multiprocessing.util.Finalize(None, remove_temporary_folders, exitpriority=0)
    return folder


@atexit.register
def remove_temporary_folders() -> None:
    for folder, maker in list(_temporary.items()):
        if maker == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)


def utf8_path(folder: Path) -> Path:
    """`folder`, or a link to it if its path is not UTF-8, which the libraries written in Rust cannot open."""
    if not any("\ud800" <= character <= "\udfff" for character in str(folder.absolute())):
        return folder
    link = temporary_folder() / "folder"
    link.symlink_to(folder.absolute())
    return link


def without_dead_auto_map(config: dict[str, Any], present: Collection[str]) -> dict[str, Any]:
    """`config` without the `auto_map` entries whose Python files are not among the file names `present`."""
    auto_map = config.get("auto_map")

    def alive(entry: object) -> bool:
        # `owner/name--module.Class` lives in another repository.
        references = [name for name in (entry if isinstance(entry, list) else [entry]) if isinstance(name, str)]
        return all("--" in name or name.rpartition(".")[0] + ".py" in present for name in references)

    if isinstance(auto_map, dict):
        kept: object = {key: entry for key, entry in auto_map.items() if alive(entry)}
    else:
        kept = auto_map if alive(auto_map) else None
    if kept == auto_map:
        return config
    return {**config, "auto_map": kept} if kept else {key: value for key, value in config.items() if key != "auto_map"}


def named_templates(stored: str | Mapping[str, str] | None) -> dict[str, str]:
    """A tokenizer's one template, or its several, such as `default` and `tool_use`."""
    return dict(stored) if isinstance(stored, Mapping) else {"default": stored} if stored else {}


def as_chat_template(templates: dict[str, str]) -> str | dict[str, str] | None:
    """The other way."""
    return templates if templates.keys() - {"default"} else templates.get("default")


def read_templates(folder: Path) -> dict[str, str]:
    """Those that have files of their own."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    return {name: read_text(file) for name, file in files.items() if file.is_file()}


def write_templates(folder: Path, templates: Mapping[str, str]) -> None:
    for name, template in templates.items():
        other = Path("additional_chat_templates", re.sub(r"\W", "_", name)[:100] + ".jinja")
        file = folder / ("chat_template.jinja" if name == "default" else other)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(template.encode())


def own_template(folder: Path) -> str:
    """The chat template that the folder's tokenizer files hold, or an empty string."""
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    stored = read_optional_json(folder / TOKENIZER_CONFIG).get("chat_template")
    if isinstance(stored, list):
        stored = next((one.get("template") for one in stored if one.get("name") == "default"), None)
    return stored if isinstance(stored, str) else ""

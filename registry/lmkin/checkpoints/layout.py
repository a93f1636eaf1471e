"""Which files of a folder hold its weights."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from lmkin.checkpoints.jsonfile import read_json, read_optional_json
from lmkin.errors import CheckpointError, StorageError
from lmkin.gguf.files import is_gguf_name
from lmkin.gguf.header import gguf_parts

MODEL_FILES = ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
"""In order of preference. Each may instead be shards, listed in `<name>.index.json`."""
PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
INDEX_SUFFIX = ".index.json"
GGUF_LINK = ".lmkin-source"
"""In the folder that stands for a GGUF file: a link to that file."""
GPTQ_SETTINGS = "quantize_config.json"


def entry_file(folder: str | Path, names: Sequence[str] = MODEL_FILES) -> Path | None:
    """The single weight file, or the index of shards, that a loader would take."""
    found = [path for name in names for end in ("", INDEX_SUFFIX) if (path := Path(folder, name + end)).is_file()]
    if found:
        # A download of one format often brings the other's index along.
        return next(filter(is_complete, found), found[0]) if len(found) > 1 else found[0]
    if names is not MODEL_FILES:
        return None
    link = Path(folder, GGUF_LINK)
    return link.readlink() if link.is_symlink() else entry_file(folder, gptq_names(folder))


def is_complete(entry: Path) -> bool:
    """Whether a weight file is there, or an index and all its shards."""
    try:
        shards = read_index(entry).values() if entry.name.endswith(INDEX_SUFFIX) else [entry]
    except (CheckpointError, StorageError):
        return False
    return all(shard.is_file() for shard in set(shards))


def gptq_names(folder: str | Path) -> list[str]:
    """auto-gptq names its one weight file after its settings, unless they give a name."""
    settings = read_optional_json(Path(folder, GPTQ_SETTINGS))
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    stems = [
        stem for stem in (settings.get("model_file_base_name"), usual) if re.fullmatch(r"\w[\w.-]{,200}", str(stem))
    ]
    return [f"{stem}.{suffix}" for stem in stems if stem and settings for suffix in ("safetensors", "bin")]


def read_index(index: Path) -> dict[str, Path]:
    """Each tensor's shard. Shards need not exist, but their paths must stay inside the index's folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to files")
    shards = {}
    for name in dict.fromkeys(weight_map.values()):
        # Judged by spelling, not by where it leads: in a hub's cache every file is a link out of its folder.
        spelled = PureWindowsPath(name)
        if spelled.anchor or ".." in spelled.parts or not spelled.parts or "\0" in name:
            raise CheckpointError(f"{index} names {name!r}, which is outside its folder")
        shards[name] = index.parent / PurePosixPath(name)
    return {tensor: shards[name] for tensor, name in weight_map.items()}


def locate_weights(folder: str | Path, names: Sequence[str] = MODEL_FILES) -> tuple[list[Path], dict[str, Path] | None]:
    """The weight files, all present, and their index if they have one."""
    folder = Path(folder)
    if not folder.is_dir():
        raise StorageError(f"{folder} is not a folder")
    entry = entry_file(folder, names)
    if entry is None:
        raise CheckpointError(_why_no_weights(folder, names))
    if not entry.name.endswith(INDEX_SUFFIX):
        return gguf_parts(entry) if is_gguf_name(entry) else [entry], None
    index = read_index(entry)
    files = sorted(set(index.values()))
    missing = [str(file.relative_to(folder)) for file in files if not file.is_file()]
    if missing:
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}, which {entry.name} lists; download it again")
    return files, index


def weight_files(folder: str | Path, names: Sequence[str] = MODEL_FILES) -> list[Path]:
    """The files that hold a folder's weights, in one format."""
    return locate_weights(folder, names)[0]


def _why_no_weights(folder: Path, names: Sequence[str]) -> str:
    for name in names:
        stem, suffix = name.rsplit(".", 1)
        if any(re.fullmatch(rf"{stem}-\d+-of-\d+\.{suffix}", file.name) for file in folder.iterdir()):
            return f"{folder} has shards, but not their index {name}{INDEX_SUFFIX}"
    return f"{folder} has no weights: expected {' or '.join(names)}, or shards with an index"

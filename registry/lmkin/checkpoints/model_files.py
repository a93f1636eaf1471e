"""Which entries of a folder belong to the model or adapter in it, and which to its owner."""

import re
from contextlib import suppress
from pathlib import Path

from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.layout import INDEX_SUFFIX, read_index
from lmkin.checkpoints.side_files import (
    GENERATION_CONFIG,
    LIGHT_TOKENIZER_FILES,
    PROCESSOR_FILES,
    SIDE_FOLDERS,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    matches,
)
from lmkin.errors import LmkinError

_WEIGHTS = re.compile(
    r"(model|pytorch_model|model_state|adapter_model|peft_model|lora_model_state|gptq_model-\d+bit--?\d+g)(-\d+-of-\d+)?"
    r"\.(safetensors|bin|pdparams)(\.index\.json)?"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pdparams")
_ADAPTER_PREFIXES = ("adapter_", "lora_", "peft_")
_CONFIGS = ("config.json", "adapter_config.json", "lora_config.json")
# By their usual names only: any *.model might be the owner's.
_COMPANIONS = (
    *(name for name in TOKENIZER_FILES if name != "*.model"),
    *("tokenizer*.model", "spiece.model", "sentencepiece*.model", "spm*.model", "ice_text.model", "bpe.codes"),
    *(*TEMPLATE_FILES, *PROCESSOR_FILES, *SIDE_FOLDERS, *LIGHT_TOKENIZER_FILES, GENERATION_CONFIG),
    *("lmkin_adapter.json", "quantize_config.json", "quant_config.json", "load_keys.json", "modules.json"),
)
_READ_BY_LOADERS = (*_COMPANIONS, "*.model", "*vocab*", "*config*.json", "[0-9]_*")


def weight_entries(folder: Path) -> set[str]:
    """The names of the weights, indexes and configs in `folder`, shards that no index lists included."""
    names = {path.name for path in folder.iterdir() if not path.is_dir()} if folder.is_dir() else set()
    found = {name for name in names if name in _CONFIGS or _WEIGHTS.fullmatch(name)}
    for index in [name for name in found if name.endswith(INDEX_SUFFIX)]:
        with suppress(LmkinError):
            shards = set(read_index(folder / index).values())
            found |= {shard.name for shard in shards if shard.parent == folder and shard.suffix in _WEIGHT_SUFFIXES}
    return found & names


def holds_model(folder: Path) -> bool:
    """Whether it has a model's weights, or the config of a model whose weights are gone."""
    names = weight_entries(folder)
    if any(name not in _CONFIGS and not name.startswith(_ADAPTER_PREFIXES) for name in names):
        return True
    with suppress(LmkinError):
        return names == {"config.json"} and "model_type" in read_json(folder / "config.json")
    return False


def model_entries(folder: Path, successor: Path | None = None) -> set[str]:
    """The names in `folder` that must go for it to hold the model in `successor`, and nothing of an earlier one."""
    if not folder.is_dir():
        return set()
    names, arriving = ({path.name for path in place.iterdir()} if place else set() for place in (folder, successor))
    read = (*_READ_BY_LOADERS, *(["*.py"] if successor and _named_code(successor) else []))
    companions = {name for name in names if matches(name, read if name in arriving else _COMPANIONS)}
    return weight_entries(folder) | companions | (_named_code(folder) & names)


def adapter_entries(folder: Path, successor: Path) -> set[str]:
    """The same for an adapter, which takes the place of no model's weights, config or code."""
    of_a_model = {name for name in weight_entries(folder) if not name.startswith(_ADAPTER_PREFIXES)}
    return model_entries(folder, successor) - of_a_model - _named_code(folder)


def _named_code(folder: Path) -> set[str]:
    references: list[object] = []
    for name in ("config.json", TOKENIZER_CONFIG):
        with suppress(LmkinError):
            auto_map = read_json(folder / name).get("auto_map")
            for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
                references += entry if isinstance(entry, list) else [entry]
    return {name.rpartition(".")[0] + ".py" for name in references if isinstance(name, str)}

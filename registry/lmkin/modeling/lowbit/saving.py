"""Writing a low-bit folder. docs/low-bit-format.md describes it."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from lmkin.checkpoints.atomic import atomic_folder, check_room
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.side_files import copy_files, matches, side_files, without_dead_auto_map
from lmkin.checkpoints.tensor_info import byte_count, dtype_name
from lmkin.checkpoints.writer import CheckpointWriter, parse_size
from lmkin.errors import UsageError
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.weight import CompactWeight
from lmkin.resolve import Location, ResolvedModel
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.low_bit import CONFIG_KEY, FORMAT_VERSION

logger = logging.getLogger(__name__)

_OWN_FILES = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json")
_NOT_COPIED = (*_OWN_FILES, "load_keys.json")


class Origin:
    """Where a low-bit model came from: what saving it needs beyond its tensors."""

    def __init__(self, resolved: ResolvedModel, form: BlockFormat, config_as_loaded: dict[str, Any]) -> None:
        self.folder, self.form, self.needs_code = resolved.folder, form, resolved.needs_remote_code()
        self._file_config = resolved.config | resolved.config_updates
        self._config_as_loaded = config_as_loaded

    def current_config(self, model: PreTrainedModel) -> dict[str, Any]:
        """The source's config.json with what has changed since. Rewriting it whole would lose the vendor's keys."""
        changed = {
            key: value
            for key, value in model.config.to_dict().items()
            if value != self._config_as_loaded.get(key) and not key.startswith("_") and key != "dtype"
        }
        return self._file_config | changed

    def was_saved_as(self, config: dict[str, Any]) -> bool:
        """Whether a folder with this config is a low-bit save of the same network."""
        shared = config.keys() & self._file_config.keys() - {CONFIG_KEY, "architectures", "auto_map", "use_cache"}
        return CONFIG_KEY in config and all(
            config[key] == self._file_config[key] for key in shared if "token" not in key
        )


def save(
    model: PreTrainedModel, origin: Origin, target: Location, *, max_shard_size: int | str, overwrite: bool
) -> None:
    parse_size(max_shard_size)
    target = os.fspath(target)
    tensors = _stored_tensors(model)
    packed = {name: value for name, value in tensors.items() if isinstance(value, PackedMatrix)}
    manifest = {name: {"type": value.form.name, "shape": [value.rows, value.columns]} for name, value in packed.items()}
    plan = {name: _planned(value) for name, value in tensors.items()}
    check_room(target, sum(byte_count(*entry) for entry in plan.values()))

    kept = None if overwrite else _files_to_keep(Path(target).expanduser(), origin)
    files = _source_files(origin) | (kept or {})
    # A low-bit source may be saved over, since all of it is in memory. A float one would be lost.
    inputs = [] if _is_own_folder(origin.folder) else [origin.folder]
    with atomic_folder(target, overwrite=overwrite or kept is not None, inputs=inputs) as staging:
        metadata = {CONFIG_KEY: json.dumps(manifest, separators=(",", ":"))}
        with CheckpointWriter(staging, plan, max_shard_size=max_shard_size, metadata=metadata) as writer:
            for name, value in tensors.items():
                for part in map(value.blocks, value.runs()) if isinstance(value, PackedMatrix) else [value]:
                    writer.write(name, part)
        copy_files(files, staging)
        config = {key: value for key, value in origin.current_config(model).items() if not key.startswith("bigdl_")}
        record = {"format_version": FORMAT_VERSION, "type": origin.form.name, "dtype": dtype_name(model.dtype)}
        config |= {"architectures": [type(model).__name__]} if model.base_model is model else {}
        write_json(staging / "config.json", without_dead_auto_map(config, files) | {CONFIG_KEY: record})
        if model.can_generate():
            write_json(staging / "generation_config.json", json.loads(model.generation_config.to_json_string()))


def _stored_tensors(model: PreTrainedModel) -> dict[str, PackedMatrix | Tensor]:
    """Each tensor once, under the first of its names."""
    if getattr(model, "peft_config", None) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise UsageError(
            "This model carries an adapter, which save_low_bit does not store. Save the adapter with save_pretrained, "
            "or merge it into the float model (`lmkin merge`) and quantise that."
        )
    transposed = {
        id(module.weight) for module in model.modules() if isinstance(module, LowBitLinear) and module.transposed
    }
    tensors: dict[str, PackedMatrix | Tensor] = {}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        value = tensor
        if isinstance(tensor, CompactWeight):
            value = tensor.content if tensor.nbytes < tensor.numel() * tensor.dtype.itemsize else tensor.expanded()
        tensors[name] = value.T if isinstance(value, Tensor) and id(tensor) in transposed else value
    return tensors


def _planned(value: PackedMatrix | Tensor) -> tuple[tuple[int, ...], str]:
    if isinstance(value, PackedMatrix):
        return (value.rows, value.form.row_bytes(value.columns)), "uint8"
    return tuple(value.shape), dtype_name(value.dtype)


def _is_own_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and CONFIG_KEY in read_json(folder / "config.json")


def _files_to_keep(target: Path, origin: Origin) -> dict[str, Path] | None:
    """What to carry over from an earlier save of this model, or from a folder that so far has only a tokenizer.

    None for any other folder, which is not written to unasked.
    """
    if not target.is_dir():
        return None
    side = side_files(target)
    if "config.json" in side and not origin.was_saved_as(read_json(side["config.json"])):
        return None
    replaced = _OWN_FILES if "config.json" in side else ()
    names = (file.relative_to(target).as_posix() for file in target.rglob("*") if not file.is_dir())
    if not all(name in side or matches(name, replaced) for name in names):
        return None
    return {name: file for name, file in side.items() if not matches(name, _OWN_FILES)}


def _source_files(origin: Origin) -> dict[str, Path]:
    if not origin.folder.is_dir():
        logger.warning("%s is gone, so the saved folder has no tokenizer. Add it with save_pretrained.", origin.folder)
        return {}
    skipped = [*_NOT_COPIED, *([] if origin.needs_code else ["*.py"])]
    return {name: file for name, file in side_files(origin.folder).items() if not matches(name, skipped)}

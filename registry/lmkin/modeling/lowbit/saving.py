"""Writing a low-bit folder. docs/low-bit-format.md describes it."""

import copy
import dataclasses
import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lmkin.checkpoints.atomic import atomic_folder, check_room, check_target, not_empty, publish_model
from lmkin.checkpoints.claim import claim, real_path, remove
from lmkin.checkpoints.jsonfile import read_optional_json, write_json
from lmkin.checkpoints.model_files import model_entries, weight_entries
from lmkin.checkpoints.reader import row_chunks
from lmkin.checkpoints.side_files import (
    GENERATION_CONFIG,
    LIGHT_TOKENIZER_FILES,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    copy_files,
    has_tokenizer_files,
    matches,
    side_files,
    utf8_path,
    without_dead_auto_map,
)
from lmkin.checkpoints.tensor_info import byte_count, dtype_name
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.errors import LmkinError, UsageError
from lmkin.host.resolve import Location, ResolvedModel, resolve
from lmkin.modeling.lowbit.experts import stored_state
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.resaving import SOURCE_KEY, Lineage
from lmkin.modeling.lowbit.weight import content_of
from lmkin.text.light_tokenizer import save_light_tokenizer
from lmkin.text.loading import load_tokenizer
from lmkin.text.profile import chat_profile, with_stop_ids
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.low_bit import CONFIG_KEY, version_for

_OWN_FILES = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json")
_NOT_COPIED = (*_OWN_FILES, "load_keys.json")
_VITAL = (*TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES, "*.py")


class Origin:
    """Where a low-bit model came from: what saving it needs beyond its tensors."""

    def __init__(self, resolved: ResolvedModel, form: BlockFormat, config_as_loaded: dict[str, Any]) -> None:
        self.folder, self.form, self.needs_code = resolved.folder, form, resolved.needs_remote_code()
        self.lineage = Lineage(resolved.folder)
        # The folder may be gone by the time that the model is saved.
        self.vital_files = {name: file.read_bytes() for name, file in self.side_files(_VITAL).items()}
        self.metadata = self.lineage.provenance.metadata
        self._file_config = resolved.config | resolved.config_updates
        self._config_as_loaded = config_as_loaded

    def side_files(self, patterns: Collection[str] = ("*",)) -> dict[str, Path]:
        found = side_files(self.folder, patterns) if self.folder.is_dir() else {}
        skipped = [*_NOT_COPIED, *([] if self.needs_code else ["*.py"])]
        return {name: file for name, file in found.items() if not matches(name, skipped)}

    def current_config(self, model: PreTrainedModel) -> dict[str, Any]:
        """The source's config.json with what has changed since. Rewriting it whole would lose the vendor's keys."""
        changed = {
            key: value
            for key, value in model.config.to_dict().items()
            if value != self._config_as_loaded.get(key) and not key.startswith("_") and key != "dtype"
        }
        return self._file_config | changed


def save(
    model: PreTrainedModel, origin: Origin, target: Location, *, max_shard_size: int | str, overwrite: bool
) -> None:
    """`save_low_bit`: an earlier save of this model is replaced, and a tokenizer that is there already is kept."""
    if overwrite:
        save_new(model, target, max_shard_size=max_shard_size, overwrite=True)
        return
    target = os.fspath(target)
    real = check_target(target, adding=True, inputs=_inputs(origin))

    def check(staged: Path | None) -> None:
        if weight_entries(real) and not origin.lineage.owns(real, staged):
            raise not_empty(target, "is not empty: it holds another model")

    with claim(target) as held:
        check(None)
        _write(model, origin, utf8_path(held.staging), target, max_shard_size)
        check(held.staging)
        for name in model_entries(real, held.staging):
            if not matches(name, (*_OWN_FILES, *LIGHT_TOKENIZER_FILES)):
                remove(held.staging / name)
        publish_model(held, {*weight_entries(real), GENERATION_CONFIG, *LIGHT_TOKENIZER_FILES})
        origin.lineage.remember(real)


def save_new(model: PreTrainedModel, target: Location, *, max_shard_size: int | str, overwrite: bool) -> None:
    """As commands write: `target` must be absent or empty, whoever filled it, unless `overwrite` is set."""
    origin, target = model._low_bit.origin, os.fspath(target)
    with atomic_folder(target, overwrite=overwrite, inputs=_inputs(origin)) as staging:
        _write(model, origin, staging, target, max_shard_size)
    origin.lineage.remember(real_path(target))


def write_hollow(model: PreTrainedModel, folder: Path, max_shard_size: int | str) -> None:
    """The folder that would be saved, with holes for its tensors."""
    folder.mkdir()
    _write(model, model._low_bit.origin, utf8_path(folder), str(folder), max_shard_size, hollow=True)


def _inputs(origin: Origin) -> list[Path]:
    """A low-bit source may be saved over, since all of it is in memory. A float one would be lost."""
    return [] if CONFIG_KEY in read_optional_json(origin.folder / "config.json") else [origin.folder]


def _write(
    model: PreTrainedModel,
    origin: Origin,
    folder: Path,
    target: str,
    max_shard_size: int | str,
    *,
    hollow: bool = False,
) -> None:
    tensors = _stored_tensors(model)
    packed = {name: value for name, value in tensors.items() if isinstance(value, PackedMatrix)}
    manifest = {name: {"type": value.form.name, "shape": [value.rows, value.columns]} for name, value in packed.items()}
    for name, matrix in packed.items():
        if matrix.form.order:
            manifest[name]["order"] = f"{name}_order"
            tensors[f"{name}_order"] = torch.frombuffer(bytearray(matrix.form.order), dtype=torch.int32)
    plan = {name: _planned(value) for name, value in tensors.items()}
    check_room(target, sum(byte_count(*entry) for entry in plan.values()))

    metadata = {CONFIG_KEY: json.dumps(manifest, separators=(",", ":")), SOURCE_KEY: origin.lineage.source}
    with CheckpointWriter(folder, plan, max_shard_size=max_shard_size, metadata=metadata | origin.metadata) as writer:
        if hollow:
            writer.leave_hollow()
        for name, value in () if hollow else tensors.items():
            for part in map(value.blocks, value.runs()) if isinstance(value, PackedMatrix) else [value]:
                writer.write(name, part)
    copy_files(origin.side_files(), folder)
    for name, content in () if has_tokenizer_files(folder) else origin.vital_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    config = {key: value for key, value in origin.current_config(model).items() if not key.startswith("bigdl_")}
    version = version_for([origin.form, *(matrix.form for matrix in packed.values())])
    record = {"format_version": version, "type": origin.form.name, "dtype": dtype_name(model.dtype)}
    config |= {"architectures": [type(model).__name__]} if model.base_model is model else {}
    write_json(folder / "config.json", without_dead_auto_map(config, origin.vital_files) | {CONFIG_KEY: record})
    if model.can_generate():
        _write_chat_files(model, folder)


def _write_chat_files(model: PreTrainedModel, folder: Path) -> None:
    """The converted tokenizer, and settings with every stop token, since other tools do not look in the tokenizer."""
    generation = copy.deepcopy(model.generation_config)
    if not model.config.is_encoder_decoder and has_tokenizer_files(folder):
        with suppress(LmkinError):  # A tokenizer that needs the vendor's code is copied as it is.
            saved = resolve(folder)
            saved = dataclasses.replace(saved, config={**saved.config, "eos_token_id": generation.eos_token_id})
            tokenizer = load_tokenizer(saved)
            chat_profile(saved, tokenizer).apply_to(generation)
            save_light_tokenizer(saved, tokenizer)
    settings: dict[str, Any] = json.loads(generation.to_json_string())
    stops = generation.eos_token_id
    write_json(folder / GENERATION_CONFIG, settings if stops is None else with_stop_ids(settings, stops))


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
    for name, tensor in stored_state(model).items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        value = content_of(tensor)
        if isinstance(value, Tensor):
            value = _narrowest(value.T if id(tensor) in transposed else value)
        tensors[name] = value
    return tensors


def _narrowest(values: Tensor) -> Tensor:
    """A matrix that came from 16 bits goes back to them, so that no folder outgrows its source."""
    if values.ndim > 1 and values.dtype is torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(rows.to(dtype), rows) for rows in map(values.__getitem__, row_chunks(values.shape))):
                return values.to(dtype)
    return values


def _planned(value: PackedMatrix | Tensor) -> tuple[tuple[int, ...], str]:
    if isinstance(value, PackedMatrix):
        return (value.rows, value.form.row_bytes(value.columns)), "uint8"
    return tuple(value.shape), dtype_name(value.dtype)

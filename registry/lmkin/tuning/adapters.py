"""Putting a saved adapter on its base, to run it."""

import dataclasses
import filecmp
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from lmkin.checkpoints import side_files
from lmkin.checkpoints.adapter_record import check_base, read_record
from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.layout import PEFT_FILES
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.hubs import fetch_adapter
from lmkin.loading import load_tokenizer
from lmkin.resolve import Location, ResolvedModel
from lmkin.safe_imports import import_bitsandbytes
from lmkin.textfiles import read_text
from lmkin.token_ids import as_ids
from lmkin.tuning.bnb import bnb_config, prepare_layers
from lmkin.tuning.builders import check_token_rows
from lmkin.tuning.token_rows import replace_token_rows

logger = logging.getLogger(__name__)

_PREFIX = "base_model.model."
# These change the base when they start, in a way that the adapter's files cannot repeat.
_UNREPEATABLE_STARTS = ("pissa_niter", "lora_ga", "corda", "loftq")


def load_with_adapter(resolved: ResolvedModel, adapter: Location, load: Callable[..., Any]) -> tuple[Any, Any]:
    """The model with the adapter on, in eval mode, and the tokenizer that the adapter was trained with.

    `load(**model_kwargs)` gives the base. If the adapter was trained on a quantised one, it gets the
    `quantization_config` and the `torch_dtype` that give the same weights again.
    """
    folder = fetch_adapter(adapter, hub=resolved.hub)
    import_bitsandbytes()
    config, tensors = _read_config(folder), _read_tensors(folder)
    options: dict[str, Any] = {}
    if record := read_record(folder):
        check_base(record, resolved.folder)
        if record.quantization.method != "none":
            options["quantization_config"] = bnb_config(record.quantization)
            options["torch_dtype"] = record.quantization.dtype
    tokenizer = adapter_tokenizer(resolved, folder)
    base = load(**options)
    prepare_layers(base, training=False)
    _grow_vocabulary(base, tensors)
    _add_stop_tokens(base, tokenizer, folder)
    return _attach(base, config, tensors, folder), tokenizer


def _read_config(folder: Path) -> Any:
    path = folder / "adapter_config.json"
    if not path.is_file():
        unfinished = (folder / "lmkin_run.json").is_file()
        way_out = (
            " Its run is unfinished: finish it with --resume, or give one of its checkpoints." if unfinished else ""
        )
        raise CheckpointError(f"{folder} has no adapter_config.json, so it is not an adapter.{way_out}")
    keys = read_json(path)
    start = keys.get("init_lora_weights")
    if isinstance(start, str) and start.lower().startswith(_UNREPEATABLE_STARTS):
        raise UsageError(f"{folder} was started with {start}, which changes the base. Convert it to a plain LoRA.")
    # With these, peft would import a module or load other folders that the file names.
    if keys.get("megatron_config") or keys.get("peft_type") == "XLORA":
        raise UsageError(f"{folder} is a Megatron or X-LoRA adapter, which lmkin does not load")
    if start in ("eva", "orthogonal", "gaussian"):
        keys["init_lora_weights"] = True
    try:
        config = PeftConfig.from_peft_type(**keys)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is no valid adapter config: {error}") from error
    if type(config) is PeftConfig or config.is_prompt_learning:
        raise UsageError(
            f"{folder} is a {keys.get('peft_type')} adapter; lmkin runs LoRA and others that change weights"
        )
    config.inference_mode = True
    return config


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    with Checkpoint(folder, PEFT_FILES) as checkpoint:
        tensors = {name: checkpoint.read(name) for name in checkpoint.tensors}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise CheckpointError(f"{name} in {folder} has NaN or infinite values: the adapter's training diverged")
    # Some trainers save the model's state dict as it is, with the adapter's name or without peft's prefix.
    renamed = {_PREFIX + name.removeprefix(_PREFIX).replace(".default.", "."): t for name, t in tensors.items()}
    if len(renamed) < len(tensors):
        raise CheckpointError(f"{folder} holds the same tensor under two names")
    # Asked to save the embeddings, peft also writes the two halves of a saved module's wrapper, which it never reads.
    wrapped = {name: re.sub(r"\.(modules_to_save|original_module)\.", ".", name) for name in renamed}
    return {name: tensor for name, tensor in renamed.items() if wrapped[name] == name or wrapped[name] not in renamed}


def _grow_vocabulary(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    embedding = base.get_input_embeddings()
    path = next(name for name, module in base.named_modules() if module is embedding)
    for name in (f"{_PREFIX}{path}.weight", f"{_PREFIX}{path}.base_layer.weight"):
        if name in tensors and len(tensors[name]) != embedding.num_embeddings:
            base.resize_token_embeddings(len(tensors[name]), mean_resizing=False)


def _attach(base: Any, config: Any, tensors: dict[str, torch.Tensor], folder: Path) -> Any:
    if getattr(config, "trainable_token_indices", None) is not None:
        check_token_rows(base, config)
        replace_token_rows(base, config.trainable_token_indices, tensors)
        config.trainable_token_indices = None
    config.base_model_name_or_path = None
    try:
        with warnings.catch_warnings():
            # Its advice is for whoever trains or merges.
            warnings.filterwarnings("ignore", module="peft")
            model = get_peft_model(base, config)
    except ValueError as error:
        raise CheckpointError(f"the adapter in {folder} does not fit this model: {error}") from error
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    # An adapter may also bring whole tensors of the base, such as a grown embedding.
    known = {**model.state_dict(), **needed}
    faults = {
        "missing": sorted(needed.keys() - tensors.keys()),
        "not in the model": sorted(tensors.keys() - known.keys()),
        "of another shape": sorted(
            name for name in tensors if name in known and tensors[name].shape != known[name].shape
        ),
    }
    if any(faults.values()):
        found = "; ".join(f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names)
        raise CheckpointError(f"the tensors in {folder} do not fit this model: {found}. Is it the adapter's base?")
    set_peft_model_state_dict(model, tensors)
    return model.eval()


def adapter_tokenizer(resolved: ResolvedModel, folder: Path) -> Any:
    own = [file for file in folder.iterdir() if side_files.matches(file.name, side_files.TOKENIZER_FILES)]
    has_vocabulary = any(side_files.matches(file.name, side_files.VOCABULARY_FILES) for file in own)
    _, different, absent = filecmp.cmpfiles(folder, resolved.folder, [file.name for file in own], shallow=False)
    tokenizer = load_tokenizer(resolved)
    if has_vocabulary and (different or absent):
        base_template = tokenizer.chat_template
        tokenizer = load_tokenizer(dataclasses.replace(resolved, folder=folder))
        tokenizer.chat_template = tokenizer.chat_template or base_template
    if (folder / "chat_template.jinja").is_file():
        tokenizer.chat_template = read_text(folder / "chat_template.jinja")
    return tokenizer


def _add_stop_tokens(base: Any, tokenizer: Any, folder: Path) -> None:
    path = folder / "generation_config.json"
    taught = as_ids(read_json(path).get("eos_token_id")) if path.is_file() else []
    stops = [*taught, *as_ids(base.generation_config.eos_token_id), tokenizer.eos_token_id]
    base.generation_config.eos_token_id = list(dict.fromkeys(stops))

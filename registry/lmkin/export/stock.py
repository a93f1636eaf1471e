"""Writing a model as one of transformers' own architectures, in files that versions 4 and 5 both read."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkin.architecture import ModuleNames, Rotary
from lmkin.checkpoints.atomic import atomic_folder, check_room
from lmkin.checkpoints.config_edits import LEAST_DTYPE_KEY, least_dtype
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.provenance import Provenance
from lmkin.checkpoints.side_files import LICENCE_FILES, PROCESSOR_FILES, copy_files, side_files
from lmkin.checkpoints.tensor_info import byte_count
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.export.model import ExportedModel, float_chunks, runs
from lmkin.host.dispatch import GUESSED_TEMPLATE_KEY
from lmkin.progress import byte_bar

_ROTARY_KEY = re.compile("rope_|partial_rotary_factor")


def write_stock(model: ExportedModel, target: Path, shard_size: int, *, overwrite: bool) -> list[Path]:
    tensors, length = model.tensors(ModuleNames()), model.context_length()
    plan = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    total = sum(byte_count(*entry) for entry in plan.values())
    check_room(target, total)
    with atomic_folder(target, overwrite=overwrite, inputs=[model.resolved.folder]) as folder:
        with (
            CheckpointWriter(folder, plan, max_shard_size=shard_size, metadata=_provenance(model).metadata) as writer,
            byte_bar("Exporting", total) as progress,
        ):
            for name, tensor in tensors.items():
                # A tower's tensors go over unchecked, since the bounds of its clamps may be infinite.
                is_carried = model.architecture.names.is_unused(name) and not tensor.computed
                chunks = map(tensor.open("cpu"), runs(tensor)) if is_carried else float_chunks(tensor, tensor.dtype)
                for chunk in chunks:
                    writer.write(name, chunk)
                    progress.update(chunk.nbytes)
        tokenizer = model.tokenizer
        ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        ids["eos_token_id"] = model.stop_ids[0] if len(model.stop_ids) == 1 else model.stop_ids
        stored = model.weights.outer["embedding.weight"].dtype
        dtype = stored if model.stored.form and not model.as_itself else model.resolved.dtype or stored
        dtype = model.resolved.unpacked_dtype if dtype == "float16" and model.stored.stored_quant else dtype
        kept: dict[str, Any] = {LEAST_DTYPE_KEY: least} if (least := least_dtype(model.resolved.config)) else {}
        kept |= {GUESSED_TEMPLATE_KEY: True} if model.resolved.may_be_base else {}
        write_json(folder / "config.json", {**_config(model, length), "torch_dtype": dtype, **ids, **kept})
        # vLLM would take max_new_tokens as the limit of every request.
        sampling = {key: value for key, value in model.sampling.items() if key != "max_new_tokens"}
        write_json(folder / "generation_config.json", {**ids, **sampling})
        _save_tokenizer(model, folder, length)
        copy_files(side_files(model.resolved.folder, (*LICENCE_FILES, *PROCESSOR_FILES)), folder)
    return [target]


def _provenance(model: ExportedModel) -> Provenance:
    """In another architecture's layout, it is no base for the adapters of its source."""
    source = model.stored.checkpoint
    return Provenance.of_a_copy(source) if model.as_itself else Provenance(adapters=Provenance.of(source).adapters)


def _config(model: ExportedModel, length: int) -> dict[str, Any]:
    architecture, rotary = model.architecture, model.architecture.positions
    if model.as_itself:
        return _own_config(model)
    assert isinstance(rotary, Rotary)
    config = {
        "model_type": model.target.name,
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.mlp_size,
        "num_hidden_layers": architecture.num_layers,
        "num_attention_heads": architecture.num_heads,
        "num_key_value_heads": architecture.num_kv_heads,
        "head_dim": architecture.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": architecture.norm_eps,
        "max_position_embeddings": length,
        "rope_theta": rotary.base,
        "attention_dropout": architecture.attention_dropout,
        "tie_word_embeddings": model.weights.tied,
    }
    if rotary.position_divisor != 1:
        config["rope_scaling"] = {"rope_type": "linear", "factor": rotary.position_divisor}
        if not any(model.resolved.config.get(key) for key in ("rope_scaling", "rope_parameters")):
            # Beside a scaling, this key is the length before it: vLLM multiplies the two.
            config["max_position_embeddings"] = int(length / rotary.position_divisor)
    if rotary.dynamic and model.target.computes("dynamic"):
        config["rope_scaling"] = {"rope_type": "dynamic", "factor": float(rotary.dynamic.factor)}
        config["max_position_embeddings"] = rotary.dynamic.length
    config |= model.target.settings(architecture)
    return {key: value for key, value in config.items() if value is not None}


def _own_config(model: ExportedModel) -> dict[str, Any]:
    """With its rotary keys as version 4 spells them, unless this family would read those as another network."""
    config = dict(model.target.settings(model.architecture))
    if replace(model.resolved, config=config).architecture == model.architecture:
        return config
    others = {key: value for key, value in config.items() if not _ROTARY_KEY.match(key)}
    return others | {key: value for key, value in model.stored.config.items() if _ROTARY_KEY.match(key)}


def _save_tokenizer(model: ExportedModel, folder: Path, length: int) -> None:
    model.tokenizer.model_max_length = length
    model.tokenizer.save_pretrained(folder)
    settings = read_json(folder / "tokenizer_config.json")
    # This class takes tokenizer.json as it is, and has this name in both versions.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", settings)

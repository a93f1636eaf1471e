"""Writing a model as one of transformers' own architectures, in files that versions 4 and 5 both read."""

import math
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lmkin.architecture import Rotary
from lmkin.checkpoints.atomic import atomic_folder, check_room
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.side_files import copy_files, matches, side_files
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.export.source import Source
from lmkin.export.weights import Part, joined_shape

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "glm": "GlmForCausalLM"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_GLM_MODULES = {**_MODULES, "gate": "mlp.gate_up_proj", "up": "mlp.gate_up_proj"}


def write_stock(source: Source, target: Path, shard_size: int, *, overwrite: bool) -> list[Path]:
    stock_type, weights = source.stock_type(), source.weights
    length = source.context_length()
    tensors = _tensors(source, stock_type)
    plan = {name: (joined_shape(parts), getattr(torch, parts[0].dtype)) for name, parts in tensors.items()}
    total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in plan.values())
    check_room(target, total)
    with atomic_folder(target, overwrite=overwrite, inputs=[source.resolved.folder]) as folder:
        with (
            CheckpointWriter(folder, plan, max_shard_size=shard_size) as writer,
            tqdm(total=total, desc="Exporting", unit="B", unit_scale=True, leave=False, disable=None) as progress,
        ):
            for name, parts in tensors.items():
                for chunk in (chunk for part in parts for chunk in part.floats(plan[name][1])):
                    writer.write(name, chunk)
                    progress.update(chunk.nbytes)
        tokenizer = source.tokenizer
        ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        ids["eos_token_id"] = source.stop_ids[0] if len(source.stop_ids) == 1 else source.stop_ids
        dtype = weights.embedding.dtype if weights.low_bit else source.resolved.dtype or weights.embedding.dtype
        config = {**_config(source, stock_type), "max_position_embeddings": length, "torch_dtype": dtype, **ids}
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", {**ids, **source.sampling})
        _save_tokenizer(source, folder, length)
        licences = side_files(source.resolved.folder).items()
        copy_files({name: file for name, file in licences if matches(name, ("*license*", "notice*"))}, folder)
    return [target]


def _tensors(source: Source, stock_type: str) -> dict[str, list[Part]]:
    weights, modules = source.weights, _GLM_MODULES if stock_type == "glm" else _MODULES
    tensors = {"model.embed_tokens.weight": [weights.embedding]}
    for index, block in enumerate(weights.blocks(interleaved=stock_type == "glm")):
        for key, part in block.items():
            role, kind = key.split(".")
            tensors.setdefault(f"model.layers.{index}.{modules[role]}.{kind}", []).append(part)
    tensors["model.norm.weight"] = [weights.final_norm]
    return tensors if weights.tied else {**tensors, "lm_head.weight": [weights.head]}


def _config(source: Source, stock_type: str) -> dict[str, Any]:
    architecture, rotary = source.architecture, source.architecture.positions
    assert isinstance(rotary, Rotary)
    config = {
        "architectures": [_CLASSES[stock_type]],
        "model_type": stock_type,
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.mlp_size,
        "num_hidden_layers": architecture.num_layers,
        "num_attention_heads": architecture.num_heads,
        "num_key_value_heads": architecture.num_kv_heads,
        "head_dim": architecture.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": architecture.norm_eps,
        "rope_theta": rotary.base,
        "attention_dropout": architecture.attention_dropout,
        "tie_word_embeddings": source.weights.tied,
    }
    if rotary.position_divisor != 1:
        config["rope_scaling"] = {"rope_type": "linear", "factor": rotary.position_divisor}
    if stock_type == "glm":
        config |= {
            "attention_bias": architecture.qkv_bias,
            "partial_rotary_factor": rotary.dims / architecture.head_dim,
        }
    return config


def _save_tokenizer(source: Source, folder: Path, length: int) -> None:
    source.tokenizer.model_max_length = length
    source.tokenizer.save_pretrained(folder)
    settings = read_json(folder / "tokenizer_config.json")
    # This class takes tokenizer.json as it is, and has this name in both versions.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", settings)

"""Low-bit folders of random blocks, written directly, since quantising billions of weights would take minutes."""

import json
import math
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import SHAPES
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.engine.matrix import quantize
from lmkin.host.resolve import resolve
from lmkin.weights.block_formats import FORMATS, TIED_FORMAT
from lmkin.weights.low_bit import CONFIG_KEY, FORMAT_VERSION

_QWEN3 = {"hidden_size": 2048, "num_attention_heads": 16, "head_dim": 128, "max_position_embeddings": 4096}
CONFIGS = SHAPES | {
    "qwen3-1.7b": {
        "model_type": "qwen3",
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        **_QWEN3,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "vocab_size": 262144,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 4096,
    },
    # OLMoE's sizes: 6.9B weights, of which a token reads 1.2B.
    "mixture-7b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 16,
        "num_key_value_heads": 16,
        "vocab_size": 50304,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1024,
        "intermediate_size": 1024,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
        **_QWEN3,
    },
}


def write_random_low_bit(folder: Path, shape: str, low_bit: str) -> Path:
    """One of `CONFIGS`, without a tokenizer, typed as `lmkin quantize` would. A finished folder is reused."""
    config_file = folder / "config.json"
    if config_file.exists() and CONFIG_KEY in json.loads(config_file.read_text()):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config_file.write_text(json.dumps(CONFIGS[shape]))
    network, form = resolve(folder).architecture, FORMATS[low_bit]
    layers = {path: layer for path, layer in network.layers() if not (network.tied_head and layer.role == "head")}
    special = {"embedding": TIED_FORMAT if network.tied_head else None, "router": None}
    plan, manifest = {}, {}
    for path, layer in layers.items():
        plan[f"{path}.weight"] = layer.shapes["weight"], "float16"
        if layer.columns and (own := special.get(layer.role, form)):
            plan[f"{path}.weight"] = (layer.rows, own.row_bytes(layer.columns)), "uint8"
            manifest[f"{path}.weight"] = {"type": own.name, "shape": [layer.rows, layer.columns]}

    random = np.random.default_rng(0)
    floats = random.standard_normal((2**17, 32), np.float32) * 0.02
    pools = {one.name: quantize(floats, one, "the pool") for one in (form, TIED_FORMAT)}
    with CheckpointWriter(folder, plan, metadata={CONFIG_KEY: json.dumps(manifest)}, write_through=False) as writer:
        for name, (size, _) in plan.items():
            if len(size) == 1:
                values = np.full(size, 0 if network.offset_norms else 1, np.float16)
            else:
                pool = pools[manifest[name]["type"]] if name in manifest else floats.astype(np.float16)
                values = pool.take(random.integers(len(pool), size=math.prod(size) // pool.shape[1]), axis=0)
            writer.write(name, torch.from_numpy(values.reshape(size)))
    record = {"format_version": FORMAT_VERSION, "type": low_bit, "dtype": "float32"}
    config_file.write_text(json.dumps(CONFIGS[shape] | {CONFIG_KEY: record}))
    return folder

"""GGUF files of random, valid blocks in any type. Quantising billions of weights would take many minutes."""

from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import SHAPES, tensor_shapes
from lmkin.weights.block_formats import HELD_FORMATS
from tests.lowbit.support import random_blocks

_FORMS = {form.ggml_name: form for form in HELD_FORMATS.values()}
KINDS = ("F16", "BF16", "F32", "Q4_K_M", *_FORMS)
_TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}assistant:"


def _kind_of(name: str, kind: str, layers: int) -> str:
    """As llama-quantize chooses, in outline: a head in Q6_K, and in Q4_K_M half of the values and downs too."""
    if kind not in (*_FORMS, "Q4_K_M") or kind == "Q8_0":
        return kind
    if name == "output.weight":
        return "Q6_K"
    if kind == "Q4_K_M" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        index, eighth = int(name.split(".")[1]), layers // 8
        return "Q6_K" if index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2 else "Q4_K"
    return kind.removesuffix("_M")


def _pool(kind: str) -> np.ndarray:
    """Runs of 256 values, to draw from."""
    if kind in _FORMS:
        return random_blocks(_FORMS[kind], 2**14, 256, spread=0.02)
    values = np.random.default_rng(0).standard_normal((2**14, 256), np.float32) * 0.02
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """With as many merges as a real one, so that opening it costs as much."""
    named = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = ["▁", *map(str, range(size - len(named) - 1))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(named + pieces)
    writer.add_token_scores([0.0] * len(named) + [-float(rank) for rank in range(len(pieces))])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(_TEMPLATE)


def write_random_gguf(target: Path, shape: str, kind: str) -> Path:
    """A Llama of one of `SHAPES`. A finished file is reused."""
    if target.exists():
        return target
    config = SHAPES[shape]
    layers, writer = config["num_hidden_layers"], gguf.GGUFWriter(staged := target.with_suffix(".part"), "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    shapes = {names.get_name(name, [".weight"]): size for name, size in tensor_shapes(config).items()}
    kinds = {name: _kind_of(name, kind, layers) if len(size) == 2 else "F32" for name, size in shapes.items()}
    pools, random = {one: _pool(one) for one in set(kinds.values())}, np.random.default_rng(0)
    for name, size in shapes.items():
        count = int(np.prod(size)) // 256 * pools[kinds[name]].shape[1]
        writer.add_tensor_info(name, size, np.dtype(np.float32), count, gguf.GGMLQuantizationType[kinds[name]])
    target.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, size in shapes.items():
        drawn = random.integers(2**14, size=int(np.prod(size)) // 256)
        writer.write_tensor_data(
            pools[kinds[name]].take(drawn, axis=0) if len(size) == 2 else np.ones(size, np.float32)
        )
    writer.close()
    return staged.rename(target)

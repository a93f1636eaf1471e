"""The reference checkpoints of other quantisers, and GGUF files made by llama.cpp's own programs."""

import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

import lmkin
from tests.support import ROOT

PACKED = ROOT / "tests" / "data" / "packed"
REFERENCES = sorted(path.name for path in PACKED.iterdir() if path.is_dir())
TEXTS = (
    *("Hello, people", "   three spaces  and\ttabs\n\n", "12345 + 6.78", "naïve 你好，世界 🙂", " ", "it's THEY'RE"),
    *("a</s>b <s> c", "<|im_start|>user\nhi<|im_end|>"),
)


def folder_of(name):
    return PACKED / name / "checkpoint"


def expected_of(name):
    tensors = load_file(PACKED / name / "expected.safetensors")
    return tensors["input_ids"], tensors["logits"]


def copy_of(name, target):
    return shutil.copytree(folder_of(name), target)


def load(source):
    return lmkin.get_model_tokenizer(source, "float32")[0]


@torch.no_grad()
def logits_of(source, length=24, ids=None):
    seeded = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    return load(source)(torch.tensor([list(ids or seeded)])).logits[0]


def rewritten(source, target, architecture=None, own_keys=None, keys=None, edit=lambda tensors: None):
    """A copy by the gguf package. `None` takes a key out, and a tensor is an array or bytes with their type."""
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    new = architecture or old
    writer = gguf.GGUFWriter(target, new)
    changes = {f"{new}.{key}": value for key, value in (own_keys or {}).items()} | (keys or {})
    for key, field in reader.fields.items():
        key = new + key.removeprefix(old) if key.startswith(f"{old}.") else key
        if not key.startswith("GGUF.") and key not in ("general.architecture", *changes):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    tensors = {
        one.name: (np.array(one.data), one.tensor_type) if one.data.dtype == np.uint8 else np.array(one.data)
        for one in reader.tensors
    }
    edit(tensors)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target

"""FP8 checkpoints, and AWQ's scaled activations, against the same numbers worked out in torch."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.errors import CheckpointError
from lmkin.testing import write_tiny_checkpoint
from lmkin.weights.fp8 import _table
from tests.families.modern import SIZES, write_modern
from tests.packed.support import logits_of
from tests.support import edit_json

IDS = list(range(40, 60))
_CHANNELS = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}, "input_activations": {"dynamic": True}}
# The config, the scale's name, and the rows and columns that share one.
LAYOUTS = {
    "tiles": ({"quant_method": "fp8", "weight_block_size": [24, 40]}, "_scale_inv", (24, 40)),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (999, 999)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 999)),
    "compressed": ({"quant_method": "compressed-tensors", "config_groups": {"a": _CHANNELS}}, "_scale", (1, 999)),
}


def to_fp8(folder, layout="tiles"):
    """In place. Returns the tensors that the folder then stands for."""
    (settings, suffix, (high, wide)), tensors = LAYOUTS[layout], load_file(folder / "model.safetensors")
    exact, random = dict(tensors), torch.Generator().manual_seed(0)
    for name, weight in exact.items():
        if weight.ndim == 2 and "layers" in name and not name.endswith(".gate.weight"):
            rows, columns = weight.shape
            scales = (
                (1 + torch.rand(-(-rows // high), -(-columns // wide), generator=random)) * weight.abs().max() / 448
            )
            each = scales.repeat_interleave(high, 0).repeat_interleave(wide, 1)[:rows, :columns]
            tensors[name] = (weight / each).to(torch.float8_e4m3fn)
            tensors[name + suffix], exact[name] = scales, tensors[name].float() * each
            if layout == "tensor":
                tensors[name + suffix], tensors[name.replace(".weight", ".input_scale")] = scales[0, 0], torch.ones(())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return exact


def distance(found, wanted):
    return (found - wanted).std() / wanted.std()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_byte_has_torchs_value(dtype):
    wanted = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    found = torch.from_numpy(_table(str(dtype).removeprefix("torch.")))
    assert torch.equal(found.isfinite(), wanted.isfinite()) and (found == wanted)[wanted.isfinite()].all()


@pytest.mark.parametrize(("name", "layout"), [*(("qwen3", one) for one in LAYOUTS), ("qwen3_moe", "tiles")])
def test_fp8_loads_quantises_and_exports(name, layout, tmp_path):
    floats = write_modern(tmp_path / "floats", name, torch_dtype="float32")
    save_file(to_fp8(folder := shutil.copytree(floats, tmp_path / "fp8"), layout), floats / "model.safetensors")
    wanted = logits_of(floats)
    assert distance(logits_of(folder), wanted) < 1e-5
    assert distance(logits_of(lmkin.export_model(folder, tmp_path / "stock", "transformers")[0]), wanted) < 1e-5
    assert distance(logits_of(lmkin.export_model(folder, tmp_path / "m.gguf", "gguf")[0]), wanted) < 0.003
    small = [
        lmkin.quantize(source, tmp_path / f"{source.name}-4", low_bit="q4_0").folder for source in (folder, floats)
    ]
    ours, theirs = (load_file(one / "model.safetensors") for one in small)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(("scale", "named"), [(None, "lacks"), (torch.ones(5, 5), "does not tile")])
def test_a_broken_scale_is_named(scale, named, tmp_path):
    to_fp8(folder := write_modern(tmp_path, "qwen3"))
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.mlp.up_proj.weight_scale_inv": scale}
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=named):
        logits_of(folder)


def awq_words(fields):
    """From `[n, outputs]`, in AutoAWQ's order."""
    eights = fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].long()
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


@pytest.mark.parametrize(
    ("model_type", "activation"), [("starcoder2", "act"), ("falcon", "act"), ("bloom", "gelu_impl")]
)
@torch.no_grad()
def test_awq_with_scaled_activations(model_type, activation, tmp_path):
    sizes = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes = SIZES if model_type == "starcoder2" else sizes
    folder = write_tiny_checkpoint(tmp_path / "model", sizes | {"model_type": model_type})
    model, tensors = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and path != "lm_head":
            outputs, inputs = module.weight.shape
            integers, zeros = torch.randint(16, (inputs, outputs)), torch.randint(6, 10, (inputs // 32, outputs))
            scales = (0.02 + 0.02 * torch.rand(zeros.shape)).half()
            module.weight[:] = ((integers - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)).T
            parts = {"qweight": awq_words(integers), "qzeros": awq_words(zeros), "scales": scales}
            tensors |= {f"{path}.{part}": value for part, value in parts.items()}
            del tensors[f"{path}.weight"]
            if path.endswith(("c_proj", "4h_to_h")):
                tensors[f"{path.rpartition('.')[0]}.{activation}.scales"] = divisors = (0.5 + torch.rand(inputs)).half()
                module.register_forward_pre_hook(lambda _, given, divisors=divisors: given[0] / divisors)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 32})
    wanted = model(torch.tensor([IDS])).logits[0]
    assert distance(logits_of(folder, ids=IDS), wanted) < 1e-4
    small = lowbit.AutoModelForCausalLM.load_low_bit(lmkin.quantize(folder, tmp_path / "small").folder)
    assert distance(small(torch.tensor([IDS])).logits[0], wanted) < 0.05

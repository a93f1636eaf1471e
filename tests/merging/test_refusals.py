"""What cannot be merged gets a message that names it, and leaves nothing behind."""

import errno
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkin import LmkinError, merge_adapter
from lmkin.adapters import lora_config
from lmkin.adapters.record import AdapterRecord, write_record
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.writer import CheckpointWriter
from tests.merging.models import load, train, write_base
from tests.support import edit_json

Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def refused(base, adapter, tmp_path):
    def check(message, folder=None, **options):
        before = set(tmp_path.rglob("*"))
        with pytest.raises(LmkinError, match=message) as raised:
            merge_adapter(folder or base("llama"), adapter, tmp_path / "out", **options)
        assert isinstance(raised.value, ValueError | OSError)
        assert set(tmp_path.rglob("*")) == before

    return check


def edit_tensors(file, change):
    tensors = load_file(file)
    change(tensors)
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({field: {"set": 1}}, f"sets {field}, which cannot be merged") for field in lora_config.REFUSED),
        *(({"init_lora_weights": s}, s) for s in ("pissa_niter_4", "lora_ga", "loftq", "corda", "astra", "new")),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"peft_type": "ADALORA"}, "peft_type ADALORA"),
        ({"use_tomorrow": True}, "sets use_tomorrow"),
        ({"enable_lora": [True, False, True]}, "sets enable_lora"),
        ({"r": 8}, "has rank 4, but r and rank_pattern .* give 8"),
        ({"r": 0}, "r must be a positive integer"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern holds a broken regular expression"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "does not target .*v_proj"),
        ({"layers_to_transform": [0]}, r"does not target model\.layers\.1"),
        ({"trainable_token_indices": [3]}, "lacks rows for the trainable_token_indices"),
        ({"modules_to_save": ["lm_head"]}, r"lacks lm_head\.weight"),
        ({"layer_replication": [[0, 3]]}, "has 2 layers"),
    ],
)
def test_config(changes, message, adapter, refused):
    edit_json(adapter / "adapter_config.json", **changes)
    refused(message)


def test_unknown_fields_that_are_not_set_are_harmless(base, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", use_tomorrow=False, tomorrow_config=None, tomorrow_pattern={})
    assert merge_adapter(base("llama"), adapter, tmp_path / "out").changed == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.clear(), "is empty: it holds no tensors"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.zeros(0)}), r"q_proj\.lora_A\.weight .* is empty"),
        (lambda t: t[f"{Q}.lora_B.weight"][3].fill_(torch.nan), r"1\.self_attn\.q_proj\.lora_B\.weight .* NaN"),
        (lambda t: t[f"{Q}.lora_A.weight"][0].fill_(-torch.inf), r"lora_A\.weight .* infinite"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), r"lacks lora_B of model\.layers\.1\.self_attn\.q_proj"),
        (lambda t: t.update({"base_model.model.v_head.weight": torch.ones(1, 32)}), r"v_head\.weight .* has no place"),
        (lambda t: t.update({f"{Q}.lora_E": torch.ones(4, 1)}), "lora_E .* cannot be merged"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(32)}), "magnitude_vector .* does not belong"),
        (lambda t: t.update({f"{Q}.lora_A.other.weight": torch.ones(4, 32)}), "same place"),
        (lambda t: t.update({f"llm.{k}": t.pop(k) for k in list(t)}), "has no place"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(50, 32)}), "50 rows in model.embed_tokens"),
        (lambda t: t.update({"base_model.model.model.norm.weight": torch.ones(31)}), r"norm\.weight .* shape \[31\]"),
        (lambda t: [t[f"{Q}.lora_{side}.weight"].mul_(1e30) for side in "AB"], "too extreme"),
    ],
)
def test_tensors(change, message, adapter, refused):
    edit_tensors(adapter / "adapter_model.safetensors", change)
    refused(message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_size": 16}, r"wrong base: .*lora_A\.weight .* \[4, 32\].* \[4, 16\]"),
        ("llama", {"num_hidden_layers": 1}, r"wrong base: .*layers\.1.* has no place"),
        ("llama", {"num_hidden_layers": 3}, r"wrong base: .*layers\.2.* more layers"),
        ("gpt2", {}, "wrong base: .* has no place"),
    ],
)
def test_wrong_base(name, changes, message, refused, tmp_path):
    refused(message, write_base(name, tmp_path / "base", **changes))


def test_wrong_base_of_the_right_shape(base, adapter, refused, tmp_path):
    write_record(adapter, AdapterRecord(model_id="owner/right", fingerprint=fingerprint(base("llama"))))
    refused("wrong base: .* owner/right", write_base("llama", tmp_path / "base", seed=5))
    assert merge_adapter(base("llama"), adapter, tmp_path / "out").changed == 4


def test_broken_bases(base, refused, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base")
    edit_tensors(
        folder / "model.safetensors", lambda t: t["model.layers.0.self_attn.v_proj.weight"][1].fill_(torch.nan)
    )
    refused(r"0\.self_attn\.v_proj\.weight in .*base.* holds NaN", folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "hqq"})
    refused("quantised with hqq", folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-10])
    refused(r"model\.safetensors is truncated: it ends before model\.norm\.weight", folder)


def test_float16_overflow(adapter, refused):
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: t[f"{Q}.lora_B.weight"].mul_(1e7))
    refused(r"1\.self_attn\.q_proj\.weight overflows float16.*--dtype", dtype="float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "npu:99"}, "npu:99 is not available"),
        ({"device": "gpu:99"}, "gpu:99 is not available"),
        ({"base_quant": "gptq"}, "base_quant"),
        ({"max_shard_size": "big"}, "shard size 'big'"),
    ],
)
def test_options(options, message, refused):
    refused(message, **options)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("convnext", {"target_modules": ["dwconv"], "r": 8}, "grouped convolution"),
        ("nomic", {"target_modules": ["k_proj"], "use_dora": True}, "transformers rearranges stored tensors"),
        ("opt", {"target_modules": ["embed_positions"]}, "may do more than apply its weight"),
        ("llama", {"target_modules": ["lm_head"], "lora_bias": True}, "lm_head has no bias"),
        ("llama", {"init_lora_weights": "pissa", "layer_replication": [(0, 1), (0, 2)]}, "'pissa' cannot be rebuilt"),
    ],
)
def test_adapters_that_no_weight_reproduces(name, settings, message, base, adapter, refused):
    train(load(base(name)), adapter, **settings)
    refused(message, base(name))


def test_quantisation_of_layers_that_are_split_on_load(base, adapter, refused):
    train(load(base("nomic")), adapter, target_modules=["o_proj"])
    refused("base_quant nf4 cannot be applied", base("nomic"), base_quant="nf4")


def test_head_that_was_random_and_not_saved(base, adapter, refused):
    train(load(base("bert"), "BertForSequenceClassification"), adapter, task_type="SEQ_CLS")
    refused(r"needs bert\.pooler\.dense\.weight", base("bert"))


def test_output_is_never_an_input_or_someones_work(base, adapter, tmp_path):
    (tmp_path / "link").symlink_to(adapter)
    for target, message in [
        (base("llama"), "is the input"),
        (tmp_path / "link", "is the input"),
        (tmp_path, "contains"),
    ]:
        with pytest.raises(LmkinError, match=message):
            merge_adapter(base("llama"), adapter, target, overwrite=True)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(LmkinError, match=r"not empty.*--overwrite"):
        merge_adapter(base("llama"), adapter, tmp_path / "out")
    with pytest.raises(LmkinError, match="order is BASE ADAPTER OUT"):
        merge_adapter(adapter, base("llama"), tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    merge_adapter(base("llama"), adapter, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_no_room(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    refused("not enough disk space for .*out")


def test_disk_fills_up_midway(refused, monkeypatch):
    write = CheckpointWriter.write

    def failing(self, name, tensor):
        if name == "model.norm.weight":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, tensor)

    monkeypatch.setattr(CheckpointWriter, "write", failing)
    threads = torch.get_num_threads()
    refused("disk filled up while writing .*out")
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verification_catches_a_wrong_merge(dtype, refused, monkeypatch):
    right = lora_config.LoraSettings.rank_and_scale
    monkeypatch.setattr(lora_config.LoraSettings, "rank_and_scale", lambda self, *n: (4, 1.01 * right(self, *n)[1]))
    refused("verification failed", verify=True, dtype=dtype)

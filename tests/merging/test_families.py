"""The families, against the logits of the vendors' own code and against live adapters."""

import pytest
import torch

import lmkin
from lmkin.adapters.record import AdapterRecord, BaseQuantization, write_record
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import UsageError
from tests.merging.models import assert_same, outputs, train
from tests.support import FAMILIES, VARIANTS, checkpoint, expected_tensors, read

INT4 = "chatglm2-6b-int4"


def load_family(folder):
    return lmkin.get_model_tokenizer(folder, torch.float32)[0]


@pytest.mark.parametrize("adapter", ["lora-default", "lora-all-linear"])
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != INT4])
def test_vendor_logits(variant, adapter, tmp_path):
    lmkin.merge_adapter(checkpoint(variant), FAMILIES / variant / adapter, tmp_path / "out", dtype="float32")
    expected = expected_tensors(variant)
    wanted = expected[adapter.replace("-", "_") + "_logits"].flatten()
    assert_same(outputs(load_family(tmp_path / "out"), expected["input_ids"]), wanted, expected["logits"].flatten())


def test_side_files_and_dtypes_stay_as_they_are(tmp_path):
    source, out = checkpoint("baichuan-7b"), tmp_path / "out"
    report = lmkin.merge_adapter(source, FAMILIES / "baichuan-7b" / "lora-default", out)
    before, after = Checkpoint(source), Checkpoint(out)
    assert {n: (t.shape, t.dtype) for n, t in before.tensors.items()} == {
        n: (t.shape, t.dtype) for n, t in after.tensors.items()
    }
    changed = [name for name in before.tensors if not torch.equal(before.read(name), after.read(name))]
    assert changed and all("W_pack" in name for name in changed) and report.changed == len(changed)
    for name in ("tokenizer.model", "generation_config.json", "special_tokens_map.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    kept = {key: value for key, value in read(source / "config.json").items() if key != "auto_map"}
    assert {key: value for key, value in read(out / "config.json").items() if key != "lmkin_model_type"} == kept


def test_packed_base_is_unpacked(tmp_path):
    live = train(load_family(checkpoint(INT4)), tmp_path / "adapter", target_modules=["query_key_value"])
    lmkin.merge_adapter(checkpoint(INT4), tmp_path / "adapter", tmp_path / "out", dtype="float32", verify=True)
    assert all(info.dtype == "float32" for info in Checkpoint(tmp_path / "out").tensors.values())
    assert_same(outputs(load_family(tmp_path / "out")), outputs(live), outputs(load_family(checkpoint(INT4))))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("baichuan2-7b", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("baichuan2-13b", {"trainable_token_indices": {"model.embed_tokens": [5, 47]}}),
        ("baichuan-7b", {"target_modules": ["lm_head"]}),
        ("qwen-7b", {"trainable_token_indices": {"transformer.wte": [5], "lm_head": [5, 6]}}),
        ("chatglm3-6b", {"target_modules": ["word_embeddings", "output_layer"], "bias": "all"}),
    ],
)
def test_embedding_and_head(variant, settings, tmp_path):
    settings = {"target_modules": lmkin.lora_targets(checkpoint(variant)), **settings}
    live = train(load_family(checkpoint(variant)), tmp_path / "adapter", **settings)
    lmkin.merge_adapter(checkpoint(variant), tmp_path / "adapter", tmp_path / "out", dtype="float32", verify=True)
    assert_same(outputs(load_family(tmp_path / "out")), outputs(live))


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b-aug2023"])
def test_grown_vocabulary_with_its_tokenizer(variant, tmp_path):
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint(variant), torch.float32)
    rows = model.get_input_embeddings().num_embeddings + 8
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(rows, mean_resizing=False)
    save, targets = {"save_embedding_layers": True}, lmkin.lora_targets(checkpoint(variant))
    live = train(model, tmp_path / "adapter", save, target_modules=targets)
    tokenizer.save_pretrained(tmp_path / "adapter")

    lmkin.merge_adapter(checkpoint(variant), tmp_path / "adapter", tmp_path / "out", dtype="float32")

    merged, merged_tokenizer, _ = lmkin.get_model_tokenizer(tmp_path / "out", torch.float32)
    assert merged_tokenizer.encode("a <tool> b") == tokenizer.encode("a <tool> b")
    ids = torch.tensor([[3, rows - 1, 9]])
    assert_same(outputs(merged, ids), outputs(live, ids))


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["W_pack"], "trainable_token_indices": {"lm_head": [5]}}],
)
def test_normalised_head_cannot_take_what_peft_adds_beside_it(settings, tmp_path):
    train(load_family(checkpoint("baichuan2-7b")), tmp_path / "adapter", **settings)
    with pytest.raises(UsageError, match=r"normalises the rows of lm_head\.weight"):
        lmkin.merge_adapter(checkpoint("baichuan2-7b"), tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm3-6b"])
def test_adapter_of_the_qlora_builder(variant, tmp_path):
    live = lmkin.build_qlora_model(checkpoint(variant), return_tokenizer=False, torch_dtype="float32").eval()
    torch.manual_seed(0)
    for parameter in live.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) if parameter.requires_grad else 0
    for module in live.modules():
        module.compute_dtype = torch.float32
    live.save_pretrained(tmp_path / "adapter")
    quantization = BaseQuantization(method="nf4", dtype="float32")
    write_record(tmp_path / "adapter", AdapterRecord(quantization=quantization))
    lmkin.merge_adapter(checkpoint(variant), tmp_path / "adapter", tmp_path / "out", dtype="float32", verify=True)
    assert_same(outputs(load_family(tmp_path / "out")), outputs(live))


def test_lora_bias_needs_a_bias(tmp_path):
    train(load_family(checkpoint("qwen-7b")), tmp_path / "adapter", target_modules=["c_proj"], lora_bias=True)
    with pytest.raises(UsageError, match=r"lora_bias.*c_proj has no bias"):
        lmkin.merge_adapter(checkpoint("qwen-7b"), tmp_path / "adapter", tmp_path / "out")

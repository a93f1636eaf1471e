"""An adapter goes on its own base only, in any form of it, and only if that base is whole."""

import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

import lmkin
from lmkin.adapters.record import RECORD_FILE, read_record
from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.errors import CheckpointError, UsageError
from lmkin.generation.plan import make_plan
from tests.merging.models import IDS, load, train
from tests.merging.test_paddle import PADDLE, reference
from tests.support import edit_json, write_llama


def built(build, base, out, **options):
    model = build(base, lora_config=LoraConfig(r=4, target_modules="all-linear"), return_tokenizer=False, **options)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(out)
    return model.eval()


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base, an adapter with and without a record, the merge, and each model as a low-bit folder and a GGUF file."""
    root = tmp_path_factory.mktemp("family")
    built(lmkin.build_lora_model, write_llama(root / "base"), root / "adapter")
    shutil.copytree(root / "adapter", root / "bare", ignore=shutil.ignore_patterns(RECORD_FILE))
    lmkin.merge_adapter(root / "base", root / "adapter", root / "merged")
    for name in ("base", "merged"):
        lmkin.quantize(root / name, root / f"{name}-int4", low_bit="sym_int4")
        lmkin.export_model(root / f"{name}-int4", root / f"{name}.gguf", "gguf")
    return root


@pytest.mark.parametrize("form", ["", "-int4", ".gguf"])
@pytest.mark.parametrize("adapter", ["adapter", "bare"])
def test_no_form_of_a_merged_model_takes_the_adapter_again(form, adapter, family, tmp_path, caplog):
    with pytest.raises(UsageError, match=r"wrong base.*merged into this model already"):
        make_plan(family / f"merged{form}", [family / adapter])
    with pytest.raises(UsageError, match=r"wrong base.*merged into this model already"):
        lmkin.merge_adapter(family / f"merged{form}", family / adapter, tmp_path / "out")
    assert make_plan(family / f"base{form}", [family / adapter]).variants[0].adapter
    assert "cannot be checked" not in caplog.text


@pytest.mark.parametrize("form", ["-int4", ".gguf"])
def test_a_copy_of_another_model_is_the_wrong_base(form, family, tmp_path):
    built(lmkin.build_lora_model, family / "merged", tmp_path / "second")
    with pytest.raises(UsageError, match=r"wrong base.*were made from others"):
        make_plan(family / f"base{form}", [tmp_path / "second"])


def test_an_adapter_can_be_subtracted_and_then_merged_again(family, tmp_path):
    lmkin.merge_adapter(family / "merged", {family / "bare": -1}, tmp_path / "back")
    assert lmkin.merge_adapter(tmp_path / "back", family / "bare", tmp_path / "again").changed


@pytest.mark.parametrize(
    "quantization", [None, {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["lm_head", "o_proj"]}]
)
def test_the_builders_adapter_merges_onto_the_base_that_it_saw(quantization, family, tmp_path):
    config = quantization and BitsAndBytesConfig(load_in_4bit=True, **quantization)
    live = built(lmkin.build_qlora_model, family / "base", tmp_path / "adapter", quantization_config=config)
    recorded = read_record(tmp_path / "adapter").quantization
    assert (recorded.method, recorded.double_quant) == (("fp4", False) if quantization else ("nf4", True))
    lmkin.merge_adapter(family / "base", tmp_path / "adapter", tmp_path / "out")
    with torch.enable_grad():  # Else bitsandbytes may take a kernel that rounds to bfloat16.
        wanted = live.train()(IDS).logits
    assert (load(tmp_path / "out")(IDS).logits - wanted).norm() < 0.01 * wanted.norm()


def test_an_adapter_of_a_quantised_twin_needs_to_be_told_its_base(base, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/llama-bnb-4bit")
    with pytest.raises(UsageError, match=r"llama-bnb-4bit, which is quantised.*--base-quant nf4"):
        lmkin.merge_adapter(base("llama"), adapter, tmp_path / "out")
    assert lmkin.merge_adapter(base("llama"), adapter, tmp_path / "out", base_quant="nf4").base_quant == "nf4"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("base_quant", ["none", "nf4", "int8"])
@pytest.mark.parametrize("name", ["model.norm", "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj"])
def test_a_base_with_a_value_that_is_no_number(name, base_quant, value, base, adapter, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base")
    tensors = load_file(base("llama") / "model.safetensors")
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].clone()
    tensors[f"{name}.weight"].view(-1)[-1] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=f"{name}.weight .* holds NaN or infinite"):
        lmkin.merge_adapter(folder, adapter, tmp_path / "out", base_quant=base_quant)
    assert not (tmp_path / "out").exists()


def without(source, target, part):
    checkpoint = Checkpoint(source)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
    specs = {name: (info.shape, info.dtype) for name, info in checkpoint.tensors.items() if part not in name}
    with CheckpointWriter(target, specs, max_shard_size="1GB", name=checkpoint.files[0].name) as writer:
        for name in specs:
            writer.write(name, checkpoint.read(name))
    return target


@pytest.mark.parametrize("part", ["layers.1.input_layernorm", "layers.0.mlp.down_proj", "layers.1."])
def test_a_base_with_its_own_code_that_lacks_a_tensor(part, base, tmp_path):
    train(load(base("llama")), tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=[0])
    folder = without(base("llama"), tmp_path / "base", part)
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoModel": "modeling_own.Own"})
    with pytest.raises(CheckpointError, match=f"lacks .*{part.rstrip('.')}"):
        lmkin.merge_adapter(folder, tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("part", ["layers.1.input_layernorm", "post_attention_layernorm", "llama.norm", "lm_head"])
def test_a_paddle_base_that_lacks_a_tensor(part, tmp_path):
    adapter, about, _ = reference("plain")
    with pytest.raises(CheckpointError, match=f"lacks .*{part}"):
        lmkin.merge_adapter(without(PADDLE / about["base_paddle"], tmp_path / "base", part), adapter, tmp_path / "out")


def test_an_adapter_that_has_lost_a_whole_target(base, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj", "v_proj", "down_proj"])
    with pytest.raises(UsageError, match="down_proj, but the adapter has no tensors"):
        lmkin.merge_adapter(base("llama"), adapter, tmp_path / "out")


def test_an_adapter_that_has_lost_the_rows_of_its_tokens(base, adapter, tmp_path):
    (settings := adapter / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"48": {"content": "<x>"}}}')
    with pytest.raises(UsageError, match=r"'<x>' the id 48.*save_embedding_layers"):
        lmkin.merge_adapter(base("llama"), adapter, tmp_path / "out")
    edit_json(settings, pad_token="<x>")
    assert lmkin.merge_adapter(base("llama"), adapter, tmp_path / "out").changed

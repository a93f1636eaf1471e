import copy
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import BitsAndBytesConfig

import lmkin
from lmkin.errors import UsageError
from tests.support import FAMILIES, VARIANTS, checkpoint, read, write_llama
from tests.tuning.helpers import weights, write_stock_model

IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))
ONE_OF_EACH = ["baichuan2-13b", "chatglm3-6b", "qwen-7b"]


def gradients(model):
    model.zero_grad()
    model(input_ids=IDS, labels=IDS).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def started(model):
    """B starts at zero, which would leave A without a gradient."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def adapted(model):
    return {name.split(".lora_")[0].rpartition(".")[2] for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_default_adapter_is_on_the_plugins_targets_and_trains(variant):
    model, tokenizer = lmkin.build_lora_model(checkpoint(variant), torch_dtype="float32")
    config = model.peft_config["default"]
    assert isinstance(model, PeftModel) and model.training and tokenizer.pad_token_id is not None
    assert (config.r, config.lora_alpha, config.lora_dropout, config.bias) == (64, 16, 0.1, "none")
    assert config.task_type == "CAUSAL_LM"
    assert adapted(model) == {{"bai": "W_pack", "cha": "query_key_value", "qwe": "c_attn"}[variant[:3]]}
    assert all(g.isfinite().all() and g.any() for g in gradients(started(model)).values())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("build", [lmkin.build_lora_model, lmkin.build_qlora_model])
@pytest.mark.parametrize("variant", [*ONE_OF_EACH, "llama"])
def test_checkpointing_gives_the_same_gradients(llama, variant, build, reentrant):
    folder = llama if variant == "llama" else checkpoint(variant)
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = started(build(folder, lora_config=config, return_tokenizer=False))
    plain = gradients(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert model.is_activation_checkpointing and all(gradient.any() for gradient in plain.values())
    torch.testing.assert_close(gradients(model), plain)


@pytest.mark.parametrize("variant", ONE_OF_EACH)
@pytest.mark.parametrize(("targets", "published"), [(None, "lora-default"), ("all-linear", "lora-all-linear")])
def test_saved_adapters_have_the_vendors_names(tmp_path, variant, targets, published):
    model, _ = lmkin.build_lora_model(checkpoint(variant), LoraConfig(target_modules=targets), torch_dtype="float32")
    started(model).eval().save_pretrained(tmp_path)
    assert weights(tmp_path).keys() == torch.load(FAMILIES / variant / published / "adapter_model.bin").keys()
    again = PeftModel.from_pretrained(lmkin.build_model(checkpoint(variant), False, torch_dtype="float32"), tmp_path)
    torch.testing.assert_close(again(input_ids=IDS).logits, model(input_ids=IDS).logits)


QUANTIZATIONS = {
    "nf4": (None, bnb.nn.Linear4bit),
    "fp4": (BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4"), bnb.nn.Linear4bit),
    "int8": (BitsAndBytesConfig(load_in_8bit=True), bnb.nn.Linear8bitLt),
}


@pytest.mark.parametrize("kind", QUANTIZATIONS)
@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_qlora_learns_and_an_evaluation_does_not_cut_its_gradients(variant, kind):
    quantization, layer_class = QUANTIZATIONS[kind]
    lora = LoraConfig(r=4, target_modules="all-linear")
    before = copy.deepcopy((quantization and quantization.to_dict(), lora))
    model = started(lmkin.build_qlora_model(checkpoint(variant), quantization, lora, False))
    assert (quantization and quantization.to_dict(), lora) == before
    layers = [module for module in model.modules() if isinstance(module, layer_class)]
    assert len(layers) == model.architecture.num_layers * len(model.architecture.names.block_linears)
    assert kind == "int8" or {layer.weight.quant_type for layer in layers} == {kind}

    first = gradients(model)
    with torch.no_grad():
        loss = model.eval()(input_ids=IDS, labels=IDS).loss
    torch.testing.assert_close(gradients(model.train()), first)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(4):
        gradients(model)
        optimizer.step()
    assert model(input_ids=IDS, labels=IDS).loss < loss - 1


def test_default_quantisation(llama):
    config = lmkin.build_qlora_model(llama, return_tokenizer=False).config.quantization_config
    assert (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant) == ("nf4", True)
    assert config.bnb_4bit_compute_dtype == torch.float16


def test_one_config_serves_two_families_and_stays_as_it_was(llama):
    config = LoraConfig(r=2, inference_mode=True)
    assert adapted(lmkin.build_lora_model(llama, config, False)) == {"q_proj", "k_proj", "v_proj"}
    assert adapted(lmkin.build_lora_model("qwen-7b", config, False, model_dir=checkpoint("qwen-7b"))) == {"c_attn"}
    assert config == LoraConfig(r=2, inference_mode=True)


@pytest.mark.parametrize("build", [lmkin.build_lora_model, lmkin.build_qlora_model])
@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("gpt2", {}, {"c_attn", "c_proj", "c_fc"}),
        ("t5", {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0}, {"q", "k", "v", "o", "wi", "wo"}),
    ],
)
def test_a_model_without_a_plugin_gets_all_linear_layers(tmp_path, build, model_type, config, expected):
    model, _ = build(write_stock_model(tmp_path, model_type, **config))
    assert adapted(model) == expected
    assert all(gradient.any() for gradient in gradients(started(model)).values())


def test_the_model_alone_needs_no_tokenizer(tmp_path):
    (write_llama(tmp_path) / "tokenizer.model").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    assert lmkin.build_model(tmp_path, False).config.hidden_size == read(tmp_path / "config.json")["hidden_size"]


def test_mistakes(llama):
    with pytest.raises(UsageError, match=r"no module called k_prj.*k_proj"):
        lmkin.build_lora_model(llama, LoraConfig(target_modules=["q_proj", "k_prj"]))
    with pytest.raises(UsageError, match="lora_config="):
        lmkin.build_qlora_model(llama, LoraConfig())
    with pytest.raises(UsageError, match="NormalizedHead"):
        lmkin.build_lora_model(checkpoint("baichuan2-7b"), LoraConfig(trainable_token_indices={"lm_head": [5]}))


@pytest.mark.skipif(not bnb.functional.has_avx512bf16(), reason="bitsandbytes asks for its kernel only on AVX512-BF16")
def test_importing_bitsandbytes_asks_the_hub_for_no_code():
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def send_error(self, *_):
            requests.append(self.path)
            super().send_error(404)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = subprocess.run(
            [sys.executable, "-c", "from lmkin.compat.bitsandbytes import import_bitsandbytes; import_bitsandbytes()"],
            env={**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"},
            capture_output=True,
            check=True,
        )
        server.shutdown()
    assert (requests, done.stderr) == ([], b"")

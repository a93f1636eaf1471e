import pytest
import torch
from peft import LoraConfig

import lmkin
from tests.families.modern import write_modern


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("build", [lmkin.build_lora_model, lmkin.build_qlora_model])
def test_the_builders_defaults_train_a_mixture(name, build, tmp_path, caplog):
    model, _ = build(write_modern(tmp_path, name))
    ids = torch.arange(12)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    trained = {name.split(".")[-4] for name, one in model.named_parameters() if one.grad is not None and one.grad.any()}
    assert trained == {"q_proj", "k_proj", "v_proj", "o_proj"} and "only the attention" in caplog.text
    assert ("stay in float" in caplog.text) == (build is lmkin.build_qlora_model)


def test_without_dropout_the_experts_are_adapted_too(tmp_path):
    model, _ = lmkin.build_lora_model(write_modern(tmp_path, "mixtral"), LoraConfig(r=4))
    assert any("experts" in name for name, one in model.named_parameters() if one.requires_grad)

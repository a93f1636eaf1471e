"""Today's families: their names, their folders unchanged by a plugin, and the fast path against their classes."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkin
from lmkin import lowbit
from lmkin.host import dispatch
from lmkin.host.resolve import resolve
from tests.families.modern import CONFIGS, make_routing_decisive, write_modern


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_keeps_its_tokens_template_and_targets(name, tmp_path):
    folder = write_modern(tmp_path, name)
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    assert tokenizer.chat_template is None and resolve(folder).chat_format is None
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(folder).get_vocab()
    assert lmkin.lora_targets(folder) == (["q_proj", "k_proj", "v_proj"] if name == "llama3" else [])


@pytest.mark.parametrize(
    ("name", "huggingface", "modelscope"),
    [
        ("llama3.1-8b-instruct", "meta-llama/Llama-3.1-8B-Instruct", "LLM-Research/Meta-Llama-3.1-8B-Instruct"),
        ("llama3-8b", "meta-llama/Meta-Llama-3-8B", "LLM-Research/Meta-Llama-3-8B"),
        ("qwen2.5-7b-instruct", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct"),
        ("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B"),
        ("gemma-3-1b-it", "google/gemma-3-1b-it", "LLM-Research/gemma-3-1b-it"),
        ("glm-4-9b-0414", "zai-org/GLM-4-9B-0414", "ZhipuAI/GLM-4-9B-0414"),
    ],
)
def test_names_and_ids(name, huggingface, modelscope):
    entry = dispatch.find_name(name)
    assert [source.model_id for source in entry.sources().values()] == [huggingface, modelscope]
    assert dispatch.find_hub_id(huggingface) == entry


@pytest.mark.parametrize(("name", "prompt"), [*((name, 40) for name in CONFIGS), ("phi3", 28), ("gemma3_text", 12)])
def test_the_fast_path_gives_the_classs_logits_past_the_window_and_the_original_length(name, prompt, tmp_path):
    folder = make_routing_decisive(write_modern(tmp_path / "float", name))
    fast = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    fast.save_low_bit(tmp_path / "low")
    # With the same rounded weights in the class, only the rounding of the activations is left.
    (decoded,) = lmkin.export_model(tmp_path / "low", tmp_path / "stock", "transformers")
    stock = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    ids, steps = torch.randint(256, (1, prompt), generator=torch.Generator().manual_seed(0)), 48 - prompt
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    output = fast.generate(ids, do_sample=False, **options)
    assert lowbit.runtime_info(fast).native_passes == steps
    with torch.no_grad():
        wanted = torch.cat([stock(output.sequences[:, :end]).logits[:, -1] for end in range(prompt, 48)])
    errors = (torch.cat(output.logits) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.max() < 0.06


@pytest.mark.parametrize("fault", ["Missing", "Misshapen"])
@pytest.mark.parametrize(("name", "part"), [("mixtral", "w3"), ("qwen3_moe", "gate_proj")])
def test_a_damaged_expert_is_named(name, part, fault, tmp_path):
    file = write_modern(tmp_path, name) / "model.safetensors"
    tensors = load_file(file)
    damaged = next(key for key in tensors if key.endswith(f"experts.1.{part}.weight"))
    cut = tensors.pop(damaged)[1:]
    save_file(tensors | ({damaged: cut} if fault == "Misshapen" else {}), file)
    with pytest.raises(lmkin.LmkinError, match=f"{fault}: {damaged}"):
        lmkin.get_model_tokenizer(tmp_path)

"""Low-bit folders through transformers' Auto classes, called as lm-eval calls them."""

import subprocess
import sys

from tests.families.current import write_current
from tests.support import checkpoint, write_llama
from tests.tuning.helpers import write_stock_model

SCRIPT = """
import sys, torch, transformers, lmkin
from lmkin import lowbit
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.append("examples/lmkin-wren")
import lmkin_wren, lmkin.testing
lmkin.register_plugin(lmkin_wren)
lmkin.register_auto_classes()
lmkin.register_auto_classes()
sizes = {"vocab_size": 288, "width": 64, "floors": 2, "heads": 4, "kv_heads": 2, "context": 256}
wren = lmkin.testing.write_tiny_checkpoint(sys.argv[1] + "/wren", {"model_type": "wren", **sizes})
assert AutoTokenizer.from_pretrained(wren).chat_template == lmkin_wren.TEMPLATE
out, *sources = sys.argv[1:]
ids = torch.tensor([[5, 9, 44, 7]])
for number, source in enumerate(sources):
    saved = f"{out}/{number}"
    quantized = lowbit.AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True)
    quantized.save_low_bit(saved)
    options = {"revision": "main", "trust_remote_code": False, "gguf_file": None, "subfolder": ""}
    AutoConfig.from_pretrained(saved, **options), AutoTokenizer.from_pretrained(saved, use_fast=True, **options)
    options |= {"dtype": "auto", "quantization_config": None, "max_memory": None, "device_map": {"": "cpu"}}
    for model in (
        lmkin.get_model_tokenizer(saved)[0],
        AutoModelForCausalLM.from_pretrained(saved),
        AutoModelForCausalLM.from_pretrained(saved, **options).to("cpu"),
    ):
        model.eval().tie_weights()
        assert lowbit.runtime_info(model) and torch.equal(model(ids).logits, quantized(ids).logits), source
for model in (AutoModelForCausalLM.from_pretrained(source), AutoModelForCausalLM.from_config(model.config)):
    assert type(model) is transformers.LlamaForCausalLM
assert type(AutoModelForCausalLM.from_pretrained(sources[-2])) is transformers.Qwen3_5ForCausalLM
"""


def test_low_bit_folders_open_after_the_auto_classes_are_registered(tmp_path):
    # In another process, since the call changes transformers' tables for good.
    write_stock_model(tmp_path / "qwen2", "qwen2", num_key_value_heads=2, intermediate_size=96)
    vendors = map(checkpoint, ("qwen-7b", "chatglm2-6b", "minicpm-2b"))
    write_current(tmp_path / "wrapper", "qwen3_5")
    sources = *vendors, tmp_path / "qwen2", tmp_path / "wrapper", write_llama(tmp_path / "llama")
    command = [sys.executable, "-c", SCRIPT, tmp_path, *sources]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    assert result.returncode == 0, result.stderr[-3000:]

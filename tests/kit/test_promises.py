"""What `lmkin info` promises for a folder, each job does. What it does not promise, the job refuses in one message."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import lmkin
from lmkin import lowbit
from lmkin.chat import Conversation
from tests.generation.support import write_adapter, write_chat_model
from tests.packed.test_fp8_and_awq import to_fp8
from tests.support import ROOT, checkpoint, edit_json

SIZES = {"vocab_size": 608, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 608, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 2}
HALVES = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in [("layers", 1), ("ffn_dim", 32)]}
HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
VISION = {"hidden_size": 32, "intermediate_size": 32}
STOCK = {
    "GPT2LMHeadModel": SIZES,
    "RobertaForMaskedLM": SIZES,
    "BertModel": SIZES,
    "LlamaForSequenceClassification": SIZES,
    "T5ForConditionalGeneration": SEQ2SEQ | {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "WhisperForConditionalGeneration": SEQ2SEQ | HALVES | {"bos_token_id": 1, "begin_suppress_tokens": None},
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "Qwen3_5ForConditionalGeneration": {
        "text_config": TEXT | {"layer_types": ["full_attention"]},
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def keep_few_rows(folder):
    edit_json(folder / "config.json", vocab_size=64)
    edit_tensors(
        folder, lambda found: found.update({n: t[:64] for n, t in found.items() if "embed" in n or "head" in n})
    )


EDITS = {
    "plain": lambda folder: None,
    "no tokenizer": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
    "no template": lambda folder: (folder / "chat_template.jinja").unlink(),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "cut weights": lambda folder: (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9]),
    "cut vocabulary": lambda folder: (file := folder / "tokenizer.model").write_bytes(file.read_bytes()[:99]),
    "missing tensor": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight")),
    "extra tensor": lambda folder: edit_tensors(folder, lambda tensors: tensors.update(stray=torch.ones(2))),
    "few rows": keep_few_rows,
    "fp8": to_fp8,
    "other width": edit_config(intermediate_size=128),
    "unknown activation": edit_config(hidden_act="nope"),
    "unknown key": edit_config(qk_clip=2),
    "unknown type": edit_config(model_type="nope", architectures=["Nope"]),
    "own code": edit_config(model_type="nope", auto_map={"AutoConfig": "nope.Config"}),
    "unknown packing": edit_config(quantization_config={"quant_method": "gptq", "bits": 7}),
}
OTHERS = ("low-bit", "partly float", "float gguf", "low-bit gguf", "chatglm-6b", "gptq")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


def write(kind, base, folder):
    """A model of this kind, and a LoRA for it."""
    if kind == "chatglm-6b":
        return checkpoint(kind), next(checkpoint(kind).parent.glob("lora*"))
    adapter = folder.with_name("adapter")
    if kind == "gptq":
        source = ROOT / "tests/data/packed/llama-gptq4-sym/checkpoint"
        get_peft_model(lmkin.get_model_tokenizer(source)[0], LoraConfig()).save_pretrained(adapter)
        return source, adapter
    if kind in STOCK:
        model = (model_class := getattr(transformers, kind))(model_class.config_class(**STOCK[kind]))
        shutil.copytree(base, folder, ignore=shutil.ignore_patterns("generation_config.json"))
        model.save_pretrained(folder)
        targets = ["q", "q_proj", "query", "c_attn"]
        get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False)).save_pretrained(adapter)
        return folder, adapter
    if kind in EDITS:
        EDITS[kind](shutil.copytree(base, folder))
    elif kind.endswith("gguf"):
        low_bit = "sym_int8" if kind == "low-bit gguf" else None
        folder = lmkin.export_model(base, folder.with_suffix(".gguf"), "gguf", low_bit=low_bit)[0]
    else:
        left = ["o_proj"] if kind == "partly float" else []
        model = lowbit.AutoModelForCausalLM.from_pretrained(base, load_in_4bit=True, modules_to_not_convert=left)
        model.save_low_bit(folder)
    return folder, write_adapter(base, adapter)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*STOCK, *EDITS, *OTHERS])
def test_info_says_what_each_job_then_does(kind, base, tmp_path, run_cli):
    model, adapter = write(kind, base, tmp_path / "model")
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "Hello there"}))
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    jobs = {
        "chat": ["--prompt", "Hi", "--max-new-tokens", 2],
        "batch": [prompts, tmp_path / "replies.jsonl", "--max-new-tokens", 2],
        "eval": [data],
        "tune": [data, tmp_path / "tuned", "--max-steps", 1],
        "merge": [adapter, tmp_path / "merged"],
        "quantize": [tmp_path / "quantized", "--low-bit", "sym_int4"],
        "export gguf": [tmp_path / "exported.gguf", "--to", "gguf"],
        "export transformers": [tmp_path / "exported", "--to", "transformers"],
    }
    status, output, errors = run_cli("info", model)
    assert status == 0, errors
    facts = {key: value.strip() for key, _, value in (line.partition("  ") for line in output.splitlines())}
    promised = {*facts["jobs"].split(", ")} - {"none", "serve"}
    promised |= {f"export {to}" for to in ("gguf", "transformers") if facts[f"export to {to}"].startswith("yes")}
    outcomes = {job: run_cli(job.split()[0], model, *arguments) for job, arguments in jobs.items()}
    done = {job for job, (status, _, _) in outcomes.items() if status == 0}
    assert done == promised, (output, {job: outcomes[job][2] for job in done ^ promised})
    if "chat" in done:
        opened = Conversation.open(model, low_bit=None if kind in ("low-bit", "partly float", "gptq") else "sym_int4")
        assert (opened.model is None) == facts["fast path"].startswith("yes")

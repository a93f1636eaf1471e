"""The shared decoder against transformers' Llama at the same shape, and how soon commands and tokenizers are ready.

python -m benchmarks.families [--layers 4] [--vocabularies FOLDER ...]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.common import SHAPES, describe_machine, measure
from lmkin.host.resolve import resolve
from lmkin.modeling.classes import load_config
from lmkin.text.loading import load_tokenizer

PROMPT, NEW_TOKENS = 128, 16


def vendor_configs(llama):
    """Each family's config at the Llama's shape. Only ChatGLM can share key/value heads."""
    head, mlp = llama["hidden_size"] // llama["num_attention_heads"], llama["intermediate_size"]
    full = {**llama, "num_key_value_heads": llama["num_attention_heads"]}
    alibi = {key: value for key, value in full.items() if key != "max_position_embeddings"}
    fused = {"kv_channels": head, "seq_length": 2048}
    chatglm = {
        "padded_vocab_size": llama["vocab_size"],
        "num_layers": llama["num_hidden_layers"],
        "multi_query_group_num": llama["num_key_value_heads"],
        "ffn_hidden_size": mlp,
        "add_qkv_bias": True,
    }
    qwen = {"intermediate_size": 2 * mlp, "use_dynamic_ntk": True, "use_logn_attn": True}
    return {
        "baichuan-7b": (full, {**full, "model_type": "baichuan"}),
        "baichuan2-13b": (full, {**alibi, "model_type": "baichuan"}),
        "chatglm3-6b": (llama, {**llama, **fused, **chatglm, "model_type": "chatglm"}),
        "qwen-7b": (full, {**full, **fused, **qwen, "model_type": "qwen"}),
    }


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def speeds(model):
    clock, ids = Clock(), torch.randint(3, 1000, (1, PROMPT))
    model.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False, streamer=clock)
    return PROMPT / (clock.times[1] - clock.times[0]), (NEW_TOKENS - 1) / (clock.times[-1] - clock.times[1])


def filled(build):
    """Drawing random weights would take longer than the measurement."""
    with torch.device("meta"):
        model = build()
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.01)
    return model.eval()


def compare_decoders(shape, layers, rounds):
    llama = {**SHAPES[shape], "num_hidden_layers": layers}
    print("| family | prefill tokens/s | Llama | ratio | decode tokens/s | Llama | ratio |\n|" + "---|" * 7)
    for name, (twin, config) in vendor_configs(llama).items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            own_config = load_config(resolve(name, model_dir=folder))
        ours = filled(lambda config=own_config: AutoModelForCausalLM.from_config(config))
        peer = filled(lambda config=twin: LlamaForCausalLM(LlamaConfig(**config)))
        runs = [(*speeds(ours), *speeds(peer)) for _ in range(rounds + 1)][1:]
        cells = []
        for phase in (0, 1):
            own, other = (statistics.median(run[phase + side] for run in runs) for side in (0, 2))
            cells += [f"{own:.1f}", f"{other:.1f}", f"{statistics.median(r[phase] / r[phase + 2] for r in runs):.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--vocabularies", nargs="*", default=[], metavar="FOLDER", help="time these tokenizers too")
    arguments = parser.parse_args()
    print(describe_machine("transformers"))
    compare_decoders(arguments.shape, arguments.layers, arguments.rounds)
    for command in ("list", "--help"):
        seconds = statistics.median(measure([sys.executable, "-m", "lmkin", command]).seconds for _ in range(7))
        print(f"lmkin {command}: {seconds:.2f} s")
    for folder in arguments.vocabularies:
        start = time.perf_counter()
        tokenizer = load_tokenizer(resolve(folder))
        print(f"{Path(folder).name}: {len(tokenizer)} tokens ready in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()

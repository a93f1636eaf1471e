"""Low-bit models, in the engine and through `generate`, beside llama.cpp on the same blocks and threads.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
    python -m benchmarks.lowbit engine --types sym_int4 sym_int8 iq4_nl
    python -m benchmarks.lowbit engine --model mixture-7b --types sym_int4
    python -m benchmarks.lowbit types --types sym_int4 iq4_nl
    python -m benchmarks.lowbit adapters --types sym_int4
    python -m benchmarks.lowbit drafts --types sym_int4
    python -m benchmarks.lowbit speed
    python -m benchmarks.lowbit modules
    python -m benchmarks.lowbit families
    python -m benchmarks.lowbit startup --model 7b --types sym_int4

`--model` is a shape (random weights) or a hub id. Files are kept in `--work` and reused.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import lowbit_engine
from benchmarks.common import SHAPES, describe_machine, measure, write_random_checkpoint
from benchmarks.lowbit_peer import BandwidthProbe, LlamaCpp, write_gguf
from benchmarks.lowbit_shapes import CONFIGS, write_random_low_bit
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.folder import open_weights

Run = Callable[[], tuple[float, float, list[int]]]


class Clock:
    """A streamer that notes when each token arrives. The first call is for the prompt."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompts: torch.Tensor, steps: int) -> tuple[float, float, list[int]]:
    """Seconds from the call to the first token, seconds for `steps` more, and the first sequence's tokens."""
    options = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": 0}
    clock = Clock()
    out = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=steps + 1, streamer=clock, **options
    )
    return clock.times[1] - clock.start, clock.times[-1] - clock.times[1], out[0, prompts.shape[1] :].tolist()


def race(
    runs: dict[str, Run], options: argparse.Namespace, before_round: Callable[[], None] = lambda: None
) -> dict[str, tuple[float, float]]:
    """Median prefill and decode tokens a second. The runners take turns, so that a busy spell hits them all."""
    rounds = []
    for _ in range(options.warm_up + options.rounds):
        before_round()
        rounds.append({name: run() for name, run in runs.items()})
    counts = options.batch * options.prompt, options.batch * options.new_tokens
    return {
        name: tuple(
            count / statistics.median(times[name][part] for times in rounds[options.warm_up :])
            for part, count in enumerate(counts)
        )
        for name in runs
    }


def random_prompts(options: argparse.Namespace) -> torch.Tensor:
    return torch.randint(3, 500, (options.batch, options.prompt), generator=torch.Generator().manual_seed(0))


def float_source(options: argparse.Namespace) -> Path:
    if options.model in SHAPES:
        return write_random_checkpoint(options.work / options.model, options.model)
    return resolve(options.model).folder


def saved_folder(options: argparse.Namespace, low_bit: str) -> Path:
    folder = options.work / f"{options.model.rpartition('/')[2]}-{low_bit}"
    if options.model in CONFIGS:
        write_random_low_bit(folder, options.model, low_bit)
    elif not folder.exists():
        AutoModelForCausalLM.from_pretrained(float_source(options), load_in_low_bit=low_bit).save_low_bit(folder)
    return folder


def saved(options: argparse.Namespace, low_bit: str) -> tuple[Path, Path]:
    """The low-bit folder, and the same blocks as GGUF."""
    folder = saved_folder(options, low_bit)
    return folder, write_gguf(folder, Path(f"{folder}.gguf"))


def beside_llama_cpp(options: argparse.Namespace, runner_for: Callable[[Path], Run], cache_item_bytes: int) -> None:
    prompts, steps = random_prompts(options), options.new_tokens
    print("| type | prefill | llama.cpp | ratio | decode | llama.cpp | ratio | GB/s | of the limit |")
    print("|---" * 9 + "|")
    for low_bit in options.types:
        folder, gguf_file = saved(options, low_bit)
        cached = options.batch * (options.prompt + steps // 2)
        size = lowbit_engine.bytes_per_step(open_weights(resolve(folder)), cached, cache_item_bytes)
        peer, probe = LlamaCpp(gguf_file, options.threads), BandwidthProbe(size, options.threads)
        # llama.cpp gets the better of its two attention kernels, for prefill and for decode separately.
        runs = {
            f"flash {flash}": partial(peer.generate, prompts.tolist(), steps, flash_attention=flash)
            for flash in (True, False)
        }
        rates = race({"lmkin": runner_for(folder), **runs}, options, before_round=probe.sample)
        peer.close()
        prefill, decode = rates.pop("lmkin")
        peer_prefill, peer_decode = map(max, zip(*rates.values(), strict=True))
        read, limit = size * decode / options.batch, probe.limit()
        print(
            f"| {low_bit} | {prefill:.0f} | {peer_prefill:.0f} | {prefill / peer_prefill:.2f} | {decode:.1f} | "
            f"{peer_decode:.1f} | {decode / peer_decode:.2f} | {read / 1e9:.1f} | {read / limit:.0%} |",
            flush=True,
        )
        del probe


def engine(options: argparse.Namespace) -> None:
    """The engine by itself, with its 16-bit cache."""

    def runner_for(folder: Path) -> Run:
        stepper = open_stepper(open_weights(resolve(folder)), threads=options.threads)
        print(stepper.instruction_set, file=sys.stderr)
        return partial(lowbit_engine.generate, stepper, random_prompts(options).tolist(), options.new_tokens)

    beside_llama_cpp(options, runner_for, cache_item_bytes=2)


def speed(options: argparse.Namespace) -> None:
    """The transformers model's `generate`."""

    def runner_for(folder: Path) -> Run:
        model = AutoModelForCausalLM.load_low_bit(folder, torch_dtype=options.dtype)
        print(runtime_info(model), file=sys.stderr)
        return partial(generate, model, random_prompts(options), options.new_tokens)

    beside_llama_cpp(options, runner_for, getattr(torch, options.dtype).itemsize)


def print_shares(title: str, rates: dict[str, tuple[float, float]]) -> None:
    """Each runner's speeds, and their share of the first one's."""
    first, bases = next(iter(rates.items()))
    print(f"| {title} | prefill | of {first} | decode | of {first} |\n" + "|---" * 5 + "|")
    for name, (prefill, decode) in rates.items():
        print(f"| {name} | {prefill:.0f} | {prefill / bases[0]:.0%} | {decode:.1f} | {decode / bases[1]:.0%} |")


def types(options: argparse.Namespace) -> None:
    """The types beside one another, in the engine."""
    prompts, runs = random_prompts(options).tolist(), {}
    for low_bit in options.types:
        stepper = open_stepper(open_weights(resolve(saved_folder(options, low_bit))), threads=options.threads)
        runs[low_bit] = partial(lowbit_engine.generate, stepper, prompts, options.new_tokens)
    print_shares("type", race(runs, options))


def adapters(options: argparse.Namespace) -> None:
    """With and without a LoRA of rank 16 on all the blocks' linear layers."""
    import peft

    prompts, steps = random_prompts(options), options.new_tokens
    print("| type | through | prefill | with LoRA | share | decode | with LoRA | share |\n" + "|---" * 8 + "|")
    for low_bit in options.types:
        folder = saved_folder(options, low_bit)
        stepper = open_stepper(open_weights(resolve(folder)), threads=options.threads)
        lora = lowbit_engine.random_lora(stepper.architecture, rank=16)
        plain, base = (AutoModelForCausalLM.load_low_bit(folder, torch_dtype=options.dtype) for _ in range(2))
        wrapped = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=list(lora.updates))).eval()
        in_engine = partial(lowbit_engine.generate, stepper, prompts.tolist(), steps)
        for title, runs in {
            "the engine": (in_engine, partial(in_engine, stepper.adapt(lora))),
            "peft": (partial(generate, plain, prompts, steps), partial(generate, wrapped, prompts, steps)),
        }.items():
            pairs = zip(*race(dict(zip(("without", "with"), runs, strict=True)), options).values(), strict=True)
            cells = (f"{without:.1f} | {adapted:.1f} | {adapted / without:.0%}" for without, adapted in pairs)
            print(f"| {low_bit} | {title} | {' | '.join(cells)} |", flush=True)


def drafts(options: argparse.Namespace) -> None:
    """What a step of several tokens costs, with logits for all of them, as when a draft is verified."""
    counts, prompt = (1, 2, 3, 4, 6, 8, 12, 16), random_prompts(options)[0].tolist()
    print(f"| type | 1 token, ms | {' | '.join(map(str, counts[1:]))} |\n" + "|---" * (len(counts) + 1) + "|")
    for low_bit in options.types:
        stepper = open_stepper(open_weights(resolve(saved_folder(options, low_bit))), threads=options.threads)
        stepper.step([Feed(cache := stepper.new_cache(), prompt)])
        times: dict[int, list[float]] = {count: [] for count in counts}
        for count in counts * 5 * options.rounds:
            start = time.perf_counter()
            stepper.step([Feed(cache, range(3, 3 + count), count)])
            times[count].append(time.perf_counter() - start)
            cache.go_back(len(prompt))
        one, *several = map(statistics.median, times.values())
        print(f"| {low_bit} | {one * 1e3:.1f} | {' | '.join(f'{each / one:.2f}x' for each in several)} |", flush=True)


def modules(options: argparse.Namespace) -> None:
    """The kernels alone, inside transformers' modules, and the fast path, beside the float32 model."""
    prompts = random_prompts(options)

    def rates(model: Any) -> tuple[float, float]:
        return race({"": partial(generate, model, prompts, options.new_tokens)}, options)[""]

    base = rates(transformers.AutoModelForCausalLM.from_pretrained(float_source(options), dtype=torch.float32))
    print("| type | fast path: prefill | decode | ordinary path: prefill | decode |\n" + "|---" * 5 + "|")
    print(f"| float32 | | | {base[0]:.0f} | {base[1]:.1f} |", flush=True)
    for low_bit in options.types:
        model = AutoModelForCausalLM.load_low_bit(saved_folder(options, low_bit))
        cells = []
        for model.use_fast_path in (True, False):
            prefill, decode = rates(model)
            cells += [f"{prefill:.0f} ({prefill / base[0]:.1f}x)", f"{decode:.1f} ({decode / base[1]:.1f}x)"]
        print(f"| {low_bit} | {' | '.join(cells)} |", flush=True)


def family_configs(shape: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """One shape in each family's words. Every head has its own keys, since Baichuan and Qwen cannot share them."""
    hidden, heads, mlp = shape["hidden_size"], shape["num_attention_heads"], shape["intermediate_size"]
    llama = {**shape, "num_key_value_heads": heads}
    common = {key: value for key, value in llama.items() if key not in ("architectures", "max_position_embeddings")}
    sized = {**common, "kv_channels": hidden // heads, "seq_length": 4096}
    chatglm = {
        "num_layers": shape["num_hidden_layers"],
        "ffn_hidden_size": mlp,
        "padded_vocab_size": shape["vocab_size"],
    }
    return {
        "llama2-7b": llama,
        "baichuan-7b": {**common, "model_type": "baichuan", "max_position_embeddings": 4096},
        "baichuan2-13b-chat": {**common, "model_type": "baichuan", "model_max_length": 4096},
        "chatglm2-6b": {
            **sized,
            **chatglm,
            "model_type": "chatglm",
            "multi_query_attention": True,
            "multi_query_group_num": heads,
            "add_qkv_bias": True,
        },
        "qwen-7b": {
            **sized,
            "model_type": "qwen",
            "intermediate_size": 2 * mlp,
            "use_dynamic_ntk": True,
            "use_logn_attn": True,
        },
    }


def random_family_model(name: str, config: dict[str, Any], options: argparse.Namespace) -> Any:
    from lmkin.modeling.classes import load_config

    folder = Path(tempfile.mkdtemp(dir=options.work))
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(load_config(resolve(name, model_dir=folder)))
    shapes = {key: tensor.shape for key, tensor in empty.state_dict().items()}
    pool = torch.randn(max(shape.numel() for shape in shapes.values())).mul_(0.02).bfloat16()
    with CheckpointWriter(folder, {key: (shape, "bfloat16") for key, shape in shapes.items()}) as writer:
        for key, shape in shapes.items():
            writer.write(key, pool[: shape.numel()].view(shape) + (len(shape) == 1 and key.endswith("weight")))
    model = AutoModelForCausalLM.from_pretrained(name, model_dir=folder, load_in_low_bit=options.types[0])
    shutil.rmtree(folder)
    return model


def families(options: argparse.Namespace) -> None:
    prompts = random_prompts(options)
    models = {
        name: random_family_model(name, config, options)
        for name, config in family_configs(SHAPES[options.model]).items()
    }
    runs = {name: partial(generate, model, prompts, options.new_tokens) for name, model in models.items()}
    print_shares("family", race(runs, options))


_OURS = """
import sys, time, torch
from lmkin.lowbit import AutoModelForCausalLM
torch.set_num_threads({threads})
start = time.perf_counter()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], load_in_low_bit=(sys.argv[2:] or [None])[0])
model.generate(torch.arange(3, 3 + {prompt})[None], max_new_tokens=1, pad_token_id=0)
print(time.perf_counter() - start)
"""
_ENGINE = """
import sys, time
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.host.resolve import resolve
from lmkin.weights.folder import open_weights
start = time.perf_counter()
stepper = open_stepper(open_weights(resolve(sys.argv[1])), threads={threads})
stepper.step([Feed(stepper.new_cache(), range(3, 3 + {prompt}))])
print(time.perf_counter() - start)
"""
_THEIRS = """
import pathlib, sys, time, llama_cpp
from benchmarks.lowbit_peer import LlamaCpp
start = time.perf_counter()
LlamaCpp(pathlib.Path(sys.argv[1]), {threads}).generate([list(range(3, 3 + {prompt}))], 0, flash_attention=True)
print(time.perf_counter() - start)
"""


def startup(options: argparse.Namespace) -> None:
    """Whole processes, from files in the page cache to the first token."""
    print("| type | from | weights GiB | peak GiB | first token, s | with start and exit, s |\n" + "|---" * 6 + "|")
    for low_bit in options.types:
        folder, gguf_file = saved(options, low_bit)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 2**30
        for title, script, arguments in (
            ("bfloat16 checkpoint", _OURS, [float_source(options), low_bit]),
            ("saved folder", _OURS, [folder]),
            ("saved folder, in the engine", _ENGINE, [folder]),
            ("GGUF, in llama.cpp", _THEIRS, [gguf_file]),
        ):
            command = [sys.executable, "-c", script.format(**vars(options)), *arguments]
            best = min((measure(command) for _ in range(options.rounds)), key=lambda result: result.seconds)
            cells = f"{size:.2f} | {best.peak_gib:.2f} | {float(best.stdout):.2f} | {best.seconds:.2f}"
            print(f"| {low_bit} | {title} | {cells} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (engine, types, adapters, drafts, speed, modules, families, startup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="1.1b", help=f"{', '.join(CONFIGS)} or a hub id")
    parser.add_argument("--types", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--dtype", default="float32", help="of the activations and the cache")
    for name, default in {"prompt": 128, "new-tokens": 64, "batch": 1, "threads": 2, "warm-up": 1, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "lmkin-lowbit-benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(describe_machine("transformers"), end="\n\n")
    parts[options.part](options)


if __name__ == "__main__":
    main()

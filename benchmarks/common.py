"""What the benchmarks share: model shapes, random checkpoints, and measuring a whole process."""

import compileall
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int = 32000) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


# The shapes of SmolLM2-135M (untied), TinyLlama and Llama-2-7B.
SHAPES = {
    "tiny": _llama(128, 384, 2, 4, 2, 512),
    "135m": _llama(576, 1536, 30, 9, 3, 49152),
    "1.1b": _llama(2048, 5632, 22, 32, 4),
    "7b": _llama(4096, 11008, 32, 32, 32),
}


def tensor_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    layers = range(config["num_hidden_layers"])
    return {
        "model.embed_tokens.weight": (vocab, hidden),
        **{f"model.layers.{n}.{name}.weight": shape for n in layers for name, shape in block.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocab, hidden),
    }


def write_random_checkpoint(folder: Path, shape: str, dtype: str = "bfloat16", name: str = "model.safetensors") -> Path:
    """A Llama of one of `SHAPES`, without a tokenizer. A finished folder is reused."""
    if (folder / "config.json").exists():
        return folder
    import torch

    from lmkin.checkpoints.writer import CheckpointWriter

    folder.mkdir(parents=True, exist_ok=True)
    shapes = tensor_shapes(SHAPES[shape])
    generator = torch.Generator().manual_seed(0)
    # Drawing billions of numbers takes minutes, so each matrix is a different window on one pool.
    largest = max(torch.Size(size).numel() for size in shapes.values())
    pool = (torch.randn(largest + 2**20, generator=generator) * 0.02).to(getattr(torch, dtype))
    with CheckpointWriter(folder, {key: (size, dtype) for key, size in shapes.items()}, name=name) as writer:
        for key, size in shapes.items():
            start = int(torch.randint(2**20, (), generator=generator))
            window = pool[start : start + torch.Size(size).numel()].view(size)
            writer.write(key, window if len(size) == 2 else torch.ones_like(window))
    (folder / "config.json").write_text(json.dumps({**SHAPES[shape], "torch_dtype": dtype}, indent=2))
    return folder


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gib: float
    """Peak resident memory, mapped files included."""
    stdout: str


# A child's peak starts from its parent's, so the command is started by a process that is small.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(code)
"""


def measure(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Measurement:
    """Run a command to its end. `env` adds to the environment."""
    with tempfile.NamedTemporaryFile("r") as peak:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-IS", "-c", _LAUNCHER, peak.name, *map(str, command)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[-4000:]}")
        return Measurement(seconds, int(peak.read()) / (2**30 if sys.platform == "darwin" else 2**20), done.stdout)


def compile_sources() -> None:
    """As an install does. Without it, each start may take half a second more."""
    for sources in ("registry", "plugins"):
        compileall.compile_dir(Path(__file__).parent.parent / sources, quiet=1)


def describe_machine(*packages: str) -> str:
    """One line: processor, cores, vector instructions, memory, and the versions of torch and `packages`."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = [f for f in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if f in facts.get("flags", "").split()]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    processor = facts.get("model name", platform.machine())
    return f"{processor}, {os.cpu_count()} cores ({' '.join(flags)}), {memory:.0f} GiB; {versions}"

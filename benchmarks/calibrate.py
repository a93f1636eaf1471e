"""Time and peak memory of `lmkin quantize` with no flags, on random weights of a real model's shape.

    python -m benchmarks.calibrate --shape 1.1b
    python -m benchmarks.calibrate --shape 1.1b --layers 1 2     # and the whole model's time, by extrapolation

Blocks are calibrated one after another, so the memory beyond the packed model does not depend on their number.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common import SHAPES, describe_machine, measure, write_random_checkpoint

TOKENIZER = Path(__file__).parent.parent / "tests/data/families/chatglm2-6b/checkpoint/tokenizer.model"


def run(shape: str, layers: int, flags: list[str]) -> float:
    SHAPES["cut"] = SHAPES[shape] | {"num_hidden_layers": layers}
    with tempfile.TemporaryDirectory() as work:
        source, out = write_random_checkpoint(Path(work) / "float", "cut"), Path(work) / "out"
        shutil.copyfile(TOKENIZER, source / "tokenizer.model")
        (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
        done = measure([sys.executable, "-m", "lmkin", "quantize", source, out, *flags])
        packed = sum(file.stat().st_size for file in out.glob("*.safetensors")) / 2**30
    print(f"| {shape} | {layers} | {done.seconds:.0f} | {packed:.2f} | {done.peak_gib - packed:.2f} |", flush=True)
    return done.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b")
    parser.add_argument("--layers", type=int, nargs="+", help="keep only this many blocks; one run for each number")
    parser.add_argument("--low-bit", help="calibrate this type instead, which earlier releases can do too")
    options = parser.parse_args()
    flags = ["--low-bit", options.low_bit, "--calibrate"] if options.low_bit else []
    whole = SHAPES[options.shape]["num_hidden_layers"]
    print(describe_machine("transformers"))
    print("| Shape | Blocks | Seconds | Packed GiB | Peak GiB beyond that |\n" + "|---" * 5 + "|")
    seconds = {layers: run(options.shape, layers, flags) for layers in options.layers or [whole]}
    if (few := min(seconds)) < (many := max(seconds)) < whole:
        each = (seconds[many] - seconds[few]) / (many - few)
        print(
            f"At {each:.0f} s a block, all {whole} would take {(seconds[many] + each * (whole - many)) / 60:.0f} min."
        )


if __name__ == "__main__":
    main()

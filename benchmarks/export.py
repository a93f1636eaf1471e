"""Time and peak memory of `lmkin export`, beside loading the model in transformers and saving it again.

python -m benchmarks.export WORK_FOLDER [--shapes 135m 1.1b]
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.common import describe_machine, measure, write_random_checkpoint

TOKENIZER = Path(__file__).parent.parent / "tests/data/families/chatglm2-6b/checkpoint/tokenizer.model"
PEER = """
import sys
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--shapes", nargs="+", default=["135m", "1.1b"])
    arguments = parser.parse_args()
    print(describe_machine("transformers", "gguf"))
    print("| shape | output | seconds | peak GiB | time / peer's | memory / peer's |\n|" + "---|" * 6)
    out = arguments.work / "exported"
    for shape in arguments.shapes:
        model = write_random_checkpoint(arguments.work / shape, shape)
        shutil.copyfile(TOKENIZER, model / "tokenizer.model")
        export = [sys.executable, "-m", "lmkin", "export", model, out / "model", "--to"]
        commands = {
            "peer: load and save": [sys.executable, "-c", PEER, model, out],
            "transformers": [*export, "transformers"],
            "gguf": [*export, "gguf"],
            "gguf, sym_int4": [*export, "gguf", "--low-bit", "sym_int4"],
        }
        peer = None
        for name, command in commands.items():
            run = measure(command)
            shutil.rmtree(out)
            peer = peer or run
            ratios = f"{run.seconds / peer.seconds:.2f} | {run.peak_gib / peer.peak_gib:.2f}"
            print(f"| {shape} | {name} | {run.seconds:.1f} | {run.peak_gib:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

"""Whether a tuned skill survives `tune`, `merge`, `quantize` and `export` with no flags, as llama.cpp runs the file.

    python -m benchmarks.tuned_skill --work out/skill

The model learns to answer a sentence with its facts in JSON, and is then given sentences that it has not seen. The
merged model in float and plainly rounded to `sym_int4` are shown for comparison. It needs llama-cpp-python.
"""

import argparse
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lmkin.engine.native import default_threads

TAUGHT, ASKED = (Path(__file__).parents[1] / f"examples/{name}.jsonl" for name in ("people", "people-unseen"))


def tally(file: Path, asked: list[dict[str, str]]) -> tuple[int, int]:
    """How many replies are a JSON object, and how many the right one."""
    from llama_cpp import Llama

    llama = Llama(str(file), n_ctx=256, n_threads=default_threads(), n_threads_batch=default_threads(), verbose=False)
    objects = right = 0
    for example in asked:
        messages = [{"role": "user", "content": example["prompt"]}]
        reply = llama.create_chat_completion(messages, temperature=0, max_tokens=32)["choices"][0]["message"]
        with suppress(ValueError):
            objects += isinstance(found := json.loads(reply["content"]), dict)
            right += found == json.loads(example["completion"])
    return objects, right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the results, which a later run reuses")
    options = parser.parse_args()
    (work := options.work).mkdir(parents=True, exist_ok=True)
    asked = [json.loads(line) for line in ASKED.read_text().splitlines()]

    def run(command: str, inputs: list[object], out: str, *flags: str) -> Path:
        if not (work / out).exists():
            subprocess.run([sys.executable, "-m", "lmkin", command, *map(str, inputs), work / out, *flags], check=True)
        return work / out

    merged = run("merge", [options.model, run("tune", [options.model, TAUGHT], "adapter")], "merged")
    files = {
        "No flags": run("export", [run("quantize", [merged], "small")], "small.gguf", "--to", "gguf"),
        "Plain sym_int4": run("export", [merged], "plain.gguf", "--to", "gguf", "--low-bit", "sym_int4"),
        "Float": run("export", [merged], "float.gguf", "--to", "gguf"),
    }
    print(f"| Model | MB | JSON, of {len(asked)} | Right |\n" + "|---" * 4 + "|")
    for name, file in files.items():
        objects, right = tally(file, asked)
        print(f"| {name} | {file.stat().st_size / 1e6:.0f} | {objects} | {right} |", flush=True)


if __name__ == "__main__":
    main()

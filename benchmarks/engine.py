"""The engine as its users meet it: a whole `lmkin chat` process, speculation, and `lmkin serve` under load.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
    python -m benchmarks.engine start --model 1.1b
    python -m benchmarks.engine speculation --model HuggingFaceTB/SmolLM2-360M-Instruct
    python -m benchmarks.engine serving --model 1.1b
    python -m benchmarks.engine schemas --model HuggingFaceTB/SmolLM2-1.7B-Instruct --llama-server PATH
    python -m benchmarks.engine prompt-cache --model HuggingFaceTB/SmolLM2-135M-Instruct --llama-server PATH

`--model` is a shape (random weights, SmolLM2's tokenizer cut to size) or a hub id. Files are kept in `--work`.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import SHAPES, compile_sources, describe_machine, write_random_checkpoint
from benchmarks.engine_agents import prompt_cache, schemas
from benchmarks.engine_serving import LMKIN, serving
from lmkin.chat import Conversation
from lmkin.host.resolve import resolve

_SERVED = {"serving": serving, "schemas": schemas, "prompt-cache": prompt_cache}
_QUESTION = "Name three birds."
_PEER_START = """
import sys
from llama_cpp import Llama
threads = int(sys.argv[3])
model = Llama(sys.argv[1], n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)
model.create_chat_completion([{"role": "user", "content": sys.argv[2]}], max_tokens=1, temperature=0)
print(flush=True)
"""

_PROSE = (
    "The harbour at Kelvick was built in three stages. The first quay, of rough stone, sheltered a dozen herring boats "
    "and was twice swept away by winter storms. The second was paid for by the owners of the slate quarry, who needed "
    "deeper water for their ships and laid a narrow railway down the hill to reach it. The third stage added the "
    "breakwater and the small white lighthouse that now appears on every postcard. When the quarry closed, the railway "
    "was lifted and the sheds were left to the gulls, until a boat builder took over the largest of them. Today the "
    "harbour serves a ferry, a lifeboat and a few crab fishermen, and in summer it is crowded with visiting yachts."
)
_CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"].strip().lower()
        amount = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            amount -= amount * order["discount"] / 100
        totals[customer] = totals.get(customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, amount in ranked[:10]:
        print(f"{customer:20} {amount:10.2f}")
    return totals
"""
TASKS = {
    "copy a text": f"Repeat this text exactly:\n\n{_PROSE}",
    "mend its spelling": "Correct the spelling mistakes in this text:\n\n"
    + _PROSE.replace("storms", "stroms").replace("railway down", "railwy down").replace("summer", "sumer"),
    "edit code": f"Rename the variable totals to sums in this function:\n\n```python\n{_CODE}```",
    "write a story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "explain": "Explain why the sky is blue and why sunsets are red.",
}


def float_source(options: argparse.Namespace) -> str:
    if options.model not in SHAPES:
        return options.model
    folder = write_random_checkpoint(options.work / f"{options.model}-chat", options.model)
    donor, size = resolve("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).folder, SHAPES[options.model]
    tokenizer = json.loads((donor / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    model["vocab"] = {text: index for text, index in model["vocab"].items() if index < size["vocab_size"]}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair).replace(" ", "") in model["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")
    return str(folder)


def prepared(options: argparse.Namespace, suffix: str = "") -> Path:
    """The low-bit folder, or with the suffix `.gguf` the same blocks in that format."""
    target = options.work / f"{options.model.rpartition('/')[2]}-chat-{options.low_bit}{suffix}"
    if not target.exists():
        command = ["export", prepared(options), target, "--to", "gguf"] if suffix else []
        command = command or ["quantize", float_source(options), target, "--low-bit", options.low_bit]
        subprocess.run([*LMKIN, *command], check=True, stdout=sys.stderr)
    return target


def seconds_to_output(command: list[str | Path]) -> float:
    begun = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - begun
        error = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(error.decode(errors="replace")[-4000:])
    return seconds


def start(options: argparse.Namespace) -> None:
    """From the start of the process to its first token, with the files in the system's cache."""
    folder, gguf_file = prepared(options), prepared(options, ".gguf")
    compile_sources()
    ask = ["--prompt", _QUESTION, "--max-new-tokens", "1", "--temperature", "0"]
    commands = {
        "llama.cpp (llama-cpp-python)": [sys.executable, "-c", _PEER_START, gguf_file, _QUESTION, str(options.threads)],
        "lmkin, low-bit folder": [*LMKIN, "chat", folder, *ask],
        "lmkin, float folder": [*LMKIN, "chat", float_source(options), *ask],
        "lmkin, GGUF": [*LMKIN, "chat", gguf_file, *ask],
    }
    rounds = [[seconds_to_output(command) for command in commands.values()] for _ in range(options.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    print("| first token | seconds | of llama.cpp's |\n|---|---|---|")
    for name, seconds in zip(commands, medians, strict=True):
        print(f"| {name} | {seconds:.2f} | {seconds / medians[0]:.2f} |")


def speculation(options: argparse.Namespace) -> None:
    """Greedy tokens a second after the first token. The two take turns, so that a busy spell hits both."""
    ways = [Conversation.open(prepared(options), speculate=speculate) for speculate in (False, True)]
    print("| task | tokens | without | with | ratio |\n|---|---|---|---|---|")
    for task, text in TASKS.items():
        rounds = []
        for _ in range(options.rounds):
            for conversation in ways:
                conversation.clear()
            limit = options.new_tokens or 200
            rounds.append([one.reply(text, max_new_tokens=limit, do_sample=False) for one in ways])
        if len({tuple(reply.token_ids) for pair in rounds for reply in pair}) > 1:
            raise RuntimeError(f"speculation changed the reply to {task!r}")
        plain, drafted = (statistics.median(one.tokens_per_second for one in way) for way in zip(*rounds, strict=True))
        count = len(rounds[0][0].token_ids)
        print(f"| {task} | {count} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["start", "speculation", *_SERVED])
    parser.add_argument("--model", default="1.1b")
    parser.add_argument("--low-bit", default="sym_int4")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--prompt", type=int, default=64, help="tokens in each client's prompt")
    parser.add_argument("--new-tokens", type=int, help="200 for speculation, and 64 for servers")
    parser.add_argument("--system", type=int, default=6000, help="tokens in the prompt that is cached")
    parser.add_argument("--llama-server", type=Path, help="one built for this CPU, in place of batched decoding")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "lmkin-benchmarks"))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    print(describe_machine(), f"; {options.model} in {options.low_bit}, {options.threads} threads\n", sep="")
    if options.what in _SERVED:
        _SERVED[options.what](prepared(options), prepared(options, ".gguf"), options)
    else:
        {"start": start, "speculation": speculation}[options.what](options)


if __name__ == "__main__":
    main()

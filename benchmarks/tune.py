"""Step time and peak memory of `lmkin tune`, beside a hand-written peft and Trainer script.

    python -m benchmarks.tune [--model ID] [--steps N] [--dtype T] [--only lora|qlora]

Each side runs in its own process, on the same conversations in the same order, with the same adapter, optimiser and
precision. Their last losses are printed to show that they did the same work.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import describe_machine, measure

BATCH_SIZE, RANK, LEARNING_RATE = 8, 16, 2e-4
WORDS = ["the", "a", "river", "stone", "light", "small", "builds", "over", "green", "seven", "letter", "town"]
# The range of words in a question and in a reply.
LENGTHS = {"mixed": ((5, 100), (5, 100)), "even": ((10, 10), (80, 80))}


def write_examples(path: Path, count: int, lengths: str) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt, completion = (" ".join(draw.choices(WORDS, k=draw.randint(*span))) for span in LENGTHS[lengths])
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)


class StepClock:
    """Times optimiser steps from outside either program. The first step, which warms up, is left out."""

    def __init__(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self.times: list[float] = []
        register_optimizer_step_post_hook(lambda *_: self.times.append(time.perf_counter()))

    def report(self, last_loss: float) -> None:
        print(json.dumps({"step": (self.times[-1] - self.times[0]) / (len(self.times) - 1), "loss": last_loss}))


def run_lmkin(options: argparse.Namespace, folder: Path) -> None:
    import lmkin

    clock = StepClock()
    settings = {"max_steps": options.steps, "dtype": options.dtype, "qlora": options.only == "qlora", "warmup": 0}
    result = lmkin.tune(
        options.model, options.data, folder, batch_size=BATCH_SIZE, rank=RANK, learning_rate=LEARNING_RATE, **settings
    )
    clock.report(result.losses[-1])


def run_by_hand(options: argparse.Namespace, folder: Path) -> None:
    import numpy as np
    import torch
    import transformers as hf
    from peft import LoraConfig, get_peft_model

    clock = StepClock()
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    rows = []
    for record in map(json.loads, options.data.read_text().splitlines()):
        question = [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(record["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    in_lmkins_order = [rows[index] for index in np.random.default_rng([0, 0]).permutation(len(rows))]
    nf4 = hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=options.dtype,
    )
    model = hf.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, quantization_config=nf4 if options.only == "qlora" else None
    )
    hf.set_seed(0)
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    args = hf.TrainingArguments(
        output_dir=str(folder),
        max_steps=options.steps,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        use_cpu=not torch.accelerator.is_available(),
        bf16=options.dtype == "bfloat16",
        logging_steps=1,
        disable_tqdm=True,
    )
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    trainer = hf.Trainer(get_peft_model(model, config), args, collator, train_dataset=in_lmkins_order)
    trainer.train()
    trainer.save_model()
    clock.report(trainer.state.log_history[-2]["loss"])


def compare(options: argparse.Namespace, folder: Path) -> None:
    print(describe_machine("transformers", "peft", "bitsandbytes"))
    print("| method | lengths | side | step, s | peak, GiB | whole run, s | last loss |\n|---|---|---|---|---|---|---|")
    for method in [options.only] if options.only else ["lora", "qlora"]:
        for lengths in [options.lengths] if options.lengths else LENGTHS:
            write_examples(folder / "examples.jsonl", options.steps * BATCH_SIZE, lengths)
            flags = [
                "--model",
                options.model,
                "--steps",
                str(options.steps),
                "--dtype",
                options.dtype,
                "--only",
                method,
            ]
            figures = {}
            for side in SIDES:
                run = measure(
                    [
                        sys.executable,
                        "-m",
                        "benchmarks.tune",
                        *flags,
                        "--data",
                        folder / "examples.jsonl",
                        "--side",
                        side,
                    ]
                )
                report = json.loads(run.stdout.splitlines()[-1])
                figures[side] = [report["step"], run.peak_gib, run.seconds, report["loss"]]
            figures["ratio"] = [ours / theirs for ours, theirs in zip(*figures.values(), strict=True)]
            for side, row in figures.items():
                print(f"| {method} | {lengths} | {side} | " + " | ".join(f"{x:.2f}" for x in row) + " |", flush=True)


SIDES = {"lmkin": run_lmkin, "by-hand": run_by_hand}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--dtype", default="bfloat16", help="use float32 on a CPU without AVX512-BF16 or AMX")
    parser.add_argument("--only", choices=["lora", "qlora"])
    parser.add_argument("--lengths", choices=list(LENGTHS))
    parser.add_argument("--side", choices=list(SIDES), help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        SIDES.get(arguments.side, compare)(arguments, Path(scratch))

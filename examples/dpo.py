"""Preference tuning: TRL's DPO on a model that lmkin builds, and a merged model at the end.

    pip install trl
    python examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct examples/preferences.jsonl preferred
    lmkin chat preferred/merged

Each record has a `prompt`, and a `chosen` and a `rejected` reply, as lists of messages.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

import lmkin


def main(base: str, preferences: str, out: str, epochs: float = 3, learning_rate: float = 1e-4) -> None:
    adapter, merged = Path(out, "adapter"), Path(out, "merged")
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model, tokenizer = lmkin.build_lora_model(base, lora, torch_dtype="bfloat16" if has_bfloat16 else "float32")

    settings = DPOConfig(
        output_dir=str(adapter),
        num_train_epochs=epochs,
        learning_rate=learning_rate,
        per_device_train_batch_size=4,
        bf16=has_bfloat16,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
    )
    # The reference model is this one without what it learns here, so no second copy is loaded.
    trainer = DPOTrainer(model, args=settings, train_dataset=Dataset.from_json(preferences), processing_class=tokenizer)
    trainer.train()
    model.save_pretrained(adapter, selected_adapters=["default"])

    print(lmkin.merge_adapter(base, adapter, merged, verify=True))


if __name__ == "__main__":
    main(*sys.argv[1:4])

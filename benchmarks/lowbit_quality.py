"""Size and KL divergence from the float model for each low-bit type, beside GGML's plain rounding.

    python -m benchmarks.lowbit_quality

The text is the start of several topics of Python's own help, so nothing but the model is downloaded.
"""

import argparse
import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
import transformers

import lmkin
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.reference import dequantize
from lmkin.weights.block_formats import FORMATS, BlockFormat

TOPICS = ("assignment", "calls", "class", "comparisons", "debugger", "exceptions", "import", "naming")


def plain_rounding(weight: torch.Tensor, form: BlockFormat) -> torch.Tensor:
    return torch.from_numpy(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[form.ggml_name]))


def with_rounding(model: Any, original: Any, rounding: Callable[..., torch.Tensor]) -> tuple[Any, Any]:
    """The low-bit model with its weights rounded another way, and a float model that holds the same values."""
    packed, floats = copy.deepcopy(model), copy.deepcopy(original)
    for path, layer in packed.named_modules():
        if isinstance(layer, LowBitLinear):
            matrix, weight = layer.matrix, floats.get_submodule(path).weight
            blocks = rounding(weight.detach(), matrix.form)
            weight.copy_(dequantize(blocks, matrix.form))
            for run in matrix.runs():
                matrix.write(run, blocks[run])
    return packed, floats


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="of each of the eight texts")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    original, tokenizer, _ = lmkin.get_model_tokenizer(options.model, "float32", device_map="cpu")
    texts = [
        tokenizer(" ".join(topics[name].split())[:4000], return_tensors="pt").input_ids[:, : options.tokens]
        for name in TOPICS
    ]
    expected = [original(ids).logits[0].log_softmax(-1) for ids in texts]

    def divergence(model: Any) -> float:
        found = (model(ids).logits[0].log_softmax(-1) for ids in texts)
        pairs = zip(found, expected, strict=True)
        total = sum(torch.nn.functional.kl_div(*pair, log_target=True, reduction="sum") for pair in pairs)
        return float(total) / sum(ids.numel() for ids in texts)

    print("| type | GGML | bits | MB | KL | plain rounding | weights alone: KL | plain rounding |\n" + "|---" * 8 + "|")
    for form in FORMATS.values():
        model = AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit=form.name)
        plain, plain_floats = with_rounding(model, original, plain_rounding)
        models = model, plain, with_rounding(model, original, quantize)[1], plain_floats
        size = f"{form.block_bytes / 4:g} | {model.get_memory_footprint() / 1e6:.0f}"
        print(
            f"| {form.name} | {form.ggml_name} | {size} | {' | '.join(f'{divergence(one):.4f}' for one in models)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

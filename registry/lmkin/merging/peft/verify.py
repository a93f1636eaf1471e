"""Running the merged folder beside the adapter as peft itself applies it."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import BaseQuantization
from lmkin.compat.bitsandbytes import import_bitsandbytes, repair_4bit_layers
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import ResolvedModel, resolve
from lmkin.loading.model import load_model
from lmkin.loading.packed import load_packed
from lmkin.merging.peft.transformers_skeleton import candidate_classes, config_for, is_known, parse_config
from lmkin.merging.recipe import MergePlan, Recipe, main_dtype
from lmkin.merging.report import Verification
from lmkin.modeling.bnb import bnb_config
from lmkin.modeling.live_adapter import attach_together
from lmkin.progress import transformers_bars
from lmkin.text.loading import load_tokenizer
from lmkin.weights.folder import is_low_bit

TOLERANCES = {"float64": 2e-4, "float32": 2e-4, "float16": 5e-3, "bfloat16": 4e-2}
"""Of the outputs' norm, when weights rounded to that dtype are run in float32."""
INT8_TOLERANCE = 6e-2
"""A live int8 layer also rounds its inputs."""
SEQUENCE_LENGTH = 24
_OUTPUTS = ("logits", "start_logits", "text_embeds", "image_embeds", "last_hidden_state", "pooler_output")


def verify_merge(
    base: ResolvedModel, adapters: Sequence[tuple[LoraAdapter, float]], plan: MergePlan, merged: Path, unrounded: Path
) -> Verification:
    """Raise unless the folder `merged`, and the same merge in float32, `unrounded`, give the live adapter's outputs.

    Rounding to 16 bits can move the outputs as far as a small adapter does, so `merged` alone would prove little.
    """
    import_bitsandbytes()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", module="peft|bitsandbytes")
        found = {}
        for folder in {merged, unrounded}:
            model = _load(resolve(folder), plan, None)
            inputs = _inputs(model, [adapter for adapter, _ in adapters], plan)
            if not getattr(model, "causal_prompt", True):
                # Such a model needs the marks that its tokenizer puts after a prompt.
                ids, marks = inputs["input_ids"], torch.tensor([load_tokenizer(base)("")["input_ids"]])
                inputs["input_ids"] = torch.cat([ids[:, :4], marks, ids[:, 4:]], dim=1)
            found[folder] = _run(model, inputs)
            # Frees the weights now, whatever cycles hold on to the model.
            model.to_empty(device="meta")

        stored_dtype = main_dtype(Recipe.of(recipe.source) for recipe in plan.recipes.values())
        load_dtype = plan.quantization.dtype or base.dtype or stored_dtype
        quantized = None if plan.base_quant == "none" else replace(plan.quantization, dtype=load_dtype)
        model = _load(base, plan, quantized)
        if plan.vocabulary and model.get_input_embeddings().num_embeddings != plan.vocabulary:
            model.resize_token_embeddings(plan.vocabulary, mean_resizing=False)
        without = _run(model, inputs)
        wanted = _run(attach_together(model, adapters).get_base_model(), inputs)

    result = Verification(
        *(((x - wanted).norm() / wanted.norm()).item() for x in (found[unrounded], found[merged], without))
    )
    # The live model also has its norms and embeddings rounded to the dtype that it was loaded in.
    tolerance = TOLERANCES[load_dtype if quantized and load_dtype != stored_dtype else "float32"]
    tolerance = INT8_TOLERANCE if getattr(model, "is_loaded_in_8bit", False) else tolerance
    written = plan.changed_dtype
    loose = max(tolerance, TOLERANCES[written], result.without_adapter)
    for dtype, error, limit in (("float32", result.unrounded, tolerance), (written, result.as_written, loose)):
        if not error <= limit:
            raise CheckpointError(
                f"verification failed, so nothing was kept: in {dtype}, the merged model's outputs differ from the "
                f"live adapter's by {error:.1e} of their norm, and {limit:.1e} is allowed. The base alone differs by "
                f"{result.without_adapter:.1e}"
            )
    return result


def _load(resolved: ResolvedModel, plan: MergePlan, quantization: BaseQuantization | None) -> Any:
    """The model on the CPU, computing in float32."""
    options: dict[str, Any] = {"device_map": {"": "cpu"}}
    dtype = torch.float32
    if quantization:
        options["quantization_config"] = bnb_config(quantization)
        dtype = getattr(torch, str(quantization.dtype))
    if resolved.gguf or is_low_bit(resolved):  # With its exact values, since the kernels would round the inputs.
        model = load_packed(resolved, dtype, **options)
    elif is_known(resolved.config):
        task = "CAUSAL_LM" if plan.model_class is None else None
        model_class: Any = next(candidate_classes(resolved.config, task, plan.model_class))
        labels = {key: plan.config[key] for key in ("id2label", "label2id") if key in plan.config}
        config = config_for(model_class, parse_config(resolved.config | labels))
        with transformers_bars():
            model = model_class.from_pretrained(
                resolved.folder, config=config, dtype=dtype, ignore_mismatched_sizes=True, **options
            )
    else:
        model = load_model(resolved, dtype, **options)
    for module in model.modules():
        if isinstance(module, import_bitsandbytes().nn.Linear4bit):
            # Its fast kernel rounds to bfloat16.
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype, module.compute_type_is_set = torch.float32, True
            module.weight.quant_state.dtype = torch.float32
    repair_4bit_layers(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.float()
    return model.eval()


def _inputs(model: Any, adapters: Sequence[LoraAdapter], plan: MergePlan) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    inputs = {}
    if model.main_input_name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", SEQUENCE_LENGTH)
        inputs["input_features"] = torch.randn(1, getattr(config, "num_mel_bins", 80), frames, generator=generator)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 16000, generator=generator)
    elif model.main_input_name == "pixel_values" or "return_loss" in accepted:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        size = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(1, getattr(vision, "num_channels", 3), *size, generator=generator)

    text = config.get_text_config()
    if vocabulary := plan.vocabulary or getattr(text, "vocab_size", None):
        tables = [adapter.config.tokens or [] for adapter in adapters]
        trained = [
            i for table in tables for ids in (table.values() if isinstance(table, dict) else [table]) for i in ids
        ]
        random = torch.randint(vocabulary, (SEQUENCE_LENGTH,), generator=generator).tolist()
        length = min(SEQUENCE_LENGTH, getattr(text, "max_position_embeddings", None) or SEQUENCE_LENGTH)
        ids = torch.tensor([[*trained[: SEQUENCE_LENGTH // 2], vocabulary - 1, *random][:length]])
        inputs |= {"input_ids": ids} if "input_ids" in accepted else {}
        inputs |= {"decoder_input_ids": ids} if "decoder_input_ids" in accepted else {}
    return inputs


def _run(model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    try:
        outputs = model(**inputs)
        return torch.cat([outputs[name].flatten().float() for name in _OUTPUTS if name in outputs])
    except Exception as error:
        raise UsageError(f"--verify cannot run a {type(model).__name__} on made-up inputs: {error}") from error

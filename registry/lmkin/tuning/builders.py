"""Models that are ready to tune. The default LoRA and quantisation settings are those of the QLoRA paper."""

import logging
from functools import partial
from typing import Any

from peft import LoraConfig, PeftConfig, TaskType, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from lmkin.adapters.lora_config import PLAIN_STARTS, REBUILT_STARTS
from lmkin.adapters.record import AdapterRecord, BaseQuantization, record_of
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.layout import entry_file
from lmkin.compat.bitsandbytes import import_bitsandbytes, prepare_layers
from lmkin.errors import LmkinError, UsageError
from lmkin.host.resolve import Location, ResolvedModel, resolve_keywords
from lmkin.loading.model import load_model
from lmkin.modeling.bnb import bnb_config, quantization_of
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.token_rows import check_token_rows, follow_devices
from lmkin.text.loading import load_tokenizer
from lmkin.tuning.saving import save_with_record
from lmkin.tuning.targets import aimed, warn_of_float_experts
from lmkin.weights.folder import is_quantized

logger = logging.getLogger(__name__)


def build_model(model_name_or_path: Location, return_tokenizer: bool = True, **load_options: Any) -> Any:
    """Load a model, by anything that `get_model_tokenizer` takes or a hub id without an owner.

    `load_options` are the keywords of `get_model_tokenizer`. Returns `(model, tokenizer)`, or the model alone.
    """
    model, tokenizer, _ = _load(model_name_or_path, return_tokenizer, load_options)
    return (model, tokenizer) if return_tokenizer else model


def build_lora_model(
    model_name_or_path: Location,
    lora_config: LoraConfig | None = None,
    return_tokenizer: bool = True,
    **load_options: Any,
) -> Any:
    """Like `build_model`, but a `PeftModel` in training mode, of which only the adapter is trainable.

    The default `lora_config` has rank 64, alpha 16, dropout 0.1 and no bias. Where a config names no targets, they are
    the plugin's, or all linear layers if no plugin names any. The caller's config is left as it is. The model's
    `save_pretrained` also records the base, and how it was quantised.
    """
    if not isinstance(lora_config, PeftConfig | None):
        raise UsageError(f"lora_config must be a peft.LoraConfig, not a {type(lora_config).__name__}")
    if not load_options.get("load_model", True):
        raise UsageError("an adapter needs its model; leave out load_model=False")
    model, tokenizer, resolved = _load(model_name_or_path, return_tokenizer, load_options)
    if lora_config is None:
        lora_config = LoraConfig(r=64, lora_alpha=16, lora_dropout=0.1, bias="none", task_type=_task_type(model))
    record = _record(resolved, model, lora_config)
    model = wrap(model, aimed(model, lora_config, resolved.lora_targets()))
    model.save_pretrained = partial(save_with_record, model, record)
    return (model, tokenizer) if return_tokenizer else model


def build_qlora_model(
    model_name_or_path: Location,
    quantization_config: Any = None,
    lora_config: LoraConfig | None = None,
    return_tokenizer: bool = True,
    **load_options: Any,
) -> Any:
    """Like `build_lora_model`, on a base that bitsandbytes quantises as it loads.

    The default `quantization_config` is 4-bit NF4 with double quantisation, computing in float16, or in float32 for a
    family that overflows it.
    """
    if isinstance(quantization_config, PeftConfig):
        raise UsageError("the second argument is the BitsAndBytesConfig; pass the LoraConfig as lora_config=")
    quantization_config = _usual_nf4 if quantization_config is None else quantization_config
    return build_lora_model(
        model_name_or_path, lora_config, return_tokenizer, quantization_config=quantization_config, **load_options
    )


def _usual_nf4(resolved: ResolvedModel) -> Any:
    return bnb_config(BaseQuantization(method="nf4", dtype=resolved.unpacked_dtype if resolved.entry else "float16"))


def _load(name: Location, with_tokenizer: bool, options: dict[str, Any]) -> tuple[Any, Any, ResolvedModel]:
    """The model, its tokenizer and its files. A folder needs a tokenizer only if one is wanted."""
    options = dict(options)
    dtype, with_weights = options.pop("torch_dtype", None), options.pop("load_model", True)
    resolved = resolve_keywords(name, options, weights=with_weights)
    tokenizer = load_tokenizer(resolved) if with_tokenizer else None
    if options.get("quantization_config") is _usual_nf4:
        options["quantization_config"] = _usual_nf4(resolved)
    if options.get("quantization_config") is not None:
        import_bitsandbytes()
    model = load_model(resolved, dtype, tokenizer=tokenizer, **options) if with_weights else None
    return model, tokenizer, resolved


def _record(base: ResolvedModel, model: Any, config: Any) -> AdapterRecord:
    # An adapter whose start changes the base may have to go on that changed one.
    start = getattr(config, "init_lora_weights", True)
    is_rebuilt = (start.lower() if isinstance(start, str) else start) in (*PLAIN_STARTS, *REBUILT_STARTS)
    weights = fingerprint(base.folder) if is_rebuilt and entry_file(base.folder) else None
    return record_of(base, weights, quantization_of(model, as_stored=is_quantized(base)))


def wrap(model: Any, config: Any) -> Any:
    """Wrap `model` for training. It and `config` are changed in place."""
    import_bitsandbytes()
    warn_of_float_experts(model)
    # Dropout has no place on a stack of experts, and peft neither makes nor loads an adapter whose config has both.
    dropout = config.lora_dropout if getattr(config, "target_parameters", None) else 0.0
    if dropout:
        config.lora_dropout = 0.0
    check_token_rows(model, config)
    if hasattr(config, "fan_in_fan_out") and any(isinstance(module, Conv1D) for module in model.modules()):
        config.fan_in_fan_out = True
    # A config read from a saved adapter is marked for inference, which would freeze everything.
    config.inference_mode = False
    prepare_layers(model, training=True)
    try:
        adapted = get_peft_model(model, config).train()
    except LmkinError:
        raise
    except ValueError as error:
        raise UsageError(f"peft cannot adapt this model: {error}") from error
    if dropout:
        _add_dropout(adapted, dropout)
    follow_devices(adapted)
    if isinstance(getattr(model.get_output_embeddings(), "base_layer", None), NormalizedHead):
        logger.warning("This head normalises its rows, so an adapter that targets it runs live but cannot be merged.")
    return adapted


def _add_dropout(model: Any, share: float) -> None:
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
            layer.lora_dropout.update({name: nn.Dropout(share) for name in layer.lora_dropout})


def _task_type(model: Any) -> TaskType | None:
    if not model.can_generate() or model.main_input_name != "input_ids":
        return None
    return TaskType.SEQ_2_SEQ_LM if model.config.is_encoder_decoder else TaskType.CAUSAL_LM

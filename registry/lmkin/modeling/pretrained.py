"""transformers' `from_pretrained`, made to refuse a checkpoint that does not fill the model exactly."""

import copy
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.layout import entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.side_files import TOKENIZER_FILES
from lmkin.errors import CheckpointError, LmkinError, UsageError
from lmkin.modeling.bnb_repair import repair_4bit_layers
from lmkin.modeling.clean_folder import clean_folder
from lmkin.safe_imports import import_bitsandbytes
from lmkin.textfiles import read_text


def has_tokenizer_files(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def load_auto_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    if not has_tokenizer_files(folder):
        raise CheckpointError(f"{folder} has no tokenizer files. Copy them in from the model that it was made from.")
    # Left to read a config of a type that it does not know, AutoTokenizer warns of it.
    is_known = trust_remote_code or read_optional_json(folder / "config.json").get("model_type") in CONFIG_MAPPING
    options = {"trust_remote_code": trust_remote_code, "config": None if is_known else PreTrainedConfig()}
    try:
        tokenizer = AutoTokenizer.from_pretrained(clean_folder(folder), **options)
    except LmkinError:
        raise
    except Exception as error:
        raise CheckpointError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    # Without its vocabulary file, a tokenizer class quietly starts from its special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{folder} lacks its tokenizer's vocabulary, such as tokenizer.json or tokenizer.model.")
    _restore_pre_tokenizer(tokenizer, folder / "tokenizer.json")
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _restore_pre_tokenizer(tokenizer: PreTrainedTokenizerBase, saved: Path) -> None:
    """`GPT2Tokenizer` replaces the saved splitting rules by GPT-2's, so SmolLM2, for one, gets other ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and saved.is_file():
        own = Tokenizer.from_str(read_text(saved)).pre_tokenizer
        if isinstance(own, pre_tokenizers.Sequence):
            backend.pre_tokenizer = own


def stock_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """transformers' class for a checkpoint: the causal language model if there is one, else what it was saved from."""
    if not config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    for name in config.architectures or ():
        saved_from = getattr(transformers, name, None)
        if isinstance(saved_from, type) and issubclass(saved_from, PreTrainedModel):
            return saved_from
    raise UsageError(f"transformers has no language model for the model type {config.model_type!r}.")


def load_pretrained(
    model_dir: Path,
    torch_dtype: torch.dtype | None = None,
    *,
    model_class: type[PreTrainedModel] | None = None,
    **model_kwargs: Any,
) -> PreTrainedModel:
    """`from_pretrained` on a local folder. A missing, extra, misshapen or truncated tensor is an error that names it.

    `model_class` defaults to the class that goes with the `config` keyword, or with the folder's config.json.
    """
    model_dir = Path(model_dir)
    with Checkpoint(model_dir) as checkpoint:
        stored = checkpoint.tensors
    readable = clean_folder(model_dir)
    if model_kwargs.get("quantization_config") is not None:
        model_kwargs["quantization_config"] = copy.deepcopy(model_kwargs["quantization_config"])
    if "quantization_config" in model_kwargs or "quantization_config" in read_optional_json(model_dir / "config.json"):
        import_bitsandbytes()
    options = {"trust_remote_code": False, **model_kwargs, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if options["trust_remote_code"]:
        model_class = transformers.AutoModelForCausalLM
    else:
        config = options.get("config") or AutoConfig.from_pretrained(readable, trust_remote_code=False)
        model_class = model_class or stock_class(config)
        if type(config) is getattr(model_class, "config_class", None):
            options["config"] = config = _with_overrides(config, options)
            _check_headers(model_dir, model_class, config, stored)
    try:
        model, report = model_class.from_pretrained(readable, dtype=torch_dtype or "auto", **options)
    except TypeError as error:
        keyword = next((key for key in model_kwargs if f"unexpected keyword argument '{key}'" in str(error)), None)
        if keyword is None:
            raise
        way_out = " Use lmkin.lowbit, or a quantization_config." if keyword.startswith("load_in_") else ""
        raise UsageError(f"from_pretrained takes no keyword {keyword!r}.{way_out}") from error
    except ImportError as error:
        raise UsageError(f"Loading {model_dir} this way needs another package: {error}") from error
    misshapen = [_misshapen(name, found, wanted) for name, found, wanted in report["mismatched_keys"]]
    refuse_if_any(model_dir, model_class, report["missing_keys"], report["unexpected_keys"], misshapen)
    repair_4bit_layers(model)
    model.name_or_path = model.config.name_or_path = str(model_dir)
    return model


def _with_overrides(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedConfig:
    """Moves keywords such as `use_cache` into the config, as `from_pretrained` does only when it reads one itself."""
    config = copy.deepcopy(config)
    for key in [key for key in options if key != "quantization_config" and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    return config


def _check_headers(
    folder: Path, model_class: type[PreTrainedModel], config: PreTrainedConfig, stored: Mapping[str, Any]
) -> None:
    """Fails before gigabytes are read, and catches what a quantiser would let through."""
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    wanted = model.state_dict()
    prequantized = getattr(config, "quantization_config", None) is not None
    misshapen = []
    for name in wanted.keys() & stored.keys():
        found, shape = stored[name], tuple(wanted[name].shape)
        if any(f"{name}.quant_state.bitsandbytes__{kind}" in stored for kind in ("nf4", "fp4")):
            size = math.prod(found.shape) * getattr(torch, found.dtype).itemsize
            fits = size == (math.prod(shape) + 1) // 2
        elif prequantized:
            fits = found.dtype != "int8" or math.prod(found.shape) == math.prod(shape)
        else:
            fits = tuple(found.shape) == shape
            if wanted[name].is_floating_point() != getattr(torch, found.dtype).is_floating_point:
                misshapen.append(f"{name} is {found.dtype}, which config.json does not account for")
        if not fits:
            misshapen.append(_misshapen(name, found.shape, shape))
    refuse_if_any(folder, model_class, _unfilled(model, stored), (), misshapen)


def _unfilled(model: torch.nn.Module, stored: Mapping[str, Any]) -> set[str]:
    """The parameters without a stored tensor. None if some stored names are unknown, as they may be renamed."""
    if not stored.keys() <= model.state_dict().keys():
        return set()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameter) for name, parameter in parameters.items() if name in stored}
    pairs = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name for pair in pairs if not stored.keys().isdisjoint(pair) for name in pair}
    return {name for name, parameter in parameters.items() if id(parameter) not in filled} - tied


def refuse_unfilled(model: torch.nn.Module, folder: Path) -> None:
    """The check that is still possible on a model that a plugin loaded in its own way."""
    if isinstance(model, torch.nn.Module) and entry_file(folder) is not None:
        with Checkpoint(folder) as checkpoint:
            refuse_if_any(folder, type(model), _unfilled(model, checkpoint.tensors), (), ())


def _misshapen(name: str, found: Iterable[int], wanted: Iterable[int]) -> str:
    return f"{name} is {list(found)}, not {list(wanted)}"


def refuse_if_any(
    folder: Path, model_class: type, missing: Iterable[str], extra: Iterable[str], misshapen: Iterable[str]
) -> None:
    faults = []
    for title, names in (("Missing", sorted(missing)), ("Extra", sorted(extra)), ("Misshapen", sorted(misshapen))):
        if names:
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            faults.append(f"{title}: {'; '.join(names[:6])}{more}.")
    if faults:
        raise CheckpointError(
            f"The tensors in {folder} do not fit the {model_class.__name__} that its config.json describes. "
            f"{' '.join(faults)} Check that the weights are complete and belong with this config."
        )

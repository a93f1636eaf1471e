"""transformers' `from_pretrained`, made to refuse a checkpoint that does not fill the model exactly."""

import copy
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.layout import entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.compat.bitsandbytes import import_bitsandbytes, repair_4bit_layers
from lmkin.compat.readable_folder import readable_folder
from lmkin.compat.transformers import is_failed_conversion
from lmkin.errors import CheckpointError, UsageError
from lmkin.modeling.classes import stock_class, without_weights
from lmkin.modeling.devices import is_offloaded
from lmkin.progress import transformers_bars

logger = logging.getLogger(__name__)

_OVERSIZED, _HARMLESS_PARAMETERS = 3, 2**26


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
    stored = Checkpoint(model_dir).tensors
    readable = readable_folder(model_dir)
    if model_kwargs.get("quantization_config") is not None:
        model_kwargs["quantization_config"] = copy.deepcopy(model_kwargs["quantization_config"])
    if "quantization_config" in model_kwargs or "quantization_config" in read_optional_json(model_dir / "config.json"):
        import_bitsandbytes()
    options = {"trust_remote_code": False, **model_kwargs}
    if is_pickled := any(info.file.suffix == ".bin" for info in stored.values()):
        options.setdefault("use_safetensors", False)  # There may be an index of safetensors without its shards.
    if options["trust_remote_code"]:
        model_class = transformers.AutoModelForCausalLM
    else:
        config = options.get("config") or AutoConfig.from_pretrained(readable, trust_remote_code=False)
        model_class = model_class or stock_class(config)
        if type(config) is getattr(model_class, "config_class", None):
            options["config"] = config = with_overrides(config, options)
            _check_headers(model_dir, model_class, config, stored)
    model = load_strictly(model_class, model_dir, readable, dtype=torch_dtype or "auto", **options)
    if is_pickled:
        _refuse_offloaded_ties(model, model_dir, stored)
    repair_4bit_layers(model)
    return model


def _refuse_offloaded_ties(model: PreTrainedModel, folder: Path, stored: Mapping[str, Any]) -> None:
    """Of .bin files, transformers offloads only the tensors that they hold, so a pass would not find a tied one."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in getattr(model, "all_tied_weights_keys", {}).keys() - stored.keys():
        if name in parameters and parameters[name].is_meta and is_offloaded(model):
            raise UsageError(
                f"The tied {name} of {folder} cannot be offloaded to the disk from .bin files. Keep it in memory with "
                "device_map, or write safetensors with `lmkin export --to transformers` or `lmkin quantize`."
            )


def load_strictly(model_class: Any, folder: Path, source: Path | None, /, **options: Any) -> PreTrainedModel:
    """The one call of `from_pretrained`. `source` is a readable `folder`, or `None` with a `state_dict`."""
    checked = {**options, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with transformers_bars():
            model, report = model_class.from_pretrained(source, **checked)
    except TypeError as error:
        # transformers hands the keywords that it does not know to the model's constructor.
        keyword = next((key for key in options if f"unexpected keyword argument '{key}'" in str(error)), None)
        if keyword is None:
            raise
        way_out = (
            f" For {keyword!r}, use lmkin.lowbit or a quantization_config." if keyword.startswith("load_in_") else ""
        )
        raise UsageError(
            f"{keyword} is not an option of lmkin, of transformers or of this model's config.{way_out}"
        ) from None
    except ImportError as error:
        raise UsageError(f"Loading {folder} this way needs another package: {error}") from error
    except RuntimeError as error:
        if not is_failed_conversion(error):
            raise
        if source is not None:
            _refuse_uneven_experts(folder, model_class)
        raise CheckpointError(f"transformers cannot join the tensors in {folder}. Its report names them.") from error
    extra = set(report["unexpected_keys"])
    if model.base_model is model and not model.can_generate():
        inside = {model.base_model_prefix, *dict(model.named_children())}
        if head := {name for name in extra if name.partition(".")[0] not in inside}:
            unused = ", ".join(sorted(head))
            logger.warning("%s has no head, so these tensors are not used: %s.", model_class.__name__, unused)
        extra -= head
    misshapen = [_misshapen(name, found, wanted) for name, found, wanted in report["mismatched_keys"]]
    refuse_if_any(folder, model_class, report["missing_keys"], extra, misshapen)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _refuse_uneven_experts(folder: Path, model_class: type) -> None:
    """Names the tensor that one expert lacks, or has in another shape than the rest."""
    shapes: dict[tuple[str, str], dict[int, tuple[int, ...]]] = defaultdict(dict)
    for name, info in Checkpoint(folder).tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.+)", name):
            shapes[found[1], found[3]][int(found[2])] = tuple(info.shape)
    experts, missing, misshapen = {number for each in shapes.values() for number in each}, [], []
    for (block, part), each in shapes.items():
        ((usual, _),) = Counter(each.values()).most_common(1)
        missing += [f"{block}.{number}.{part}" for number in experts - each.keys()]
        misshapen += [_misshapen(f"{block}.{n}.{part}", shape, usual) for n, shape in each.items() if shape != usual]
    refuse_if_any(folder, model_class, missing, (), misshapen)


def with_overrides(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedConfig:
    """Moves keywords such as `use_cache` into the config, as `from_pretrained` does only when it reads one itself."""
    config = copy.deepcopy(config)
    for key in [key for key in options if key != "quantization_config" and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    return config


def _check_headers(
    folder: Path, model_class: type[PreTrainedModel], config: PreTrainedConfig, stored: Mapping[str, Any]
) -> None:
    """Fails before gigabytes are read, and catches what a quantiser would let through."""
    with without_weights(folder):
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
            # transformers transposes some families' stacks of experts as it loads them, and reports any other.
            fits = tuple(found.shape) in (shape, (*shape[:-2], *shape[:-3:-1]) if len(shape) == 3 else None)
            if wanted[name].is_floating_point() != getattr(torch, found.dtype).is_floating_point:
                misshapen.append(f"{name} is {found.dtype}, which config.json does not account for")
        if not fits:
            misshapen.append(_misshapen(name, found.shape, shape))
    refuse_if_any(folder, model_class, _unfilled(model, stored), (), misshapen)
    if not prequantized:
        refuse_oversized(folder, model, stored)


def refuse_oversized(folder: Path, skeleton: torch.nn.Module, stored: Mapping[str, Any]) -> None:
    """transformers fills what does not fit with random numbers before it reports that, in any amount of memory."""
    wanted, found = (sum(math.prod(one.shape) for one in each) for each in (skeleton.parameters(), stored.values()))
    if wanted > max(_OVERSIZED * found, _HARMLESS_PARAMETERS):
        raise CheckpointError(
            f"{folder / 'config.json'} describes a model of {wanted:,} parameters, but the weights beside it hold "
            f"{found:,}. Check its sizes, and its number of layers and experts."
        )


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
        refuse_if_any(folder, type(model), _unfilled(model, Checkpoint(folder).tensors), (), ())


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

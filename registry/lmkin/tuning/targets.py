"""Where LoRA goes. peft by itself passes over most stacks of experts, and adapts towers that text never reaches."""

import copy
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lmkin.errors import UsageError
from lmkin.tuning.settings import ALL_LINEAR

logger = logging.getLogger(__name__)

# What checkpoints and other tools call the matrices in a stack.
_OTHER_NAMES = {"gate_up_proj": {"gate_proj", "up_proj", "w1", "w3"}, "down_proj": {"w2"}}


def aimed(model: Any, lora_config: Any, default_targets: list[str], *, text_only: bool = False) -> Any:
    """A copy that says exactly what its targets mean in this model, so that peft alone loads the adapter again."""
    config = copy.deepcopy(lora_config)
    if not getattr(config, "target_modules", True) and not getattr(config, "target_parameters", None):
        config.target_modules, text_only = set(default_targets) or ALL_LINEAR, True
    targets = getattr(config, "target_modules", None)
    is_all = isinstance(targets, str) and targets.lower() == ALL_LINEAR
    spared = [*(_towers(model) if text_only else ()), *(_unfit_layers(model) if is_all else ())]
    if spared and getattr(config, "exclude_modules", True) is None:
        patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(path)) for path in spared)
        config.exclude_modules = rf"({'|'.join(patterns)})(\..*)?"
    stacks = {} if getattr(config, "target_parameters", True) else _stacks(model)
    if is_all and not _stacks(model) and (flat := _stacks(model, dimensions=2)):
        raise UsageError(
            f"peft cannot adapt the experts in {min(flat)}, so {ALL_LINEAR} would leave most of this model untrained. "
            f"To train the rest, name the targets among: {_linear_names(model)}."
        )
    if is_all and stacks:
        config.target_parameters = sorted(set(map(_in_block, stacks)))
    elif targets and not isinstance(targets, str):
        named = {name: _names_of(name) & set(targets) for name in stacks}
        paths = [name for name, _ in model.named_modules()]
        absent = {target for target in targets if not any(f".{path}".endswith(f".{target}") for path in paths)}
        _refuse_unknown(model, absent.difference(*named.values()))
        if chosen := sorted({_in_block(name) for name, matching in named.items() if matching}):
            config.target_modules, config.target_parameters = set(targets) - absent, chosen
    return config


def _stacks(model: Any, dimensions: int = 3) -> dict[str, nn.Parameter]:
    """The weights that transformers holds for all of a block's experts at once."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        if "Expert" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == dimensions and "bias" not in name and not isinstance(module, nn.Linear)
    }


def _in_block(path: str) -> str:
    return re.sub(r".*\.\d+\.", "", path)


def _names_of(stack: str) -> set[str]:
    name = stack.removesuffix(".weight").rpartition(".")[2]
    return {name, *_OTHER_NAMES.get(name, ())}


def _refuse_unknown(model: Any, unknown: Collection[str]) -> None:
    """peft passes over a misspelt name as long as another one matches."""
    if unknown:
        names = ", ".join(sorted(unknown))
        raise UsageError(f"the model has no module called {names}. Its linear layers are: {_linear_names(model)}.")


def _linear_names(model: Any) -> str:
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
    return ", ".join(sorted({name.rpartition(".")[2] for name in linear}))


def _towers(model: Any) -> Iterator[str]:
    """What a vision or audio wrapper holds beside its decoder and its head, or as another model inside that."""
    if not model.config.sub_configs or model.config.is_encoder_decoder or not model.can_generate():
        return
    decoder = model.get_decoder()
    text = (model.get_input_embeddings(), model.get_output_embeddings())

    def is_another_model(part: nn.Module) -> bool:
        return isinstance(part, PreTrainedModel) and type(part.config) is not type(decoder.config)

    def beside(module: nn.Module, path: str) -> Iterator[str]:
        for name, child in module.named_children():
            parts = list(child.modules())
            if decoder in parts:
                yield from beside(child, f"{path}{name}.")
            elif any(part in text for part in parts):
                continue
            elif module is not decoder or any(map(is_another_model, parts)):
                yield path + name

    if isinstance(decoder, PreTrainedModel):
        yield from beside(model, "")


def _unfit_layers(model: Any) -> Iterator[str]:
    """Routers, and the projection whose weight Mamba's kernel takes past any adapter."""
    for path, module in model.named_modules():
        kind = type(module).__name__
        if "Router" in kind and any(isinstance(part, nn.Linear) for part in module.modules()):
            yield path
        elif "Mamba" in kind and hasattr(module, "conv1d") and hasattr(module, "out_proj"):
            yield f"{path}.out_proj"


def warn_of_float_experts(model: Any) -> None:
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        share = sum(weight.numel() for weight in _stacks(model).values()) / model.num_parameters()
        if share > 0.5:
            logger.warning(
                "Most of this model's weights (%.0f%%) are experts, which bitsandbytes cannot quantise. They stay in "
                "float, so QLoRA needs almost as much memory as LoRA.",
                100 * share,
            )

"""The skeleton of any model that transformers knows, from a copy without weights on the meta device."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from lmkin.checkpoints.config_edits import Config, untied, with_floats
from lmkin.compat import transformers as private
from lmkin.errors import CheckpointError
from lmkin.merging.peft.skeleton import ExpertPart, Kind, Skeleton, Slot, out_of_wrapper
from lmkin.weights.encoding import Weights

TASK_MAPPINGS = {
    "CAUSAL_LM": ("MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
    "SEQ_2_SEQ_LM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING"),
    "SEQ_CLS": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",),
    "TOKEN_CLS": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",),
    "QUESTION_ANS": ("MODEL_FOR_QUESTION_ANSWERING_MAPPING",),
}


def is_known(config: Config) -> bool:
    """Whether the model is one of transformers' own, which a plugin's registered class is not."""
    name = config.get("model_type")
    return (
        isinstance(name, str)
        and name in transformers.CONFIG_MAPPING
        and transformers.CONFIG_MAPPING[name].__module__.startswith("transformers.")
    )


def candidate_classes(config: Config, task: str | None, recorded: str | None) -> Iterator[type]:
    """The classes that an adapter of this model may have been trained on, likeliest first."""
    parsed = parse_config(config)
    family = inspect.getmodule(transformers.MODEL_MAPPING.get(type(parsed), None))

    def mapped(*mappings: str) -> list[Any]:
        return [getattr(transformers, name).get(type(parsed), None) for name in mappings]

    def named(names: Any) -> list[Any]:
        return [getattr(transformers, name, None) for name in names or () if isinstance(name, str)]

    # Parts of a composite model, such as CLIP's vision tower, are classes of the same module.
    parts = named(name for name in getattr(family, "__all__", ()) if name.endswith(("VisionModel", "TextModel")))
    declared, for_task = named(config.get("architectures")), mapped(*TASK_MAPPINGS.get(task or "", ()))
    seen = set()
    for found in (*named([recorded]), *for_task, *declared, *mapped("MODEL_MAPPING"), *parts):
        for model_class in found if isinstance(found, tuple) else [found]:
            if isinstance(model_class, type) and model_class not in seen and config_for(model_class, parsed):
                seen.add(model_class)
                yield model_class


def parse_config(config: Config, config_class: Any = None) -> Any:
    try:
        return (config_class or transformers.CONFIG_MAPPING[config["model_type"]]).from_dict(with_floats(config))
    except Exception as error:
        raise CheckpointError(f"transformers rejects the base's config.json: {error}") from error


def config_for(model_class: Any, parsed: Any) -> Any:
    """The config, or the part of it, that `model_class` is built from. `None` if it is another model's class."""
    sections = [parsed, *(getattr(parsed, name, None) for name in parsed.sub_configs)]
    wanted = getattr(model_class, "config_class", None)
    return next((section for section in sections if wanted and isinstance(section, wanted)), None)


def transformers_skeleton(base: Weights, model_class: Any) -> Skeleton:
    """`model_class` is transformers' own, or a plugin's."""
    config_class = None if is_known(base.config) else model_class.config_class
    parsed = parse_config(base.config, config_class)
    try:
        with torch.device("meta"):
            model = model_class(config_for(model_class, parsed))
    except Exception as error:
        raise CheckpointError(f"transformers cannot build {model_class.__name__} for {base.name}: {error}") from error

    state = model.state_dict(keep_vars=True)
    slots = {name: Slot(tuple(tensor.shape)) for name, tensor in state.items()}
    for name, slot in slots.items():
        module = model.get_submodule(name.rpartition(".")[0])
        slot.kind = _kind(module, name.rpartition(".")[2], len(slot.shape))
        slot.quantizable = name.endswith(".weight") and (type(module) is nn.Linear or isinstance(module, Conv1D))

    transforms = private.get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, private.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, private.WeightConverter)]

    def convert(name: str, using: list[Any]) -> tuple[str, str | None]:
        live, pattern = private.rename_source_key(name, renamings, using, model.base_model_prefix, state)
        return (name, None) if live not in state and name in state else (live, pattern)

    def rename(name: str) -> str:
        live = convert(name, [])[0]
        return live if live in state else out_of_wrapper(base, name) or live

    skeleton = Skeleton(
        slots,
        _weight_name(model, "get_input_embeddings"),
        _weight_name(model, "get_output_embeddings"),
        _tied_groups(model, state),
        [*_spared(model), *(getattr(model, "_keep_in_fp32_modules", None) or ())],
        required=_required(model),
        model_class=None if config_class else model_class.__name__,
        flag_only_ties=bool(config_class) or _flag_only_ties(model_class, base.config),
        rename=rename,
    )
    fused: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    always_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name in sorted(base.tensors, key=private.dot_natural_key):
        live, pattern = convert(name, converters)
        if live in slots and pattern is None:
            slots[live].stored = name
        elif live in slots:
            fused[live][pattern or ""].append(name)
            if len(base.tensors[name].shape) == 2 and name not in slots:
                skeleton.legacy[name] = Slot(base.tensors[name].shape, "linear", name)
        if base.tensors[name].dtype == "float32" and any(re.search(kept, live) for kept in always_float32):
            skeleton.float32.add(name)
    for live, groups in fused.items():
        converter = next(found for found in converters if next(iter(groups)) in found.source_patterns)
        if _is_turned_stack(slots[live], converter):
            _take_turned(slots[live], base, next(iter(groups.values()))[0], converter.operations[0].check_dims)
            continue
        targets = [live.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
        for name in slots.keys() & targets:
            slots[name].converted = True
        slots[live].parts = _expert_parts(base, slots[live], converter, groups)
        _find_windows(skeleton, converter, next(iter(groups.values()))[0], targets)
    return skeleton


def _kind(module: nn.Module, parameter: str, dimensions: int) -> Kind:
    if isinstance(module, nn.MultiheadAttention) and parameter == "in_proj_weight":
        return "linear"
    if dimensions == 3 and (parameter != "weight" or "Expert" in type(module).__name__):
        return "transposed experts" if getattr(module, "is_transposed", False) else "experts"
    if parameter != "weight":
        return "other"
    if isinstance(module, Conv1D):
        return "transposed"
    if isinstance(module, nn.Linear):
        return "linear" if type(module).forward is nn.Linear.forward or _acts_linearly(module) else "custom"
    if isinstance(module, nn.Embedding):
        # peft knows about `embed_scale`, and about nothing else that a subclass may do.
        plain = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
        return "embedding" if plain and module.max_norm is None else "custom"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        plain = any(type(module).forward is known.forward for known in (nn.Conv1d, nn.Conv2d, nn.Conv3d))
        return "convolution" if plain else "custom"
    return "other"


def _acts_linearly(module: nn.Linear) -> bool:
    """Try a subclass's own `forward` on a small weight, which needs no memory for the real one."""
    weight = torch.arange(1.0, 7.0).view(2, 3)
    parameters = {"weight": weight} if module.bias is None else {"weight": weight, "bias": torch.zeros(2)}
    try:
        return torch.allclose(torch.func.functional_call(module, parameters, torch.eye(3)), weight.T)
    except Exception:
        return False


def _weight_name(model: Any, getter: str) -> str | None:
    try:
        wanted = getattr(model, getter)()
    except (NotImplementedError, AttributeError):
        return None
    return next((f"{name}.weight" for name, m in model.named_modules() if m is wanted and hasattr(m, "weight")), None)


def _required(model: Any) -> list[str]:
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return [name for name, _ in model.named_parameters() if not any(re.search(key, name) for key in optional)]


def _spared(model: Any) -> list[str]:
    try:
        return list(private.get_keys_to_not_convert(model))
    except (NotImplementedError, AttributeError):
        return []


def _tied_groups(model: Any, state: dict[str, torch.Tensor]) -> list[list[str]]:
    first_name: dict[int, str] = {}
    same = [(name, first_name.setdefault(id(tensor), name)) for name, tensor in state.items()]
    groups = {name: {name} for name in state}
    for one, other in (*same, *model.get_expanded_tied_weights_keys(all_submodels=True).items()):
        if one in groups and other in groups:
            joined = groups[one] | groups[other]
            groups |= dict.fromkeys(joined, joined)
    return [list(group) for group in sorted({tuple(sorted(group)) for group in groups.values() if len(group) > 1})]


def _flag_only_ties(model_class: Any, config: Config) -> bool:
    """T5 and its kin also scale the decoder's output when the flag is set."""

    def settings(found: Any) -> Any:
        if not isinstance(found, dict):
            return found
        return {key: settings(value) for key, value in found.items() if key != "tie_word_embeddings"}

    try:
        if "tie_word_embeddings" in inspect.getsource(model_class.forward):
            return False
        return bool(settings(parse_config(untied(config)).to_dict()) == settings(parse_config(config).to_dict()))
    except (OSError, CheckpointError):
        return False


def _expert_parts(base: Weights, slot: Slot, converter: Any, groups: dict[str, list[str]]) -> list[ExpertPart]:
    """Where each stored matrix lies in a stack of experts; nothing if the conversion is any other."""
    steps = _steps(converter)
    if (
        steps not in ([(private.MergeModulelist, 0)], [(private.MergeModulelist, 0), (private.Concatenate, 1)])
        or len(slot.shape) != 3
    ):
        return []
    parts, start = [], 0
    for names in (groups[pattern] for pattern in converter.source_patterns):
        shapes = {base.tensors[name].shape for name in names}
        if len(names) != slot.shape[0] or len(shapes) != 1 or min(shapes)[1:] != slot.shape[2:]:
            return []
        rows = slice(start, start + min(shapes)[0])
        parts += [ExpertPart(name, expert, rows) for expert, name in enumerate(names)]
        start = rows.stop
    return parts if start == slot.shape[1] else []


def _is_turned_stack(slot: Slot, converter: Any) -> bool:
    step, *others = converter.operations
    is_turned = isinstance(step, private.Transpose) and {step.dim0, step.dim1} == {1, 2}
    return is_turned and not others and slot.kind == "experts"


def _take_turned(slot: Slot, base: Weights, stored: str, unless_it_fits: bool) -> None:
    """transformers transposes each expert as it loads the stack, so the update goes in transposed."""
    slot.stored, (experts, rows, columns) = stored, slot.shape
    if not (unless_it_fits and base.tensors[stored].shape == slot.shape):
        slot.kind, slot.shape = "transposed experts", (experts, columns, rows)


def _find_windows(skeleton: Skeleton, converter: Any, stored: str, targets: list[str]) -> None:
    """Note where each layer lies in a stored matrix that is simply cut into them."""
    if _steps(converter) not in ([(private.Chunk, 0)], [(private.Split, 0)]) or stored not in skeleton.legacy:
        return
    slots = [skeleton.slots[name] for name in targets if name in skeleton.slots]
    if len(slots) == len(targets) and sum(slot.shape[0] for slot in slots) == skeleton.legacy[stored].shape[0]:
        for index, slot in enumerate(slots):
            slot.window = stored, sum(earlier.shape[0] for earlier in slots[:index])


def _steps(converter: Any) -> list[tuple[type, int | None]]:
    return [(type(step), getattr(step, "dim", None)) for step in converter.operations]

"""Building a low-bit model, from a float checkpoint or from a saved folder.

transformers gets stand-ins for the matrices, so it matches names, checks shapes and ties weights as it always does,
without reading them. `conversion` then reads each one straight into its final form.
"""

import copy
import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from lmkin.architecture import Architecture
from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.side_files import GENERATION_CONFIG
from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.engine import native
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import CHECKED_KEY, ResolvedModel
from lmkin.modeling.classes import family_class, load_config, stock_class, without_weights
from lmkin.modeling.config import DECODED_KEY, DecoderConfig
from lmkin.modeling.description_check import why_untrusted
from lmkin.modeling.lowbit.conversion import OnPacked, absent_modules, convert, linear_shape
from lmkin.modeling.lowbit.experts import take_stacks
from lmkin.modeling.lowbit.model import make_low_bit
from lmkin.modeling.lowbit.saving import Origin
from lmkin.modeling.lowbit.weight import CompactWeight
from lmkin.modeling.pretrained import load_strictly, with_overrides
from lmkin.text.loading import add_stop_tokens
from lmkin.weights.block_choice import BlockTypes
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import is_low_bit, is_packed, open_weights
from lmkin.weights.low_bit import CONFIG_KEY

logger = logging.getLogger(__name__)

Dtype = torch.dtype | str | None


def load_quantized(
    resolved: ResolvedModel,
    low_bit: str | BlockFormat | None,
    torch_dtype: Dtype = None,
    *,
    auto_class: Any = None,
    left_in_float: Collection[str] = (),
    tolerate_absent: bool = False,
    on_packed: OnPacked | None = None,
    layer_forms: Mapping[str, BlockFormat] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Quantise a float checkpoint. With no `auto_class`, the model is what `get_model_tokenizer` would give.

    Without a type, a model that another tool packed gets those that hold its values, and any other `sym_int4`.
    """
    form = block_format("sym_int4" if low_bit is None else low_bit)
    if is_packed(resolved):
        asked = None if low_bit is None else form
        return _take_over(resolved, asked, torch_dtype, auto_class, options, left_in_float, tolerate_absent)
    if is_low_bit(resolved):
        raise UsageError(
            f"{resolved.folder} is already low-bit ({open_weights(resolved).stored_quant}), and quantising twice "
            "loses accuracy."
            " Open it with load_low_bit, or quantise the float model."
        )
    if resolved.config.get("quantization_config"):
        resolved = dataclasses.replace(resolved, config=open_weights(resolved).config)
        logger.warning("%s is already quantised by another tool, so this is a second rounding.", resolved.folder)
    dtype = _compute_dtype(torch_dtype)
    _check_options(options)

    def default(**overrides: Any) -> PreTrainedModel:
        return Build(resolved, auto_class, {**options, **overrides}).with_stand_ins(open_weights(resolved), dtype)

    # A plugin that adjusts what `default` gives it sees float weights. One that loads its own has them all in memory.
    model = resolved.call("load_weights", torch_dtype=dtype, model_kwargs=options, default=default)
    _check_names(model, left_in_float, tolerate_absent)
    convert(model, BlockTypes(None, form, left_in_float, layer_forms or {}), dtype, on_packed)
    return _finish(model, resolved, form)


def load_folder(
    resolved: ResolvedModel, torch_dtype: Dtype = None, *, auto_class: Any = None, **options: Any
) -> PreTrainedModel:
    """Open a saved low-bit folder. Nothing is initialised or quantised. A packed model gets its own block types."""
    if is_packed(resolved):
        return _take_over(resolved, None, torch_dtype, auto_class, options)
    _check_options(options)
    build = Build(resolved, auto_class, options)
    weights = open_weights(resolved, lambda name: linear_shape(build.owner_of(name)))
    assert weights.form is not None
    dtype = _compute_dtype(torch_dtype, resolved.config.get(CONFIG_KEY, {}).get("dtype"))
    model = build.with_stand_ins(weights, dtype)
    convert(model, BlockTypes(weights), dtype)
    return _finish(model, resolved, weights.form)


def _take_over(
    resolved: ResolvedModel,
    form: BlockFormat | None,
    torch_dtype: Dtype,
    auto_class: Any,
    options: dict[str, Any],
    left_in_float: Collection[str] = (),
    tolerate_absent: bool = False,
) -> PreTrainedModel:
    """Another tool's packed weights as blocks. The layers that it spared, such as the head, get the widest type."""
    _check_options(options)
    weights, dtype = open_weights(resolved), _compute_dtype(torch_dtype)
    assert weights.form is not None
    resolved = dataclasses.replace(resolved, config=weights.config)
    model = Build(resolved, auto_class, options).with_stand_ins(weights, dtype)
    _check_names(model, left_in_float, tolerate_absent)
    convert(model, BlockTypes(weights, form, left_in_float), dtype)
    return _finish(model, resolved, form or weights.form)


def _check_names(model: PreTrainedModel, left_in_float: Collection[str], tolerate_absent: bool) -> None:
    for name in absent_modules(model, left_in_float):
        if not tolerate_absent:
            raise UsageError(f"This model has no module called {name!r} to leave in float.")
        logger.warning("modules_to_not_convert names %r, which this model does not have.", name)


def _compute_dtype(asked: Dtype, saved: str | None = None) -> torch.dtype:
    return getattr(torch, parse_dtype(asked) or parse_dtype(saved) or "float32")


def _finish(model: PreTrainedModel, resolved: ResolvedModel, form: BlockFormat) -> PreTrainedModel:
    if not model.config.is_encoder_decoder:
        add_stop_tokens(model, resolved)
    origin = Origin(resolved, form, load_config(resolved).to_dict())
    # Keywords may have changed the config, and the fast path must follow the model as it was built.
    described = dataclasses.replace(resolved, config=origin.current_config(model))
    doubt = why_untrusted(described)
    model = make_low_bit(model, origin, doubt or described.description)
    if isinstance(model._low_bit.architecture, Architecture):
        origin.metadata[CHECKED_KEY] = described.description_digest
    return model


def _check_options(options: dict[str, Any]) -> None:
    native.instruction_set()
    device_map = options.pop("device_map", None) or "cpu"
    devices = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    if any(str(device) not in ("cpu", "auto") for device in devices):
        raise UsageError(f"Low-bit models run on the CPU only, so device_map cannot be {device_map!r}.")
    if options.pop("quantization_config", None) is not None:
        raise UsageError("A low-bit model is quantised already: drop quantization_config.")


class Build:
    """A model's config and class, and an empty copy of it that tells each tensor's place."""

    def __init__(self, resolved: ResolvedModel, auto_class: Any, options: dict[str, Any]) -> None:
        self.resolved, self.options = resolved, options
        self.remote = resolved.needs_remote_code()
        stored = load_config(resolved)  # Also makes a family's class known to transformers.
        self.config = with_overrides(options.pop("config", None) or stored, options)
        if isinstance(self.config, DecoderConfig):
            setattr(self.config, DECODED_KEY, True)
        with without_weights(resolved.folder):
            self.skeleton = self._empty_model(auto_class, copy.deepcopy(self.config))
        self.modules = dict(self.skeleton.named_modules(remove_duplicate=False))

    def _empty_model(self, auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
        is_familys = family_class(self.resolved) is not None
        if auto_class is None and not self.remote and not is_familys:
            return stock_class(config)(config)
        vendor_offers = auto_class and auto_class.__name__ in (self.resolved.config.get("auto_map") or ())
        if auto_class is None or (is_familys and (vendor_offers or auto_class is transformers.AutoModel)):
            auto_class = transformers.AutoModelForCausalLM
        try:
            return auto_class.from_config(config, trust_remote_code=self.remote)
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
            raise UsageError(
                f"{self.resolved.folder} holds a {config.model_type} model, which {auto_class.__name__} cannot load. "
                "Use the Auto class that transformers takes for it."
            ) from None

    def owner_of(self, name: str) -> Any:
        """The module, if any, that a stored weight belongs to, with or without the base model's prefix."""
        path, prefix = name.removesuffix(".weight"), self.skeleton.base_model_prefix + "."
        candidates = (path, prefix + path, path.removeprefix(prefix))
        return next((self.modules[key] for key in candidates if key in self.modules), None)

    def with_stand_ins(self, weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
        tensors, described = dict(weights.tensors), weights.architecture
        state: dict[str, Tensor] = {
            name: CompactWeight(stack, self.skeleton.get_parameter(name).shape, dtype)
            for name, stack in take_stacks(self.modules, tensors, described.names if described else None).items()
        }
        for name, tensor in tensors.items():
            if len(tensor.shape) != 2:
                state[name] = tensor.load()
                continue
            shape, owner = tensor.shape, self.owner_of(name)
            if linear_shape(owner) and not tensor.is_float:
                raise CheckpointError(f"{tensor.label} is {tensor.dtype}, which its config does not account for")
            if tensor.computed and linear_shape(owner) == shape:
                shape = owner.weight.shape
            state[name] = CompactWeight(tensor, shape, dtype if tensor.computed else getattr(torch, tensor.dtype))
        return self.from_pretrained(None, state_dict=state, dtype=dtype)

    def from_pretrained(self, source: Any, **more: Any) -> PreTrainedModel:
        folder, options = self.resolved.folder, {**self.options, **more}
        model = load_strictly(type(self.skeleton), folder, source, config=self.config, **options)
        if model.can_generate() and (folder / GENERATION_CONFIG).is_file() and "generation_config" not in options:
            model.generation_config = GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
        return model

"""Building a low-bit model, from a float checkpoint or from a saved folder.

transformers gets stand-ins for the matrices, so it matches names, checks shapes and ties weights as it always does,
without reading them. `conversion` then reads each one straight into its final form.
"""

import copy
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.loading import finish_model, load_config, load_model, parse_dtype
from lmkin.lowbit import native
from lmkin.lowbit.block_format import BlockFormat, block_format
from lmkin.lowbit.conversion import Unread, absent_modules, convert, linear_shape
from lmkin.lowbit.folder import CONFIG_KEY, LowBitFolder, StoredTensor, folder_format, is_low_bit
from lmkin.lowbit.model import make_low_bit
from lmkin.lowbit.saving import Origin
from lmkin.lowbit.weight import CompactWeight
from lmkin.modeling import DecoderConfig
from lmkin.modeling.clean_folder import clean_folder
from lmkin.modeling.layers import PackedLinear
from lmkin.modeling.pretrained import refuse_if_any, stock_class
from lmkin.resolve import ResolvedModel

logger = logging.getLogger(__name__)

Dtype = torch.dtype | str | None


def load_quantized(
    resolved: ResolvedModel,
    low_bit: str | BlockFormat,
    torch_dtype: Dtype = None,
    *,
    auto_class: Any = None,
    left_in_float: Collection[str] = (),
    tolerate_absent: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Quantise a float checkpoint. With no `auto_class`, the model is what `get_model_tokenizer` would give."""
    form = block_format(low_bit)
    if is_low_bit(resolved.config):
        raise UsageError(
            f"{resolved.folder} is already low-bit ({folder_format(resolved.folder, resolved.config).name}), and "
            "quantising twice loses accuracy. Open it with load_low_bit, or quantise the float model."
        )
    if resolved.config.get("quantization_config"):
        raise UsageError(f"{resolved.folder} is already quantised by another tool. Quantise the float model.")
    dtype = _compute_dtype(torch_dtype, torch.float32)
    _check_options(options)

    def default(**overrides: Any) -> PreTrainedModel:
        build = _Build(resolved, auto_class, {**options, **overrides})
        checkpoint = Checkpoint(resolved.folder)
        tensors = {name: StoredTensor(info.shape, info.dtype) for name, info in checkpoint.tensors.items()}
        return build.with_stand_ins(tensors, checkpoint.read, dtype)

    # A plugin that adjusts what `default` gives it sees float weights. One that loads its own has them all in memory.
    model = resolved.call("load_weights", torch_dtype=dtype, model_kwargs=options, default=default)
    for name in absent_modules(model, left_in_float):
        if not tolerate_absent:
            raise UsageError(f"This model has no module called {name!r} to leave in float.")
        logger.warning("modules_to_not_convert names %r, which this model does not have.", name)
    convert(model, form, dtype, left_in_float)
    return _finish(model, resolved, form)


def load_folder(
    resolved: ResolvedModel, torch_dtype: Dtype = None, *, auto_class: Any = None, **options: Any
) -> PreTrainedModel:
    """Open a saved low-bit folder. Nothing is initialised or quantised."""
    form = folder_format(resolved.folder, resolved.config)
    dtype = _compute_dtype(torch_dtype, _compute_dtype(resolved.config.get(CONFIG_KEY, {}).get("dtype"), torch.float32))
    _check_options(options)
    build = _Build(resolved, auto_class, options)
    folder = LowBitFolder(resolved.folder, resolved.config, lambda name: linear_shape(build.owner_of(name)))
    model = build.with_stand_ins(folder.tensors, folder.read, dtype)
    convert(model, None, dtype)
    return _finish(model, resolved, form)


def load_float(
    resolved: ResolvedModel, torch_dtype: Dtype = None, *, auto_class: Any, **options: Any
) -> PreTrainedModel:
    options.setdefault("device_map", "cpu")
    build = None if auto_class is transformers.AutoModelForCausalLM else _Build(resolved, auto_class, dict(options))
    if build is None or isinstance(build.config, DecoderConfig):
        try:
            return load_model(resolved, torch_dtype, **options)
        except TypeError as error:
            _refuse_unknown_keyword(error, options)
            raise
    Checkpoint(resolved.folder)  # Checks the headers, and puts pickles through the allow-list.
    return build.from_pretrained(clean_folder(resolved.folder), dtype=parse_dtype(torch_dtype) or "auto")


def _finish(model: PreTrainedModel, resolved: ResolvedModel, form: BlockFormat) -> PreTrainedModel:
    if not model.config.is_encoder_decoder:
        finish_model(model, resolved)
    origin = Origin(resolved, form, _stored_config(resolved).to_dict())
    # Keywords may have changed the config, and the fast path must follow the model as it was built.
    described = dataclasses.replace(resolved, config=origin.current_config(model))
    return make_low_bit(model, origin, described.architecture)


def _stored_config(resolved: ResolvedModel) -> PreTrainedConfig:
    if resolved.needs_remote_code():
        return transformers.AutoConfig.from_pretrained(resolved.folder, trust_remote_code=True)
    return load_config(resolved)


def _compute_dtype(asked: Dtype, default: torch.dtype) -> torch.dtype:
    dtype = parse_dtype(asked)
    if dtype is torch.float64:
        raise UsageError("Low-bit models compute in float32, float16 or bfloat16, not in float64.")
    return dtype if isinstance(dtype, torch.dtype) else default


def _refuse_unknown_keyword(error: TypeError, options: Collection[str]) -> None:
    """transformers hands the keywords that it does not know to the model's constructor."""
    for name in options:
        if f"unexpected keyword argument {name!r}" in str(error):
            raise UsageError(f"{name} is not an option of lmkin, of transformers or of this model's config.") from None


def _check_options(options: dict[str, Any]) -> None:
    native.instruction_set()
    device_map = options.pop("device_map", None) or "cpu"
    devices = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    if any(str(device) not in ("cpu", "auto") for device in devices):
        raise UsageError(f"Low-bit models run on the CPU only, so device_map cannot be {device_map!r}.")
    if options.pop("quantization_config", None) is not None:
        raise UsageError("A low-bit model is quantised already: drop quantization_config.")


class _Build:
    """A model's config and class, and an empty copy of it that tells each tensor's place."""

    def __init__(self, resolved: ResolvedModel, auto_class: Any, options: dict[str, Any]) -> None:
        self.resolved, self.options = resolved, options
        self.remote = resolved.needs_remote_code()
        stored = _stored_config(resolved)  # Also makes a family's class known to transformers.
        self.config = copy.deepcopy(options.pop("config", None) or stored)
        for key in [key for key in options if hasattr(self.config, key)]:
            setattr(self.config, key, options.pop(key))
        with torch.device("meta"):
            self.skeleton = self._empty_model(auto_class, copy.deepcopy(self.config))
        self.modules = dict(self.skeleton.named_modules(remove_duplicate=False))

    def _empty_model(self, auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
        if auto_class is None and not self.remote and not isinstance(config, DecoderConfig):
            return stock_class(config)(config)
        vendor_offers = auto_class and auto_class.__name__ in (self.resolved.config.get("auto_map") or ())
        if auto_class is None or (
            isinstance(config, DecoderConfig) and (vendor_offers or auto_class is transformers.AutoModel)
        ):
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

    def with_stand_ins(
        self, tensors: Mapping[str, StoredTensor], read: Callable[[str, slice | None], Tensor], dtype: torch.dtype
    ) -> PreTrainedModel:
        state: dict[str, Tensor] = {}
        for name, stored in tensors.items():
            if len(stored.shape) != 2:
                state[name] = read(name, None)
                continue
            shape, stored_dtype, owner = stored.shape, getattr(torch, stored.dtype), self.owner_of(name)
            if stored.form and owner is not None and linear_shape(owner) == shape:
                # Blocks are always [out, in], however the layer that they replace keeps its weight.
                shape = owner.weight.shape
                if isinstance(owner, PackedLinear):
                    state[name + "_scale"] = torch.ones(len(owner.weight))
            elif (
                linear_shape(owner)
                and not stored.form
                and owner.weight.is_floating_point() != stored_dtype.is_floating_point
            ):
                raise CheckpointError(
                    f"{name} in {self.resolved.folder} is {stored.dtype}, which its config does not account for"
                )
            if stored.form:
                stored_dtype = torch.int8 if isinstance(owner, PackedLinear) else dtype
            state[name] = CompactWeight(Unread(name, stored, read), shape, stored_dtype)
        return self.from_pretrained(None, state_dict=state, dtype=dtype)

    def from_pretrained(self, source: Any, **more: Any) -> PreTrainedModel:
        folder, model_class = self.resolved.folder, type(self.skeleton)
        options = {**self.options, **more, "output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            model, report = model_class.from_pretrained(source, config=self.config, **options)
        except TypeError as error:
            _refuse_unknown_keyword(error, self.options)
            raise
        extra = set(report["unexpected_keys"])
        if model.base_model is model:
            inside = {model.base_model_prefix, *dict(model.named_children())}
            if head := {name for name in extra if name.partition(".")[0] not in inside}:
                logger.warning(
                    "%s has no head, so these tensors are not used: %s.", model_class.__name__, ", ".join(sorted(head))
                )
            extra -= head
        misshapen = [
            f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in report["mismatched_keys"]
        ]
        refuse_if_any(folder, model_class, report["missing_keys"], extra, misshapen)
        model.name_or_path = model.config.name_or_path = str(folder)
        settings = folder / "generation_config.json"
        if model.can_generate() and settings.is_file() and "generation_config" not in options:
            model.generation_config = GenerationConfig.from_dict(read_json(settings))
        return model

"""A transformers model around weights that lmkin reads itself.

transformers gets stand-ins for the matrices, so it matches names, checks shapes and ties weights as it always does,
without reading them.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.side_files import GENERATION_CONFIG
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.classes import family_class, load_config, stock_class, without_weights
from lmkin.modeling.config import DECODED_KEY, DecoderConfig
from lmkin.modeling.lowbit.conversion import linear_shape
from lmkin.modeling.lowbit.experts import take_stacks
from lmkin.modeling.lowbit.weight import CompactWeight
from lmkin.modeling.pretrained import load_strictly, refuse_oversized, with_overrides
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import is_low_bit, is_packed, open_weights
from lmkin.weights.tensor import LazyTensor


class Build:
    """A model's config and class, and an empty copy of it that tells each tensor's place."""

    def __init__(
        self, resolved: ResolvedModel, auto_class: Any = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self.resolved, self.options = resolved, dict(options or {})
        self.remote = resolved.needs_remote_code()
        stored = load_config(resolved)  # Also makes a family's class known to transformers.
        self.config = with_overrides(self.options.pop("config", None) or stored, self.options)
        if isinstance(self.config, DecoderConfig):
            setattr(self.config, DECODED_KEY, True)
        with without_weights(resolved.folder):
            self.skeleton = self._empty_model(auto_class, copy.deepcopy(self.config))
        self.modules = dict(self.skeleton.named_modules(remove_duplicate=False))

    def _empty_model(self, auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
        is_familys = family_class(self.resolved) is not None
        # For a wrapper, that Auto class has either no model or one that does not take the wrapper's config.
        is_wrapper = auto_class is transformers.AutoModelForCausalLM and config.get_text_config() is not config
        if (
            (auto_class is None or (is_wrapper and not config.is_encoder_decoder))
            and not self.remote
            and not is_familys
        ):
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
        refuse_oversized(self.resolved.folder, self.skeleton, weights.tensors)
        state = self._stand_ins(weights, dtype)
        state |= {name: one.load() for name, one in state.items() if isinstance(one, LazyTensor)}
        return self.from_pretrained(None, state_dict=state, dtype=dtype)

    def check_fit(self, weights: Weights) -> None:
        """Raises what loading would for a missing, extra or misshapen tensor, and reads none."""
        stand_ins = self._stand_ins(weights, torch.float32)
        state = {name: torch.empty(one.shape, device="meta") for name, one in stand_ins.items()}
        self.from_pretrained(None, state_dict=state, device_map="meta", use_kernels=False)

    def _stand_ins(self, weights: Weights, dtype: torch.dtype) -> dict[str, Tensor | LazyTensor]:
        """Only matrices have one."""
        described = weights.architecture
        tensors = {described.names.spelled(name) if described else name: one for name, one in weights.tensors.items()}
        state: dict[str, Tensor | LazyTensor] = {
            name: CompactWeight(stack, self.skeleton.get_parameter(name).shape, dtype)
            for name, stack in take_stacks(self.modules, tensors, described.names if described else None).items()
        }
        for name, tensor in tensors.items():
            if len(tensor.shape) != 2:
                state[name] = tensor
                continue
            shape, owner = tensor.shape, self.owner_of(name)
            if linear_shape(owner) and not tensor.is_float:
                raise CheckpointError(f"{tensor.label} is {tensor.dtype}, which its config does not account for")
            if tensor.computed and linear_shape(owner) == shape:
                shape = owner.weight.shape
            state[name] = CompactWeight(tensor, shape, dtype if tensor.computed else getattr(torch, tensor.dtype))
        return state

    def from_pretrained(self, source: Any, **more: Any) -> PreTrainedModel:
        folder, options = self.resolved.folder, {**self.options, **more}
        model = load_strictly(type(self.skeleton), folder, source, config=self.config, **options)
        if model.can_generate() and (folder / GENERATION_CONFIG).is_file() and "generation_config" not in options:
            model.generation_config = GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
        return model


def open_build(resolved: ResolvedModel, auto_class: Any = None, options: Any = None) -> tuple[Build, Weights]:
    """With the weights that are to fill it, unread."""
    if is_low_bit(resolved) and not is_packed(resolved):  # BigDL stores no shapes, so the modules have to tell them.
        build = Build(resolved, auto_class, options)
        return build, open_weights(resolved, lambda name: linear_shape(build.owner_of(name)))
    weights = open_weights(resolved)
    return Build(dataclasses.replace(resolved, config=weights.config), auto_class, options), weights

"""Loading a GGUF file, or a folder that another tool packed, with exactly the stored values."""

import dataclasses
import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.build import Build
from lmkin.modeling.devices import stays_on_cpu
from lmkin.modeling.lowbit.exact import HeldMatrix
from lmkin.modeling.lowbit.experts import LowBitExperts
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.stack import Stack
from lmkin.modeling.lowbit.weight import CompactWeight, compact_parameter, content_of
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import open_weights
from lmkin.weights.tensor import LazyTensor

logger = logging.getLogger(__name__)


def load_packed(resolved: ResolvedModel, dtype: torch.dtype | None, **options: Any) -> PreTrainedModel:
    """A GGUF file, or a folder that `is_packed` or `is_fp8`. On a GPU its weights are unpacked as they are loaded."""
    if options.pop("quantization_config", None) is not None:
        raise UsageError(
            f"{resolved.model_id or resolved.folder} is loaded as it is stored, so leave quantization_config out. To "
            "quantise it with bitsandbytes, export it to transformers first."
        )
    on_cpu = stays_on_cpu(options.get("device_map"))
    weights = open_weights(resolved, in_memory=on_cpu)
    if on_cpu:
        options.pop("device_map", None)
    build = Build(dataclasses.replace(resolved, config=weights.config), None, options)
    dtype = dtype or getattr(torch, resolved.dtype or resolved.unpacked_dtype)
    model = _with_packed_weights(build, weights, dtype) if on_cpu else _with_float_weights(build, weights, dtype)
    model.name_or_path = model.config.name_or_path = str(resolved.model_id if resolved.gguf else resolved.folder)
    return model


def _with_float_weights(build: Build, weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    if weights.stored_quant:
        logger.warning("Away from the CPU, %s is unpacked, and takes the memory of a %s model.", weights.name, dtype)
    state = {name: one.as_dtype(dtype) if one.computed else one.load() for name, one in weights.tensors.items()}
    for name, tensor in weights.tensors.items():
        if tensor.computed and isinstance(build.owner_of(name), Conv1D):
            state[name] = state[name].T.contiguous()
    return build.from_pretrained(None, state_dict=state, dtype=dtype)


def _with_packed_weights(build: Build, weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    model = build.with_stand_ins(weights, dtype)
    filled: dict[Tensor, nn.Parameter] = {}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        for name, stand_in in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(stand_in, CompactWeight):
                if stand_in not in filled:
                    filled[stand_in] = parameter = _parameter(stand_in)
                    filled[parameter] = parameter
                setattr(module, name, filled[stand_in])
        contents = [content_of(parameter) for parameter in module.parameters(recurse=False)]
        if type(module) in (nn.Linear, Conv1D) and any(isinstance(one, HeldMatrix) for one in contents):
            layer = LowBitLinear(module.weight, module.bias, transposed=isinstance(module, Conv1D))
            model.set_submodule(path, layer.eval())
        elif any(isinstance(one, Stack) for one in contents):
            model.set_submodule(path, LowBitExperts(module.gate_up_proj, module.down_proj, module).eval())
    for buffer in model.buffers():
        if isinstance(buffer, CompactWeight):
            torch.utils.swap_tensors(buffer, buffer.expanded())
    if any(isinstance(parameter, CompactWeight) for parameter in filled.values()):
        model.__class__ = _saving_floats(model.__class__)
    return model


def _parameter(stand_in: CompactWeight) -> nn.Parameter:
    tensor = content_of(stand_in)
    if isinstance(tensor, Stack) and all(part.form for part in tensor.matrices):
        return compact_parameter(tensor.mapped(HeldMatrix), stand_in.shape, stand_in.dtype)
    if not isinstance(tensor, LazyTensor):
        return nn.Parameter(stand_in.expanded(), requires_grad=stand_in.requires_grad)
    if tensor.form:
        return compact_parameter(HeldMatrix(tensor), tensor.shape, stand_in.dtype)
    return nn.Parameter(tensor.as_dtype(stand_in.dtype), requires_grad=stand_in.requires_grad)


@functools.cache
def _saving_floats(base: Any) -> Any:
    def save_pretrained(self: Any, *args: Any, state_dict: Any = None, **options: Any) -> Any:
        """Writes the float model with the same values."""
        given = state_dict or self.state_dict(keep_vars=True)
        plain = {id(one): one.expanded() for one in given.values() if isinstance(one, CompactWeight)}
        state = {name: plain.get(id(one), one).detach() for name, one in given.items()}
        for path, module in self.named_modules():
            if isinstance(module, LowBitLinear) and module.transposed and f"{path}.weight" in state:
                state[f"{path}.weight"] = state[f"{path}.weight"].T.contiguous()
        return base.save_pretrained(self, *args, state_dict=state, **options)

    # transformers and its pipelines know a model's class by its name.
    names = {key: getattr(base, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (base,), {**names, "save_pretrained": save_pretrained})

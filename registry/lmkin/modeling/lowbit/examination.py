"""A torch model's weights for the engine, after checking that running them natively would bypass nothing."""

import sys
from typing import Any

import numpy as np
import torch
from torch import nn

from lmkin.architecture import Architecture, Layer, ModuleNames
from lmkin.compat.torch import has_global_hooks, has_hooks
from lmkin.compat.transformers import attention_implementation
from lmkin.engine.adapter import AdapterWeights, TokenRows, Update
from lmkin.engine.matrix import Matrix
from lmkin.engine.network import ByRole, Parameters
from lmkin.engine.step import NotCovered
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.lowbit.experts import LowBitExperts
from lmkin.modeling.lowbit.matrix import PackedMatrix, as_float_matrix, as_floats
from lmkin.modeling.lowbit.weight import content_of

Modules = dict[str, Any]
_TRUSTED_CODE = ("torch.", "transformers.", "lmkin.")


def module_types(model: nn.Module) -> dict[str, type]:
    """What the model is made of, to be compared later with what it has become."""
    return {path: type(module) for path, module in model.named_modules() if path}


def why_foreign(model: nn.Module, architecture: Architecture) -> str | None:
    """A plugin's own `forward` may compute what its `Architecture` does not say."""
    types = {path: type(module) for path, module in model.named_modules()}
    has_own_code = not all(one.forward.__module__.startswith(_TRUSTED_CODE) for one in types.values())
    if has_own_code or not {architecture.names.head, architecture.names.embedding} <= types.keys():
        return "the model has code of its own, or other modules than its plugin describes"
    return None


def examine(model: Any, architecture: Architecture, expected: dict[str, type]) -> tuple[Modules, AdapterWeights]:
    """The model's own modules by path, and what peft's wrappers around them add."""
    if has_global_hooks():
        raise NotCovered("a global forward hook is registered")
    modules: Modules = {}
    adapter, wrapper, training = AdapterWeights(), None, model.training
    for path, module in model.named_modules():
        if not path:
            continue  # Hooks on the model itself run either way.
        if not (wrapper and path.startswith(wrapper)):
            modules[path] = module
            if type(module) is not expected.get(path):
                modules[path], wrapper = _unwrapped(path, module, adapter), path + "."
        if "forward" in vars(module) or (path in modules and type(modules[path]) is not expected.get(path)):
            raise NotCovered(f"{path} has been replaced or wrapped, as an adapter other than plain LoRA does")
        if has_hooks(module):
            raise NotCovered(f"{path} has a forward hook")
        training |= module.training
    if training:
        raise NotCovered("the model is in training mode")
    if len(modules) != len(expected):
        raise NotCovered("a module has been removed")
    # transformers reads these keys again at every pass.
    config = model.config.get_text_config()
    if (attention := attention_implementation(config)) not in ("sdpa", "eager"):
        raise NotCovered(f"the attention implementation is {attention}")
    if not getattr(config, "is_causal", True) or config.num_hidden_layers != architecture.num_layers:
        raise NotCovered("the config asks for attention in both directions, or for fewer layers")
    return modules, adapter


def _unwrapped(path: str, module: Any, adapter: AdapterWeights) -> nn.Module:
    """The module inside a wrapper whose effect the engine can have, which goes into `adapter`. Else `module`."""
    if "peft" not in sys.modules:
        return module
    from peft.tuners.lora import Linear
    from peft.utils.other import TrainableTokensWrapper

    if type(module) is Linear:
        layer, trained = module, module.lora_A
    elif type(module) is TrainableTokensWrapper:
        layer, trained = module.token_adapter, module.token_adapter.trainable_tokens_delta
    else:
        return module
    active = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in trained]
    if layer.merged or len(active) > 1:
        return module
    for name in active:
        if layer is not module:
            adapter.token_rows[path] = TokenRows(layer.token_indices[name], as_float_matrix(trained[name]))
            continue
        a, b = module.lora_A[name], module.lora_B[name]
        if name in module.lora_variant or any(type(one) is not nn.Linear or one.bias is not None for one in (a, b)):
            return module
        adapter.updates[path] = Update(as_float_matrix(a.weight), as_float_matrix(b.weight), module.scaling[name])
    return layer.base_layer


def parameters_of(modules: Modules, architecture: Architecture) -> tuple[ByRole, list[ByRole]]:
    """Of the layers outside the blocks, and of each block's. The matrices share the model's memory."""
    try:
        outer = {layer.role: _parameters(modules[layer.path], layer) for layer in architecture.outer_layers()}
        return outer, [_block(modules, architecture, index) for index in range(architecture.num_layers)]
    except (KeyError, AttributeError) as error:
        raise NotCovered(f"the model is not as its plugin describes it: it has no {error}") from None


def _block(modules: Modules, architecture: Architecture, index: int) -> ByRole:
    prefix, found = architecture.block_prefix(index), {}
    for layer in architecture.block_layers(index):
        if layer.in_mixture:
            continue
        if layer.bare:
            owner, _, name = (prefix + layer.path).rpartition(".")
            found[layer.role] = Parameters(as_floats(getattr(modules[owner], name)))
            continue
        module = modules[prefix + layer.path]
        if layer.columns and not (isinstance(module, nn.Linear) and not getattr(module, "is_exact", False)):
            raise NotCovered(f"{prefix}{layer.path} is no plain linear layer")
        found[layer.role] = _parameters(module, layer)
    return found | _mixture(modules, prefix, architecture.names) if index in architecture.mixtures else found


def _mixture(modules: Modules, prefix: str, names: ModuleNames) -> dict[str, Parameters]:
    held = ModuleNames()  # transformers renames some families' mixtures to these.
    router, experts = (
        modules.get(prefix + own) or modules[prefix + usual]
        for own, usual in ((names.router, held.router), (names.experts, held.experts))
    )
    if not isinstance(experts, LowBitExperts) or not (each := experts.matrices()):
        raise NotCovered(f"the experts of {prefix[:-1]} are in float")
    first, last = (as_floats(getattr(experts, f"{layer}_bias")) for layer in ("gate_up_proj", "down_proj"))
    if first is not None:
        first = first.reshape(len(each), -1, 2).swapaxes(1, 2) if experts.is_transposed else first
        first = np.ascontiguousarray(first).reshape(len(each), 2, -1)
    found = {"router": Parameters(_matrix(router.weight), as_floats(getattr(router, "bias", None)))}
    for number, matrices in enumerate(each):
        biases = (None,) * 3 if first is None else (*first[number], last[number])
        for role, matrix, bias in zip(("gate", "up", "down"), matrices, biases, strict=True):
            found[f"{role}.{number}"] = Parameters(matrix.tiled, bias)
    return found


def _parameters(module: Any, layer: Layer) -> Parameters:
    weight, bias = module.weight, as_floats(getattr(module, "bias", None))
    if isinstance(module, NormalizedHead):  # One in blocks is normalised already, and is of another class.
        weight = torch.nn.functional.normalize(weight.detach())
    return Parameters(_matrix(weight) if layer.columns else as_floats(weight), bias)


def _matrix(weight: torch.Tensor) -> Matrix:
    content = content_of(weight)
    return content.tiled if isinstance(content, PackedMatrix) else as_float_matrix(content)

"""Whether a plugin's `Architecture` computes what its family's own class does.

A shrunken copy of the model gets random weights, and runs both on that class and on the shared decoder. If that
lacks one of its parts, the engine takes its place.
"""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import CONFIG_MAPPING

from lmkin.architecture import NAME_KEY, Architecture, Layer
from lmkin.checkpoints.layout import weight_files
from lmkin.compat.transformers import quietly
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.errors import CheckpointError, LmkinError
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.classes import family_class, load_config, stock_class
from lmkin.modeling.config import DECODED_KEY, DecoderConfig
from lmkin.modeling.decoder import DecoderForCausalLM, unsupported
from lmkin.modeling.shrinking import shrunken_configs
from lmkin.weights.folder import open_weights

_ROWS, _TOKENS, _FARTHEST = 3, 8, 16384
# As shares of the logits' size. At far positions, the last bit of a float32 frequency shows.
_NEAR_TOLERANCE, _FAR_TOLERANCE = 1e-4, 5e-3
_HARMLESS_PARAMETERS = 2**26
_outcomes: dict[tuple[str, type | None], str | None] = {}


def why_untrusted(resolved: ResolvedModel) -> str | None:
    """Why the fast path and export cannot rely on the model's description, or `None` if they can."""
    if isinstance(resolved.description, str):
        return resolved.description
    if resolved.description_is_checked:
        return None
    if _outgrows_its_files(resolved.description, resolved.folder):  # The comparison may take the real width.
        return "its config.json describes more parameters than its weight files can hold"
    own_class = family_class(resolved)
    if own_class is None and resolved.config.get("model_type") not in CONFIG_MAPPING:
        return None  # The description is all that there is.
    if (key := (resolved.description_digest, own_class)) not in _outcomes:
        _outcomes[key] = None if _is_built_from_it(own_class, resolved) else _first_difference(resolved)
    return _outcomes[key]


def _outgrows_its_files(network: Architecture, folder: Path) -> bool:
    try:
        bits = 8 * sum(file.stat().st_size for file in weight_files(folder))
    except LmkinError:
        return False
    # The embedding and the queries are the largest matrices that shrinking may leave.
    heads = sum(one.num_heads * one.head_dim for one in network.attentions.values())
    return network.hidden_size * (network.vocab_size + heads) > max(bits, _HARMLESS_PARAMETERS)


def _is_built_from_it(own_class: Any, resolved: ResolvedModel) -> bool:
    return (
        own_class is not None
        and (own_class.__init__, own_class.forward) == (DecoderForCausalLM.__init__, DecoderForCausalLM.forward)
        and load_config(resolved).architecture == resolved.description
    )


def _first_difference(resolved: ResolvedModel) -> str | None:
    network, entry = resolved.architecture, resolved.entry
    assert network is not None
    if unsupported(network) and entry and entry.plugin.is_built_in:
        return None  # lmkin's tests compare these with their classes, and the engine may not be there to do it.
    if isinstance(text := resolved.config.get("text_config"), dict):  # The towers would only slow the comparison.
        text = text | {"model_type": load_config(resolved).get_text_config().model_type}
        inner = dataclasses.replace(resolved, config=text)
        if inner.architecture and inner.architecture.blocks == network.blocks:
            return _first_difference(inner)
    difference = None
    # A description may hold a number that is right only at the real width, so that has the last word.
    for config in shrunken_configs(resolved):
        try:
            with quietly(), torch.random.fork_rng(devices=[]), torch.no_grad():
                difference = _compare(dataclasses.replace(resolved, config=config))
        except Exception as error:  # The class may be anybody's.
            cause = error if isinstance(error, LmkinError) else repr(error)
            difference = f"cannot be compared with the model's class: {cause}"
        if difference is None:
            return None
    return f"its plugin's description {difference}"


def _compare(small: ResolvedModel) -> str | None:
    if isinstance(small.description, str):
        raise CheckpointError(small.description)
    architecture, config = dataclasses.replace(small.description, packed_bits=None), load_config(small)
    if isinstance(config, DecoderConfig):
        setattr(config, DECODED_KEY, True)
    own_class, state = family_class(small) or stock_class(config), _random_state(architecture)
    if unsupported(architecture):
        return _compare_on_engine(small, own_class, state)
    own, misfit = _filled(own_class, config, state)
    if misfit:
        return f"does not fit {own_class.__name__}: {misfit}"
    described, _ = _filled(*_shared_decoder(architecture), state)
    ids = torch.randint(architecture.vocab_size, (_ROWS, _TOKENS), generator=torch.Generator().manual_seed(0))
    stride = min(2 * architecture.max_positions, _FARTHEST) // (_TOKENS - 1)
    for step, tolerance, where in ((1, _NEAR_TOLERANCE, ""), (stride, _FAR_TOLERANCE, " at far positions")):
        positions = (torch.arange(_TOKENS) * step).expand(_ROWS, -1)
        wanted, found = (_stages(model, architecture, ids, positions) for model in (own, described))
        if not (distance := _distance(found["the logits"], wanted["the logits"])) <= tolerance:
            shared = [stage for stage in wanted if stage in found]
            first = next(stage for stage in shared if not _distance(found[stage], wanted[stage]) <= tolerance)
            return f"gives logits {100 * distance:.3g}% off those of {own_class.__name__}{where}, first in {first}"
    return None


def _compare_on_engine(small: ResolvedModel, own_class: Any, state: dict[str, Tensor]) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        save_file({name: values.clone() for name, values in state.items()}, Path(folder, "model.safetensors"))
        weights = open_weights(dataclasses.replace(small, folder=Path(folder)))
        own, misfit = _filled(
            own_class, load_config(small), {name: one.load() for name, one in weights.tensors.items()}
        )
        if misfit:
            return f"does not fit {own_class.__name__}: {misfit}"
        engine = open_stepper(weights)
        ids = torch.randint(
            engine.architecture.vocab_size, (1, _ROWS * _TOKENS), generator=torch.Generator().manual_seed(0)
        )
        (found,) = engine.step([Feed(engine.new_cache("float32"), ids[0].tolist(), ids.numel())])
        distance = _distance(torch.from_numpy(found), own(input_ids=ids, use_cache=False).logits)
    return (
        None if distance <= _NEAR_TOLERANCE else f"gives logits {100 * distance:.3g}% off those of {own_class.__name__}"
    )


def _random_state(architecture: Architecture) -> dict[str, Tensor]:
    """Sized so that a norm's epsilon and the soft caps matter. Blocks that are alike share their values."""
    generator = torch.Generator().manual_seed(0)
    spreads = {"embedding": 0.02, "head": 0.02, "final_norm": 20.0, "q": 2.0}

    def tensors(layers: list[Layer]) -> Iterator[tuple[str, Tensor]]:
        for layer in layers:
            for kind, shape in layer.shapes.items():
                values = torch.randn(shape, generator=generator)
                if len(shape) == 1:
                    values = 0.3 * values + (kind == "weight")
                elif layer.role not in ("embedding", "head"):
                    values /= math.sqrt(shape[1])
                yield layer.tensor_name(kind), values * spreads.get(layer.role, 1.0)

    one_of_each = {block: index for index, block in enumerate(architecture.blocks)}
    shared = {block: dict(tensors(architecture.block_layers(index))) for block, index in one_of_each.items()}
    state = dict(tensors(architecture.outer_layers()))
    if architecture.tied_head:
        del state[f"{architecture.names.head}.weight"]
    for index, block in enumerate(architecture.blocks):
        state |= {architecture.block_prefix(index) + name: values for name, values in shared[block].items()}
    return state


def _filled(model_class: Any, config: Any, state: dict[str, Tensor]) -> tuple[Any, str]:
    """The model, and which of its tensors the state does not fit."""
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = model_class.from_pretrained(None, config=config, state_dict=dict(state), **options)
    faults = {
        "it leaves out": report["missing_keys"],
        "the class has no": report["unexpected_keys"],
        "it gives another shape to": [name for name, *_ in report["mismatched_keys"]],
    }
    return model, "; ".join(f"{fault} {min(names)}" for fault, names in faults.items() if names)


def _shared_decoder(architecture: Architecture) -> tuple[type, DecoderConfig]:
    class Config(DecoderConfig):
        model_type = "described"
        describe: ClassVar[Any] = staticmethod(lambda name, config: architecture)

    class Described(DecoderForCausalLM):
        config_class = Config

    return Described, Config(**{NAME_KEY: "described"})


def _stages(model: Any, architecture: Architecture, ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """What each stage of the network gives, in order, as seen from the input of the layer that follows it."""
    names, modules = architecture.names, dict(model.named_modules())
    watched: dict[str, str] = {}
    for index in range(architecture.num_layers):
        within = {
            names.attention_norm: f"what block {index - 1}'s MLP adds" if index else "the embeddings (their scale)",
            names.qkv[0]: f"block {index}'s first norm",
            names.attention_out: f"block {index}'s attention (its scale, cap, window or positions)",
            names.mlp_norm: f"what block {index}'s attention adds",
            names.down: f"block {index}'s MLP (its norm or activation)",
        }
        watched |= {f"{names.blocks}.{index}.{path}": stage for path, stage in within.items()}
    watched[names.final_norm] = "what the last MLP adds"
    stages: dict[str, Tensor] = {}

    def keep(stage: str, _: Any, inputs: tuple[Tensor, ...]) -> None:
        stages.update({stage: inputs[0]} if inputs else {})

    hooks = [
        modules[path].register_forward_pre_hook(functools.partial(keep, stage))
        for path, stage in watched.items()
        if path in modules
    ]
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return stages | {"the logits": logits}


def _distance(found: Tensor, wanted: Tensor) -> float:
    """The median over tokens, since a last bit may tip a close choice between experts."""
    found, wanted = (values.reshape(_ROWS * _TOKENS, -1) for values in (found, wanted))
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())

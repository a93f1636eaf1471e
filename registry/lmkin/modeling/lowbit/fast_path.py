"""A decoder's whole forward pass in one native call. docs/fast-path.md explains it."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from lmkin.architecture import Alibi, Architecture, Rotary
from lmkin.compat.torch import has_global_hooks, has_hooks
from lmkin.engine import native
from lmkin.engine.step import NotCovered
from lmkin.modeling import positions
from lmkin.modeling.decoder import DecoderForCausalLM
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.lowbit.cache import CACHE_TYPES, PanelLayer, panel_layers
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.matrix import as_floats
from lmkin.modeling.lowbit.weight import look_up

# A long prompt goes in pieces, which bounds the scratch memory and lets Ctrl-C through.
_TOKENS_PER_CALL = 256
_TRUSTED_CODE = ("torch.", "transformers.", "lmkin.")
_FEATURES = (
    *("alibi", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length", "own_head_dim"),
    *("qkv_bias", "tied_head", "normalized_head", "packed_bits", "attention_dropout", "z_loss_weight"),
)
# What the kernels take as one argument, in their order.
_ROLE_GROUPS = ({"attention_norm"}, {"q", "k", "v"}, {"out"}, {"mlp_norm"}, {"gate", "up"}, {"down"})


def module_types(model: nn.Module) -> dict[str, type]:
    """What the model is made of, to be compared later with what it has become."""
    return {path: type(module) for path, module in model.named_modules() if path}


def has_foreign_code(model: nn.Module) -> bool:
    """Whether a plugin's own `forward` may compute what its `Architecture` does not say."""
    return not all(type(module).forward.__module__.startswith(_TRUSTED_CODE) for module in model.modules())


class FastDecoder:
    """The model's weights as the kernels see them. Making one checks that nothing would be bypassed."""

    def __init__(self, model: Any, architecture: Architecture, expected: dict[str, type]) -> None:
        self.instruction_set = native.instruction_set()
        if self.instruction_set == native.REFERENCE:
            raise NotCovered("the native kernels are not in use")
        if not model.use_fast_path or os.environ.get("LMKIN_FAST_PATH", "").strip().lower() in (
            "0",
            "off",
            "false",
            "no",
        ):
            raise NotCovered("the fast path is switched off")
        if lacking := architecture.unimplemented(_FEATURES):
            raise NotCovered(f"the kernels do not implement {lacking}")
        self._modules = modules = dict(model.named_modules())
        _check_untouched(modules, expected)
        self.architecture, self._config, names = architecture, model.config, architecture.names
        _check_config(model.config, architecture)
        self._counts_real_tokens = isinstance(model, DecoderForCausalLM)
        self._embedding = modules[names.embedding].weight
        self._dtype = self._embedding.dtype
        if self._dtype not in CACHE_TYPES:
            raise NotCovered(f"the model is in {self._dtype}")
        scheme = architecture.positions
        self._rotary = scheme if isinstance(scheme, Rotary) else None
        head = modules[names.head]
        # A head left in float runs in torch, and the kernels get one with no rows.
        packed_head = isinstance(head, LowBitLinear) and head.matrix is not None
        self._float_head = None if packed_head else nn.Sequential(modules[names.final_norm], head)
        if isinstance(head, NormalizedHead):
            head.forget_norms()
        self._vocabulary = head.out_features if packed_head else 0
        no_head = ((8, False, False), 0, architecture.hidden_size, b"", None)
        sizes = (architecture.hidden_size, architecture.num_heads, architecture.num_kv_heads, architecture.head_dim)
        slopes = torch.tensor(scheme.slopes(architecture.num_heads)) if isinstance(scheme, Alibi) else None
        try:
            self._decoder = native.kernels.new_decoder(
                (self._vocabulary, *sizes, architecture.mlp_size, self._rotary.dims if self._rotary else 0),
                bool(self._rotary and self._rotary.interleaved),
                architecture.norm_eps,
                as_floats(slopes),
                tuple(self._layer(f"{names.blocks}.{index}.") for index in range(architecture.num_layers)),
                as_floats(modules[names.final_norm].weight),
                self._matrices("", [names.head]) if packed_head else (no_head,),
            )
        except (KeyError, ValueError) as error:
            raise NotCovered(f"the model is not as its plugin describes it: {error}") from None

    def _layer(self, prefix: str) -> tuple[Any, ...]:
        layers = self.architecture.block_layers()
        groups = [[layer for layer in layers if layer.roles.keys() <= roles] for roles in _ROLE_GROUPS]
        return tuple(
            self._matrices(prefix, [layer.path for layer in group])
            if group[0].columns
            else as_floats(self._modules[prefix + group[0].path].weight)
            for group in groups
        )

    def _matrices(self, prefix: str, names: Iterable[str]) -> tuple[Any, ...]:
        matrices = []
        for name in names:
            layer = self._modules[prefix + name]
            if not isinstance(layer, LowBitLinear) or (matrix := layer.matrix) is None:
                raise NotCovered(f"{prefix}{name} is in float")
            matrices.append(matrix.for_kernels(layer.bias))
        return tuple(matrices)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: Any = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """Raises `NotCovered`, having changed nothing, for a call that it cannot answer as the model would."""
        architecture, config = self.architecture, self._config
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise NotCovered(f"the call passes {', '.join(asked)}")
        if (
            config.output_hidden_states
            or config.output_attentions
            or not (config.return_dict if return_dict is None else return_dict)
        ):
            raise NotCovered("the call asks for other outputs than the logits and the cache")
        if not (config.use_cache if use_cache is None else use_cache):
            raise NotCovered("use_cache is off")
        if (input_ids is None) == (inputs_embeds is None) or type(logits_to_keep) is not int or logits_to_keep < 0:
            raise NotCovered("the call's inputs are unusual")
        hidden = _cast(look_up(self._embedding, input_ids), self._dtype) if input_ids is not None else inputs_embeds
        if hidden is None or hidden.ndim != 3 or not hidden.numel() or hidden.shape[2] != architecture.hidden_size:
            raise NotCovered("the call's inputs are unusual")
        batch, length, _ = hidden.shape
        cache = DynamicCache(config=config) if cache is None else cache
        past = cache.get_seq_length() if isinstance(cache, DynamicCache) else 0
        if attention_mask is not None and getattr(attention_mask, "shape", None) != (batch, past + length):
            raise NotCovered("the attention mask is not one row for each sequence")
        if position_ids is not None and position_ids.shape not in ((batch, length), (1, length)):
            raise NotCovered("the positions are not one row for each sequence")
        layout = batch, architecture.num_kv_heads, architecture.head_dim, self._dtype
        if (layers := panel_layers(cache, architecture.num_layers, layout, length)) is None:
            raise NotCovered("the cache is not a plain DynamicCache of this model's shape")

        ranks = None
        if attention_mask is not None:
            real = attention_mask != 0
            counts = real.cumsum(dim=1)
            ranks = counts * real
            if position_ids is None and self._counts_real_tokens:
                position_ids = (counts[:, past:] - 1).clamp_min(0)
        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        angles, query_scales = self._rotation(position_ids.expand(batch, length), cache)

        first_kept = length - min(logits_to_keep or length, length)
        logits = self._run(layers, hidden, first_kept, angles, query_scales, ranks)
        # Its constructor inspects every field, which costs 0.2 ms once the weights have flushed the CPU's caches.
        output = CausalLMOutputWithPast.__new__(CausalLMOutputWithPast)
        output["logits"], output["cache"] = logits, cache
        return output

    def _run(
        self,
        layers: list[PanelLayer],
        embeddings: Tensor,
        first_kept: int,
        angles: Tensor | None,
        query_scales: Tensor | None,
        ranks: Tensor | None,
    ) -> Tensor:
        """Append the tokens to the cache, and return the logits of those from `first_kept` on."""
        (batch, length, _), past = embeddings.shape, layers[0].length
        buffers = tuple(buffer for layer in layers for buffer in layer.buffers or ())
        pieces, step = [], max(1, _TOKENS_PER_CALL // batch)
        for start in range(0, length, step):
            stop = min(start + step, length)
            kept = max(0, stop - max(start, first_kept))
            hidden = _columns(embeddings, start, stop).copy()
            logits = torch.empty(batch, kept, self._vocabulary, dtype=torch.float32)
            native.kernels.decode(
                self.instruction_set,
                torch.get_num_threads(),
                self._decoder,
                (batch, stop - start, past + start, layers[0].capacity, kept),
                CACHE_TYPES.index(self._dtype),
                buffers,
                hidden,
                _columns(angles, start, stop),
                _columns(query_scales, start, stop),
                _columns(ranks, 0, past + stop),
                logits.numpy(),
            )
            if kept and self._float_head is not None:
                logits = self._float_head(torch.from_numpy(hidden[:, -kept:]).to(self._dtype))
            if kept:
                pieces.append(_cast(logits, self._dtype))
        for layer in layers:
            layer.length = past + length
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)

    def _rotation(self, position_ids: Tensor, cache: DynamicCache) -> tuple[Tensor | None, Tensor | None]:
        """Each token's angles, `[batch, length, pairs]`, and what its queries are multiplied by."""
        rotary = self._rotary
        if rotary is None:
            return None, None
        angles = positions.angles(rotary, position_ids, cache, training=False)
        return angles, positions.query_scales(rotary, position_ids)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _columns(tensor: Tensor | None, start: int, stop: int) -> Any:
    if tensor is not None and stop - start < tensor.shape[1]:
        tensor = tensor[:, start:stop]
    return as_floats(tensor)


def _check_untouched(modules: dict[str, nn.Module], expected: dict[str, type]) -> None:
    if has_global_hooks():
        raise NotCovered("a global forward hook is registered")
    for path, module in modules.items():
        if not path:
            continue  # Hooks on the model itself run either way.
        if type(module) is not expected.get(path) or "forward" in vars(module):
            raise NotCovered(f"{path} has been replaced or wrapped, as an adapter does")
        if has_hooks(module):
            raise NotCovered(f"{path} has a forward hook")
    if any(module.training for module in modules.values()):
        raise NotCovered("the model is in training mode")
    if len(modules) != len(expected) + 1:
        raise NotCovered("a module has been removed")


def _check_config(config: Any, architecture: Architecture) -> None:
    """The keys that transformers reads again at every pass."""
    if config._attn_implementation not in ("sdpa", "eager"):
        raise NotCovered(f"the attention implementation is {config._attn_implementation}")
    if not getattr(config, "is_causal", True) or config.num_hidden_layers != architecture.num_layers:
        raise NotCovered("the config asks for attention in both directions, or for fewer layers")

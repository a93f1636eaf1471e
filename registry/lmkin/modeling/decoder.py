"""The shared decoder: a transformers causal language model, built from an `Architecture`."""

from typing import Any, ClassVar, Self

import torch
from torch import nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from lmkin.architecture import Alibi, Architecture, Attention, Rotary
from lmkin.compat.transformers import (
    attention_implementation,
    capture_outputs,
    choose_attention,
    deprecate_kwarg,
    merge_with_config_defaults,
    slice_logits_to_keep,
)
from lmkin.errors import PluginError, UsageError
from lmkin.modeling import positions
from lmkin.modeling.blocks import DecoderAttention, DecoderBlock, below_parent, common_parent, make_norm, place
from lmkin.modeling.config import DecoderConfig, layer_type
from lmkin.modeling.layers import NormalizedHead, OffsetRMSNorm
from lmkin.modeling.lowbit.layers import LowBitLinear

_FEATURES = (
    *("alibi", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length", "own_head_dim"),
    *("qkv_bias", "tied_head", "normalized_head", "packed_bits", "z_loss_weight"),
    *("attention_dropout", "embedding_dropout", "residual_dropout"),
    *("llama3", "yarn", "long_rope", "dynamic", "amplitude", "windows", "window_positions"),
    *("out_bias", "mlp_bias", "head_bias", "layer_norm", "offset_norms", "qk_norms", "post_norms"),
    *("grouped_qkv", "attention_scale", "attention_softcap", "activation", "ungated_mlp", "experts"),
    *("embedding_scale", "residual_scale", "logit_scale", "logit_softcap", "own_blocks"),
)
_also_past_key_values = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


class _DecoderPreTrainedModel(PreTrainedModel):
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["DecoderBlock"]
    _skip_keys_device_placement: ClassVar = ["cache"]
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _can_record_outputs: ClassVar = {"hidden_states": DecoderBlock, "attentions": DecoderAttention}
    # Older code saved its rotary frequencies, often rounded to 16 bits. They follow from the config.
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"\.inv_freq$"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, OffsetRMSNorm):
            initialization.zeros_(module.weight)
        elif not isinstance(module, LowBitLinear):
            super()._init_weights(module)


def unsupported(architecture: Architecture) -> str:
    """What the shared decoder lacks to be this network."""
    attentions = architecture.attentions.values()
    clashes = {
        "layer_norm with offset_norms": architecture.layer_norm and architecture.offset_norms,
        "normalized_head with head_bias": architecture.normalized_head and architecture.head_bias,
        "stacks of experts": architecture.mixtures and architecture.names.expert_files != "matrices",
        "windows of several sizes": len({one.window for one in attentions} - {None}) > 1,
        "alibi with windows": any(isinstance(one.positions, Alibi) and one.window for one in attentions),
    }
    return architecture.unimplemented(_FEATURES) or ", ".join(name for name, holds in clashes.items() if holds)


class Decoder(_DecoderPreTrainedModel):
    """Everything but the head. Its output is what the head takes, so it includes `Architecture.logit_scale`."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.architecture = architecture = config.architecture
        if lacking := unsupported(architecture):
            raise PluginError(f"The shared decoder does not implement {lacking}. Give this family a class of its own.")
        names, size = architecture.names, architecture.hidden_size
        blocks = (DecoderBlock(config, architecture, index) for index in range(architecture.num_layers))
        self._embedding = place(self, below_parent(names.embedding), nn.Embedding(architecture.vocab_size, size))
        self._blocks = place(self, below_parent(names.blocks), nn.ModuleList(blocks))
        self._final_norm = place(self, below_parent(names.final_norm), make_norm(architecture, size))
        self.gradient_checkpointing = False
        self.unnormalized_heads: list[NormalizedHead] = []
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        embedding: nn.Module = self._embedding(self)
        return embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        place(self, below_parent(self.architecture.names.embedding), value)

    @_also_past_key_values
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Give exactly one of input_ids and inputs_embeds.")
        if not kwargs.pop("head_follows", False) and self.unnormalized_heads:
            # TRL and others take the loss from the body's output and the head's weight, and never call the head.
            if torch.is_grad_enabled() and any(head.weight.requires_grad for head in self.unnormalized_heads):
                raise UsageError(
                    "This trainer passes the head's normalisation by, so the trained head would compute something else "
                    "when it is served. Freeze it with model.lm_head.requires_grad_(False), or use `lmkin tune`."
                )
            for head in self.unnormalized_heads:
                head.normalize_in_place()
            self.unnormalized_heads = []
        architecture = self.architecture
        hidden = self._embedding(self)(input_ids) if inputs_embeds is None else inputs_embeds
        if inputs_embeds is None and architecture.embedding_scale != 1:
            hidden = hidden * architecture.embedding_scale
        if architecture.embedding_dropout:
            hidden = nn.functional.dropout(hidden, architecture.embedding_dropout, self.training)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        past = cache.get_seq_length() if cache is not None else 0
        padding = attention_mask if isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 2 else None
        if position_ids is None:
            position_ids = _count_positions(padding, past, hidden)

        # Made for one block of each kind, before any block has added to the cache.
        mixers = architecture.attentions
        views = {
            mixer: self._view(mixer, hidden, attention_mask, padding, position_ids, cache)
            for mixer in dict.fromkeys(mixers.values())
        }
        for index, block in enumerate(self._blocks(self)):
            mask, rotation = views[mixers[index]]
            hidden = block(hidden, mask=mask, rotation=rotation, cache=cache, position_ids=position_ids, **kwargs)
        hidden = self._final_norm(self)(hidden)
        if architecture.logit_scale != 1:
            hidden = hidden * architecture.logit_scale
        return BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache)

    def _view(
        self,
        mixer: Attention,
        hidden: torch.Tensor,
        given_mask: Any,
        padding: torch.Tensor | None,
        position_ids: torch.Tensor,
        cache: Cache | None,
    ) -> tuple[torch.Tensor | None, positions.Rotation | None]:
        """What a block's queries see, and how they are turned."""
        scheme, window, attention = mixer.positions, mixer.window, attention_implementation(self.config)
        if mixer.attention_softcap and attention == "sdpa":
            raise UsageError("A model that caps its attention scores needs attn_implementation 'eager'.")
        if isinstance(given_mask, dict):  # As `generate` makes them for a static cache.
            given_mask = given_mask[layer_type(window)]
        create = create_sliding_window_causal_mask if window else create_causal_mask
        is_alibi = isinstance(scheme, Alibi)
        mask = create(self.config, hidden, given_mask, cache, position_ids, allow_is_causal_skip=not is_alibi)
        if not isinstance(scheme, Rotary):
            assert scheme is not None  # `unsupported` has refused that.
            if attention not in ("eager", "sdpa"):
                raise UsageError("A model with ALiBi needs attn_implementation 'sdpa' or 'eager'.")
            past = cache.get_seq_length() if cache is not None else 0
            return positions.alibi_mask(scheme, mixer.num_heads, mask, padding, past, hidden.dtype), None
        return mask, positions.rotation(
            scheme, mixer.head_dim, position_ids, cache, hidden.dtype, training=self.training
        )


def _count_positions(padding: torch.Tensor | None, past: int, hidden: torch.Tensor) -> torch.Tensor:
    """Positions that count real tokens, so that padding changes nothing."""
    slots = torch.arange(hidden.shape[1], device=hidden.device) + past
    return slots[None] if padding is None else (padding.long().cumsum(-1) - 1).clamp_min(0)[:, slots]


class DecoderForCausalLM(_DecoderPreTrainedModel, GenerationMixin):
    """A subclass only has to set `config_class`."""

    base_model_prefix = "model"

    def __init__(self, config: DecoderConfig) -> None:
        architecture = config.architecture
        if "attention_softcap" in architecture.features() and attention_implementation(config) in (None, "sdpa"):
            choose_attention(config, "eager")  # torch's fused attention cannot cap scores.
        super().__init__(config)
        names = architecture.names
        self.base_model_prefix = common_parent(names.embedding, names.blocks, names.final_norm)
        self.add_module(self.base_model_prefix, Decoder(config))
        head_class = NormalizedHead if architecture.normalized_head else nn.Linear
        head = head_class(architecture.hidden_size, architecture.vocab_size, bias=architecture.head_bias)
        self._head = place(self, names.head, head)
        self._tied_weights_keys = {f"{names.head}.weight": f"{names.embedding}.weight"}
        self.loss_type = "ForCausalLM"
        self.post_init()

    @property
    def architecture(self) -> Architecture:
        architecture: Architecture = self.config.architecture
        return architecture

    def get_input_embeddings(self) -> nn.Module:
        embedding: nn.Module = self.base_model.get_input_embeddings()
        return embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.set_input_embeddings(value)

    def train(self, mode: bool = True) -> Self:
        heads = [module for module in self._head(self).modules() if isinstance(module, NormalizedHead)]
        self.base_model.unnormalized_heads = [head for head in heads if mode and not head.was_normalized]
        super().train(mode)
        return self

    def get_output_embeddings(self) -> nn.Module:
        head: nn.Module = self._head(self)
        return head

    def set_output_embeddings(self, value: nn.Module) -> None:
        architecture = self.base_model.architecture
        if architecture.normalized_head and type(value) is nn.Linear:  # As resize_token_embeddings makes it.
            head = NormalizedHead(value.in_features, value.out_features, bias=False, device="meta")
            head.weight = value.weight
            value = head
        place(self, architecture.names.head, value)

    @_also_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        head, architecture = self._head(self), self.base_model.architecture
        if architecture.normalized_head and (cache is None or cache.get_seq_length() == 0):
            for module in head.modules():
                if isinstance(module, NormalizedHead):
                    module.forget_norms()
        body = self.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            head_follows=True,
            **kwargs,
        )
        logits = head(slice_logits_to_keep(body.last_hidden_state, logits_to_keep))
        if architecture.logit_softcap:
            logits = (logits / architecture.logit_softcap).tanh() * architecture.logit_softcap
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
            if architecture.z_loss_weight:
                loss = loss + architecture.z_loss_weight * logits[:, :-1].amax(-1).float().square().mean()
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states, attentions=body.attentions
        )

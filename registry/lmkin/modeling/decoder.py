"""The shared decoder: a transformers causal language model, built from an `Architecture`."""

import logging
from typing import Any, ClassVar, Self

import torch
from torch import nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from lmkin.architecture import Alibi, Architecture
from lmkin.compat.transformers import capture_outputs, deprecate_kwarg, merge_with_config_defaults, slice_logits_to_keep
from lmkin.errors import PluginError, UsageError
from lmkin.modeling import positions
from lmkin.modeling.blocks import DecoderAttention, DecoderBlock, below_parent, common_parent, place
from lmkin.modeling.config import DecoderConfig
from lmkin.modeling.layers import NormalizedHead, PackedLinear, RMSNorm

logger = logging.getLogger(__name__)

_FEATURES = (
    *("alibi", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length", "own_head_dim"),
    *("qkv_bias", "tied_head", "normalized_head", "packed_bits", "attention_dropout", "z_loss_weight"),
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
        if not isinstance(module, PackedLinear):
            super()._init_weights(module)


class Decoder(_DecoderPreTrainedModel):
    """Everything but the head."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.architecture = architecture = config.architecture
        if lacking := architecture.unimplemented(_FEATURES):
            raise PluginError(f"The shared decoder does not implement {lacking}. Give this family a class of its own.")
        names, size = architecture.names, architecture.hidden_size
        blocks = (DecoderBlock(config, architecture, index) for index in range(architecture.num_layers))
        self._embedding = place(self, below_parent(names.embedding), nn.Embedding(architecture.vocab_size, size))
        self._blocks = place(self, below_parent(names.blocks), nn.ModuleList(blocks))
        self._final_norm = place(self, below_parent(names.final_norm), RMSNorm(size, architecture.norm_eps))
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
            logger.warning(
                "The body is being trained without its normalising head, so the head's rows were normalised in place. "
                "Keep the head frozen: trained this way, it would compute something else when it is served."
            )
            for head in self.unnormalized_heads:
                head.normalize_in_place()
            self.unnormalized_heads = []
        hidden = self._embedding(self)(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        past = cache.get_seq_length() if cache is not None else 0
        padding = attention_mask if attention_mask is not None and attention_mask.ndim == 2 else None
        if position_ids is None:
            position_ids = _count_positions(padding, past, hidden)

        scheme, rotation = self.architecture.positions, None
        is_alibi = isinstance(scheme, Alibi)
        mask = create_causal_mask(
            self.config, hidden, attention_mask, cache, position_ids, allow_is_causal_skip=not is_alibi
        )
        if isinstance(scheme, Alibi):
            if self.config._attn_implementation not in ("eager", "sdpa"):
                raise UsageError("A model with ALiBi needs attn_implementation 'sdpa' or 'eager'.")
            mask = positions.alibi_mask(scheme, self.architecture.num_heads, mask, padding, past, hidden.dtype)
        else:
            rotation = positions.rotation(
                scheme, self.architecture.head_dim, position_ids, cache, hidden.dtype, training=self.training
            )

        for block in self._blocks(self):
            hidden = block(hidden, mask=mask, rotation=rotation, cache=cache, position_ids=position_ids, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self._final_norm(self)(hidden), cache=cache)


def _count_positions(padding: torch.Tensor | None, past: int, hidden: torch.Tensor) -> torch.Tensor:
    """Positions that count real tokens, so that padding changes nothing."""
    slots = torch.arange(hidden.shape[1], device=hidden.device) + past
    return slots[None] if padding is None else (padding.long().cumsum(-1) - 1).clamp_min(0)[:, slots]


class DecoderForCausalLM(_DecoderPreTrainedModel, GenerationMixin):
    """A subclass only has to set `config_class`."""

    base_model_prefix = "model"

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        architecture = config.architecture
        names = architecture.names
        self.base_model_prefix = common_parent(names.embedding, names.blocks, names.final_norm)
        self.add_module(self.base_model_prefix, Decoder(config))
        head_class = NormalizedHead if architecture.normalized_head else nn.Linear
        self._head = place(self, names.head, head_class(architecture.hidden_size, architecture.vocab_size, bias=False))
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
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
            if architecture.z_loss_weight:
                loss = loss + architecture.z_loss_weight * logits[:, :-1].amax(-1).float().square().mean()
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states, attentions=body.attentions
        )

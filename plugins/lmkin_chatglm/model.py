import re
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from lmkin.chat.vendor_calls import Exchange, Rounds, VendorCalls, as_messages, left_out
from lmkin_chatglm import chat_format
from lmkin_chatglm.network import ChatGLMConfig, GLMBlock, angles, find_prompts, layout

_FULL_WIDTH = str.maketrans(",!:;?", "，！：；？")
_BESIDE_CHINESE = re.compile(r"(?<=[\u4e00-\u9fff])[,!:;?]|[,!:;?](?=[\u4e00-\u9fff])")


class _ChatGLMPreTrainedModel(PreTrainedModel):
    config_class = ChatGLMConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _input_embed_layer = "word_embeddings"
    _no_split_modules: ClassVar = ["GLMBlock"]
    _skip_keys_device_placement: ClassVar = ["cache"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"\.inv_freq$"]


class ChatGLMModel(_ChatGLMPreTrainedModel):
    def __init__(self, config: ChatGLMConfig) -> None:
        config.check()
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GLMBlock(config, index) for index in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.post_init()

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
        """A mask or positions in the vendor's shapes are used as given. The usual ones only mark padding."""
        hidden = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("past_key_values") if cache is None else cache
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        past, (batch, length) = int(cache.get_seq_length()) if cache is not None else 0, hidden.shape[:2]
        real = torch.ones(batch, past + length, dtype=torch.bool, device=hidden.device)
        if attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask.to(real)
        prompts = cache.prompts if cache is not None and past else find_prompts(self.config, input_ids, real)
        if cache is not None:
            cache.prompts = prompts
        sees, positions = layout(prompts.to(real.device), real, length)
        if attention_mask is not None and attention_mask.ndim == 4:
            sees = ~attention_mask.bool()
        if position_ids is not None and position_ids.ndim == 3:
            positions = position_ids
        turns = angles(positions, self.config.hidden_size // self.config.num_attention_heads)

        wants_states, wants_weights = (
            getattr(self.config, key) if kwargs.get(key) is None else kwargs[key]
            for key in ("output_hidden_states", "output_attentions")
        )
        states, attentions = [], []
        for block in self.layers:
            states += [hidden] if wants_states else []
            hidden, weights = block(hidden, sees, turns, cache=cache)
            attentions += [weights] if wants_weights else []
        hidden = self.final_layernorm(hidden)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            cache=cache,
            hidden_states=(*states, hidden) if wants_states else None,
            attentions=tuple(attentions) or None,
        )


class ChatGLMForConditionalGeneration(VendorCalls, _ChatGLMPreTrainedModel, GenerationMixin):
    causal_prompt = False
    """A cache does not carry over to a longer prompt, and only what follows `<sop>` is predicted."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "transformer.word_embeddings.weight"}

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__(config)
        self.transformer = ChatGLMModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    stream_generate = left_out("stream_generate", "Use stream_chat(), or generate(..., streamer=...).")

    def chat(self, tokenizer: Any, query: str, history: Rounds | None = None, **options: Any) -> tuple[str, list[Any]]:
        reply = self.process_response(self._exchange(tokenizer, query, history, options).whole())
        return reply, [*(history or ()), (query, reply)]

    def stream_chat(
        self, tokenizer: Any, query: str, history: Rounds | None = None, **options: Any
    ) -> Iterator[tuple[str, list[Any]]]:
        replies = map(self.process_response, self._exchange(tokenizer, query, history, options).growing())
        return ((reply, [*(history or ()), (query, reply)]) for reply in replies)

    def process_response(self, response: str) -> str:
        """The tokenizer narrows punctuation, and this widens it again in Chinese text."""
        text = response.strip().replace("[[训练时间]]", "2023年")
        return _BESIDE_CHINESE.sub(lambda mark: mark[0].translate(_FULL_WIDTH), text)

    def _exchange(self, tokenizer: Any, query: str, history: Rounds | None, options: dict[str, Any]) -> Exchange:
        options = {**chat_format().sampling, "max_length": 2048, **options}
        return Exchange(self, tokenizer, as_messages(history, query), options)

    @staticmethod
    def create_masks_for_generate(attention_mask: torch.Tensor | None, **_: Any) -> torch.Tensor | None:
        """With a static cache, `generate` would make a causal mask."""
        return attention_mask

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
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        body = self.transformer(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(body.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states, attentions=body.attentions
        )

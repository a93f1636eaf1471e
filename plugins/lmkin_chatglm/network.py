"""ChatGLM-6B's layers. All before `<sop>` is a prompt that sees itself whole, and each token has two positions."""

from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from lmkin.architecture import require, size
from lmkin.errors import UsageError
from lmkin.modeling import attention_implementation

_RESIDUAL_SCALE = (2 * 28) ** 0.5  # The vendor's code keeps the 28 layers of the release, whatever the config says.
_SIZES = ("vocab_size", "hidden_size", "inner_hidden_size", "num_layers", "num_attention_heads", "max_sequence_length")


class ChatGLMConfig(PreTrainedConfig):
    model_type = "chatglm"
    tokenizer_classes: ClassVar = ("ChatGLMTokenizer",)
    auto_map: ClassVar[dict[str, str]] = {}
    attribute_map: ClassVar = {"num_hidden_layers": "num_layers", "max_position_embeddings": "max_sequence_length"}

    layernorm_epsilon: float = 1e-5
    pre_seq_len: int | None = None
    use_cache: bool = True
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)
        super().__post_init__(**kwargs)

    def check(self) -> None:
        if self.pre_seq_len:
            raise UsageError("pre_seq_len asks for P-tuning, which lmkin does not have. Tune with LoRA: `lmkin tune`.")
        require(vars(self), position_encoding_2d=True, quantization_bit=0)
        for key in (*_SIZES, "bos_token_id", "mask_token_id", "gmask_token_id"):
            size(vars(self), key)


def find_prompts(config: ChatGLMConfig, ids: torch.Tensor | None, real: torch.Tensor) -> torch.Tensor:
    """`[2, batch, 1]`: the slot of each row's first `<sop>`, and that of the mask token which its reply fills."""
    if ids is None:
        raise UsageError("ChatGLM-6B finds its prompt by input_ids. With inputs_embeds, pass the ids as well.")
    start, mask, general = (
        (ids == token) & real for token in (config.bos_token_id, config.mask_token_id, config.gmask_token_id)
    )
    mask = torch.where(general.any(-1, keepdim=True), general, mask)
    if not (start.any(-1) & mask.any(-1)).all():
        raise UsageError("Each input of ChatGLM-6B needs [gMASK] and <sop>, which its tokenizer puts after a prompt.")
    return torch.stack((start, mask)).byte().argmax(-1, keepdim=True)


def layout(prompts: torch.Tensor, real: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What the last `length` slots see, `[batch, 1, length, slots]`, and their positions `[batch, 2, length]`."""
    start, mask = prompts
    keys = torch.arange(real.shape[1], device=real.device)
    queries, counts = keys[-length:], (real.cumsum(-1) - 1).clamp_min(0)
    sees = ((keys < start)[:, None] | (keys <= queries[:, None])) & real[:, None]
    sees |= keys == queries[:, None]  # So that padding, too, has something to attend to.
    own, in_prompt = counts[:, -length:], queries < start
    first = torch.where(in_prompt, own, counts.gather(1, mask))
    second = torch.where(in_prompt, 0, own - counts.gather(1, start) + 1)
    return sees[:, None], torch.stack((first, second), dim=1)


def angles(positions: torch.Tensor, head_dim: int) -> torch.Tensor:
    """`[batch, 1, length, 2, head_dim / 4]`. The model was trained with frequencies that are rounded to float16."""
    exponents = torch.arange(0, head_dim // 2, 2, dtype=torch.float32) / (head_dim // 2)
    frequencies = (1 / 10000**exponents).half().float().to(positions.device)
    return positions.transpose(1, 2)[:, None, :, :, None] * frequencies


def _turned(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    first, second = heads.unflatten(-1, (2, 2, -1)).unbind(-2)
    cos, sin = turns.cos().to(heads.dtype), turns.sin().to(heads.dtype)
    return torch.stack((first * cos - second * sin, second * cos + first * sin), dim=-2).flatten(-3)


class SelfAttention(nn.Module):
    def __init__(self, config: ChatGLMConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(
        self, hidden: torch.Tensor, sees: torch.Tensor, turns: torch.Tensor, cache: Cache | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        heads = self.query_key_value(hidden).unflatten(-1, (self.config.num_attention_heads, 3, -1))
        query, key, value = heads.transpose(1, 2).unbind(3)
        query, key = _turned(query, turns), _turned(key, turns)
        if cache is not None:  # A static cache gives back its unused slots as well.
            key, value = (part[:, :, : sees.shape[-1]] for part in cache.update(key, value, self.layer_idx))
        if attention_implementation(self.config) == "eager":
            scores = query.float() @ key.float().transpose(-1, -2) * query.shape[-1] ** -0.5
            weights = scores.masked_fill(~sees, -torch.inf).softmax(-1).to(value.dtype)
            output = weights @ value
        else:
            output, weights = functional.scaled_dot_product_attention(query, key, value, sees), None
        return self.dense(output.transpose(1, 2).flatten(2)), weights


class GLMBlock(GradientCheckpointingLayer):
    def __init__(self, config: ChatGLMConfig, layer_idx: int) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.inner_hidden_size
        self.input_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)
        self.attention = SelfAttention(config, layer_idx)
        self.post_attention_layernorm = nn.LayerNorm(width, config.layernorm_epsilon)
        self.mlp = nn.ModuleDict({"dense_h_to_4h": nn.Linear(width, inner), "dense_4h_to_h": nn.Linear(inner, width)})

    def forward(
        self, hidden: torch.Tensor, sees: torch.Tensor, turns: torch.Tensor, cache: Cache | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The residual is the normed value, not the block's input."""
        normed = self.input_layernorm(hidden)
        attended, weights = self.attention(normed, sees, turns, cache)
        normed = self.post_attention_layernorm(attended.add(normed, alpha=_RESIDUAL_SCALE))
        inner = functional.gelu(self.mlp["dense_h_to_4h"](normed), approximate="tanh")
        return self.mlp["dense_4h_to_h"](inner).add(normed, alpha=_RESIDUAL_SCALE), weights

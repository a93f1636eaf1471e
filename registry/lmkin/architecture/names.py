"""Where a decoder's layers are in a checkpoint."""

import re
from dataclasses import dataclass
from typing import Literal

from lmkin.architecture.records import Record, optional


@dataclass(frozen=True, kw_only=True, repr=False)
class ModuleNames(Record):
    """The vendor's module paths. Those from `attention_norm` to `block_scale` are relative to one block.

    A path is used only if the architecture has that layer. The defaults are Llama's, or those of the first family
    that had the part.
    """

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer_embedding: str = optional("model.embed_tokens_per_layer")
    layer_projection: str = optional("model.per_layer_model_projection")
    layer_projection_norm: str = optional("model.per_layer_projection_norm")
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Query, key and value, or one module whose rows are all of q, then k, then v."""
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """Gate and up, or one module whose rows are all of gate, then up. In an ungated MLP, up alone."""
    down: str = "mlp.down_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    attention_post_norm: str = "post_self_attn_layernorm"
    mlp_post_norm: str = "post_mlp_layernorm"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    """Expert e's layers are stored under `{experts}.{e}.`, followed by the next two."""
    expert_gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    stacked_experts: bool = False
    """Instead, those two are paths within the block, of layers that hold every expert's rows in turn."""
    expert_files: Literal["matrices", "stacks", "transposed stacks"] = optional("matrices")
    """How float files hold the experts. Stacks are `{experts}.gate_up_proj` `[experts, out, in]`, with the gate's rows
    above the up's, and `{experts}.down_proj`. Transposed ones are `[experts, in, out]`, with gate and up alternating.
    Their biases are `gate_up_proj_bias` and `down_proj_bias`. lmkin reads both as each expert's matrices."""
    shared_gate_up: tuple[str, ...] = optional(("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"))
    shared_down: str = optional("mlp.shared_expert.down_proj")
    shared_router: str = optional("mlp.shared_expert_gate")
    shared_post_norm: str = optional("post_feedforward_layernorm_1")
    experts_norm: str = optional("pre_feedforward_layernorm_2")
    experts_post_norm: str = optional("post_feedforward_layernorm_2")
    delta_qkvz: tuple[str, ...] = optional(("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"))
    """A layer with all of q, then k, then v, and one for z. Or one layer for the four."""
    delta_ba: tuple[str, ...] = optional(("linear_attn.in_proj_b", "linear_attn.in_proj_a"))
    delta_conv: str = optional("linear_attn.conv1d")
    delta_gain: str = optional("linear_attn.norm")
    delta_out: str = optional("linear_attn.out_proj")
    conv_in: str = optional("conv.in_proj")
    conv: str = optional("conv.conv")
    conv_out: str = optional("conv.out_proj")
    layer_input_gate: str = optional("per_layer_input_gate")
    layer_input_out: str = optional("per_layer_projection")
    layer_input_norm: str = optional("post_per_layer_input_norm")
    # These are parameters by themselves, so each is the whole name of a tensor.
    sinks: str = optional("self_attn.sinks")
    delta_decay: str = optional("linear_attn.A_log")
    delta_bias: str = optional("linear_attn.dt_bias")
    choice_bias: str = optional("mlp.expert_bias")
    router_scale: str = optional("router.scale")
    expert_scales: str = optional("router.per_expert_scale")
    block_scale: str = optional("layer_scalar")

    aliases: tuple[tuple[str, str], ...] = optional(())
    """Other spellings in files: regular expressions, and what replaces each in a tensor's name."""
    unused: tuple[str, ...] = optional(())
    """Regular expressions for the starts of the names of tensors that play no part in text, such as a vision tower."""

    def spelled(self, name: str) -> str:
        """A stored tensor's name, as these names have it."""
        for pattern, replacement in self.aliases:
            name = re.sub(pattern, replacement, name)
        return name

    def steers(self, path: str) -> bool:
        """Whether the layer at this path has one of the roles in `STEERING`."""
        return path.endswith(tuple(f".{one}" for one in (self.router, self.shared_router, *self.delta_ba)))

    def is_unused(self, name: str) -> bool:
        return any(re.match(pattern, self.spelled(name)) for pattern in self.unused)

    @property
    def block_linears(self) -> tuple[str, ...]:
        """Those of a block without experts."""
        return (*self.qkv, self.attention_out, *self.gate_up, self.down)


GGUF_NAMES = ModuleNames(
    embedding="token_embd",
    blocks="blk",
    final_norm="output_norm",
    head="output",
    attention_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    attention_out="attn_output",
    mlp_norm="ffn_norm",
    gate_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
    q_norm="attn_q_norm",
    k_norm="attn_k_norm",
    attention_post_norm="post_attention_norm",
    mlp_post_norm="post_ffw_norm",
    router="ffn_gate_inp",
    expert_gate_up=("ffn_gate_exps", "ffn_up_exps"),
    expert_down="ffn_down_exps",
    stacked_experts=True,
    shared_gate_up=("ffn_gate_shexp", "ffn_up_shexp"),
    shared_down="ffn_down_shexp",
    shared_router="ffn_gate_inp_shexp",
    shared_post_norm="post_ffw_norm_1",
    experts_norm="pre_ffw_norm_2",
    experts_post_norm="post_ffw_norm_2",
    choice_bias="exp_probs_b.bias",
    router_scale="ffn_gate_inp.scale",
    expert_scales="ffn_down_exps.scale",
    delta_qkvz=("attn_qkv", "attn_gate"),
    delta_ba=("ssm_beta", "ssm_alpha"),
    delta_conv="ssm_conv1d",
    delta_decay="ssm_a",
    delta_bias="ssm_dt.bias",
    delta_gain="ssm_norm",
    delta_out="ssm_out",
    conv_in="shortconv.in_proj",
    conv="shortconv.conv",
    conv_out="shortconv.out_proj",
    layer_embedding="per_layer_token_embd",
    layer_projection="per_layer_model_proj",
    layer_projection_norm="per_layer_proj_norm",
    layer_input_gate="inp_gate",
    layer_input_out="proj",
    layer_input_norm="post_norm",
    sinks="attn_sinks.weight",
    block_scale="layer_output_scale.weight",
)

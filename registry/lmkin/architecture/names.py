"""Where a decoder's layers are in a checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """The vendor's module paths. Those from `attention_norm` on are relative to one block. The defaults are Llama's.

    A path is used only if the architecture has that layer.
    """

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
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
)

"""Where a network's tensors are in a file, and in which shapes."""

from collections.abc import Collection
from dataclasses import replace

from lmkin.architecture import GGUF_NAMES, Architecture, Attention, ModuleNames
from lmkin.hookspecs import ExportTarget

FUSED_QKV, FUSED_EXPERTS = "attn_qkv", "ffn_gate_up_exps"
CONCATENATIONS = {
    FUSED_QKV: GGUF_NAMES.qkv,
    "attn_qkv_gate": GGUF_NAMES.delta_qkvz,
    "ssm_beta_alpha": GGUF_NAMES.delta_ba,
}
"""What a converter may store, in any block, in the place of these layers: their rows, one after another."""
_GROUPED_QKVZ = "ssm_in"


def as_stored(network: Architecture, target: ExportTarget, tensors: Collection[str]) -> Architecture:
    """The network as a file with these tensors has it. Within one architecture, converters differ in what they fuse."""
    names, paths = target.names or GGUF_NAMES, {part for name in tensors for part in name.split(".")}
    gate_up = GGUF_NAMES.gate_up if GGUF_NAMES.gate_up[0] in paths else GGUF_NAMES.gate_up[1:]
    # Converters keep the keys of blocks that read another's, and the blocks that predict further tokens.
    sharing = (index for index, one in network.attentions.items() if one.keys_from is not None)
    further = {name.partition(".nextn.")[0] for name in tensors if ".nextn." in name}
    unused = [rf"{names.blocks}\.{index}\.attn_[kv][._]" for index in sharing]
    last = (f"{names.blocks}.{network.num_layers + index}" for index in range(len(further)))
    names = replace(
        names,
        qkv=GGUF_NAMES.qkv,
        gate_up=gate_up,
        expert_gate_up=(FUSED_EXPERTS,) if FUSED_EXPERTS in paths else names.expert_gate_up,
        delta_qkvz=(_GROUPED_QKVZ,) if _GROUPED_QKVZ in paths else names.delta_qkvz,
        unused=(*unused, *(rf"{block}\." for block in last)),
    )

    def paired(one: Attention) -> Attention:
        return replace(one, positions=replace(one.pairing, interleaved=target.interleaved)) if one.pairing else one

    return replace(network, names=names, offset_norms=False).with_attentions(paired)


def stored_shape(name: str, shape: tuple[int, ...], network: Architecture, names: ModuleNames) -> tuple[int, ...]:
    """The experts of a layer, which lmkin handles as one tall matrix, are a stack in the file."""
    *_, path, kind = ["", *name.split(".")]
    if path in (*names.expert_gate_up, names.expert_down) and kind in ("weight", "bias"):
        count = network.mixtures[int(name.split(".")[1])].experts.count
        return (count, shape[0] // count, *shape[1:])
    return (shape[0], shape[2]) if len(shape) == 3 else shape

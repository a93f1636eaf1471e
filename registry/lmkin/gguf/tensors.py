"""Where a network's tensors are in a file, and in which order their rows lie."""

from collections.abc import Collection
from dataclasses import replace

from lmkin.architecture import GGUF_NAMES, Architecture, Attention, ModuleNames
from lmkin.hookspecs import ExportTarget

FUSED_QKV = "attn_qkv"


def as_stored(network: Architecture, target: ExportTarget, tensors: Collection[str]) -> Architecture:
    """The network as a file with these tensors has it. Within one architecture, converters differ in what they fuse."""
    names = target.names or GGUF_NAMES
    qkv = (FUSED_QKV,) if f"{names.blocks}.0.{FUSED_QKV}.weight" in tensors else GGUF_NAMES.qkv
    has_gate = f"{names.blocks}.0.{GGUF_NAMES.gate_up[0]}.weight" in tensors
    names = replace(names, qkv=qkv, gate_up=GGUF_NAMES.gate_up if has_gate else GGUF_NAMES.gate_up[1:])

    def paired(one: Attention) -> Attention:
        return replace(one, positions=replace(one.rotary, interleaved=target.interleaved)) if one.rotary else one

    return replace(network, names=names, offset_norms=False).with_attentions(paired)


def stored_shape(name: str, shape: tuple[int, ...], network: Architecture, names: ModuleNames) -> tuple[int, ...]:
    """The experts of a layer, which lmkin handles as one tall matrix, are a stack in the file."""
    if name.split(".")[-2] in (*names.expert_gate_up, names.expert_down):
        count = network.mixtures[int(name.split(".")[1])].experts.count
        return (count, shape[0] // count, *shape[1:])
    return shape

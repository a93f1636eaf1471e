"""A decoder described as data.

A plugin answers `describe_decoder` with an `Architecture`. The shared decoder is built from it, and merging, the
engine and export read it instead of knowing any family. Nothing here imports torch.
"""

from lmkin.architecture.attention import Attention
from lmkin.architecture.configs import (
    NAME_KEY,
    full_attention,
    llama_style,
    read_rotary,
    require,
    size,
    unwrapped,
    without_rotary_keys,
    wrapped,
)
from lmkin.architecture.decoder import Architecture
from lmkin.architecture.feed_forwards import Experts, LayerInput, Mixture, Mlp
from lmkin.architecture.layers import Layer
from lmkin.architecture.names import GGUF_NAMES, ModuleNames
from lmkin.architecture.parts import Block, Mixer, Part
from lmkin.architecture.positions import Alibi, DynamicNtk, Llama3Scaling, LongRope, QueryGrowth, Rotary, Yarn
from lmkin.architecture.recurrences import GatedDelta, ShortConv

__all__ = [
    "GGUF_NAMES",
    "NAME_KEY",
    "Alibi",
    "Architecture",
    "Attention",
    "Block",
    "DynamicNtk",
    "Experts",
    "GatedDelta",
    "Layer",
    "LayerInput",
    "Llama3Scaling",
    "LongRope",
    "Mixer",
    "Mixture",
    "Mlp",
    "ModuleNames",
    "Part",
    "QueryGrowth",
    "Rotary",
    "ShortConv",
    "Yarn",
    "full_attention",
    "llama_style",
    "read_rotary",
    "require",
    "size",
    "unwrapped",
    "without_rotary_keys",
    "wrapped",
]

"""A decoder described as data.

A plugin answers `describe_decoder` with an `Architecture`. The shared decoder is built from it, and merging, the
engine and export read it instead of knowing any family. Nothing here imports torch.
"""

from lmkin.architecture.configs import NAME_KEY, llama_style, read_rotary, require, size
from lmkin.architecture.decoder import Architecture
from lmkin.architecture.layers import Layer
from lmkin.architecture.names import GGUF_NAMES, ModuleNames
from lmkin.architecture.parts import Attention, Block, Experts, Mixer, Mixture, Mlp, Part
from lmkin.architecture.positions import Alibi, DynamicNtk, Llama3Scaling, LongRope, Rotary, Yarn

__all__ = [
    "GGUF_NAMES",
    "NAME_KEY",
    "Alibi",
    "Architecture",
    "Attention",
    "Block",
    "DynamicNtk",
    "Experts",
    "Layer",
    "Llama3Scaling",
    "LongRope",
    "Mixer",
    "Mixture",
    "Mlp",
    "ModuleNames",
    "Part",
    "Rotary",
    "Yarn",
    "llama_style",
    "read_rotary",
    "require",
    "size",
]

"""Finding the tensors of a Paddle model in a base that may be Hugging Face's, and may be fused otherwise."""

from typing import NamedTuple

import torch

from lmkin.adapters.fields import is_count
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, derived

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_fused_proj": ("gate_proj", "up_proj")}
_LLAMA_LAYER = (
    *("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    *("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)
_EVERYTHING = slice(None)


class Link(NamedTuple):
    """Outputs `ours` of the Paddle tensor are outputs `theirs` of the stored one."""

    stored: str
    ours: torch.Tensor | slice = _EVERYTHING
    theirs: torch.Tensor | slice = _EVERYTHING


class View(NamedTuple):
    """One tensor of the model that was trained."""

    shape: tuple[int, ...]
    links: list[Link]
    flipped: bool
    """It is stored as `[out, in]`."""

    def gather(self, tensors: dict[str, LazyTensor], device: torch.device) -> torch.Tensor:
        whole = None
        for link in self.links:
            part = tensors[link.stored].load(device)
            part = part.T if self.flipped else part
            whole = part.new_empty(self.shape) if whole is None else whole
            whole[..., link.ours] = part[..., link.theirs].to(whole.dtype)
        assert whole is not None
        return whole

    def scatter(self, value: LazyTensor, link: Link, old: LazyTensor) -> LazyTensor:
        """The stored tensor `old`, with its share of `value` put in."""
        if not self.flipped and isinstance(link.ours, slice) and isinstance(link.theirs, slice):
            return value
        shape = old.shape
        if isinstance(link.ours, slice) and isinstance(link.theirs, slice):
            shape = value.shape[::-1]

        def compute(device: torch.device) -> torch.Tensor:
            share = value.load(device)[..., link.ours]
            if isinstance(link.theirs, slice):
                return share.T if self.flipped else share
            kept = old.floats(device)
            kept[..., link.theirs] = share.float()
            return kept

        return derived(value, compute, shape, value.computed)


class PaddleLayout:
    def __init__(self, base: Weights) -> None:
        self.base = base
        self.tied = bool(base.config.get("tie_word_embeddings"))

    def view(self, name: str) -> View | None:
        """The tensor that Paddle calls `name`, if the base has it."""
        tensors = self.base.tensors
        stored = name if self.base.is_paddle or name.startswith("lm_head.") else "model." + name.partition(".")[2]
        path, _, leaf = stored.rpartition(".")
        parent, _, layer = path.rpartition(".")
        is_embedding = "embed" in layer or (layer == "lm_head" and self.tied)
        is_vector = stored in tensors and len(tensors[stored].shape) < 2
        flipped = not self.base.is_paddle and leaf == "weight" and not is_embedding and not is_vector

        def shape_of(key: str) -> tuple[int, ...]:
            return tensors[key].shape[::-1] if flipped else tensors[key].shape

        if stored in tensors:
            # Hugging Face's own fused layers order their outputs otherwise.
            return (
                View(shape_of(stored), [Link(stored)], flipped) if self.base.is_paddle or layer not in FUSED else None
            )
        parts = [f"{parent}.{part}.{leaf}" for part in FUSED.get(layer, ())]
        if parts and all(part in tensors for part in parts):
            shape = (*shape_of(parts[0])[:-1], sum(shape_of(part)[-1] for part in parts))
            columns = self._columns(layer, shape[-1])
            if [shape_of(part) for part in parts] == [(*shape[:-1], len(ours)) for ours in columns]:
                return View(shape, [Link(part, ours) for part, ours in zip(parts, columns, strict=True)], flipped)
        for fused, members in FUSED.items():
            if self.base.is_paddle and layer in members and (whole := f"{parent}.{fused}.{leaf}") in tensors:
                theirs = self._columns(fused, shape_of(whole)[-1])[members.index(layer)]
                return View((*shape_of(whole)[:-1], len(theirs)), [Link(whole, theirs=theirs)], flipped)
        return None

    def missing(self) -> list[str]:
        """What a Paddle base with Llama's names lacks, also where every layer lacks it."""
        first = next((name for name in self.base.tensors if name.endswith(".layers.0.self_attn.o_proj.weight")), "")
        if not self.base.is_paddle or first.count(".") != 5:
            return []
        body, config = first.partition(".")[0], self.base.config
        needed = [f"{body}.embed_tokens", f"{body}.norm"]
        needed += [f"{body}.layers.0.{layer}" for layer in _LLAMA_LAYER] if body == "llama" else []
        needed += ["lm_head"] if not self.tied and "CausalLM" in str(config.get("architectures")) else []
        return [f"{path}.weight" for path in needed if self.view(f"{path}.weight") is None]

    def _columns(self, fused: str, width: int) -> list[torch.Tensor]:
        """Which outputs of a fused layer belong to each of its members."""
        if fused == "gate_up_fused_proj":
            return list(torch.arange(width).chunk(2))
        heads = self.base.config.get("num_attention_heads", 0)
        groups = self.base.config.get("num_key_value_heads") or heads
        if not (is_count(heads) and is_count(groups)) or heads % groups or width % (heads + 2 * groups):
            raise CheckpointError(f"the head counts in the config of {self.base.name} do not fit {width} qkv outputs")
        grouped = torch.arange(width).view(groups, heads // groups + 2, -1)
        return [grouped[:, :-2].flatten(), grouped[:, -2].flatten(), grouped[:, -1].flatten()]

"""An `Architecture` and its weights, checked by the kernels and ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmkin.architecture import Alibi, Architecture, Experts, Rotary
from lmkin.architecture.decoder import ACTIVATIONS
from lmkin.engine import native
from lmkin.engine.coverage import why_not_covered
from lmkin.engine.step import NotCovered

# In the orders of csrc/module.c.
_NORMS = ("attention_norm", "q_norm", "k_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")
PROJECTIONS = (("q", "k", "v"), ("out",), ("gate", "up"), ("down",))


class Part(NamedTuple):
    """A layer's parameters: a `Matrix` or a norm's float32 weight, as stored, and a float32 bias."""

    weight: Any
    bias: np.ndarray | None = None


Parts = Mapping[str, Part]
"""By role. A fused layer is under the first of its roles."""


def require_covered(architecture: Architecture) -> None:
    if native.instruction_set() == native.REFERENCE:
        raise NotCovered("the native kernels are not in use")
    if reason := why_not_covered(architecture):
        raise NotCovered(reason)


def rotaries(architecture: Architecture) -> tuple[Rotary | None, Rotary | None]:
    """The kernels' two schemes: the general one, and that of the blocks with a window."""
    general = architecture.positions
    return general if isinstance(general, Rotary) else None, architecture.window_positions


def native_network(architecture: Architecture, outer: Parts, blocks: Sequence[Parts]) -> object:
    """It shares the memory of the parts, and keeps them alive. The head must be normalised already."""
    shape, experts = architecture, architecture.experts or Experts(count=0, chosen=0)
    sizes = shape.vocab_size, shape.hidden_size, shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.mlp_size
    score_scale = shape.head_dim**-0.5 if shape.attention_scale is None else shape.attention_scale
    slopes = shape.positions.slopes(shape.num_heads) if isinstance(shape.positions, Alibi) else None
    try:
        return native.kernels.new_decoder(
            (*sizes, experts.count, experts.chosen, ACTIVATIONS.index(shape.activation)),
            (shape.grouped_qkv, not shape.ungated_mlp, experts.renormalized),
            (shape.norm_eps, score_scale, shape.attention_softcap, shape.residual_scale, shape.logit_softcap),
            [(one.dims, one.interleaved, one.amplitude) if one else (0, False, 1.0) for one in rotaries(shape)],
            slopes and np.array(slopes, np.float32),
            tuple(_layer(shape, index, block) for index, block in enumerate(blocks)),
            _norm(shape, outer["final_norm"], shape.logit_scale),
            _projection(outer, ["head"]),
        )
    except ValueError as error:
        raise NotCovered(f"the model is not as its plugin describes it: {error}") from None


def _layer(architecture: Architecture, index: int, block: Parts) -> tuple[Any, ...]:
    qkv, out, *mlp = PROJECTIONS
    suffixes = [f".{expert}" for expert in range(architecture.experts.count)] if architecture.experts else [""]
    window = architecture.window(index) or 0
    return (
        min(window, 2**26),
        int(bool(window and architecture.window_positions)),
        [_norm(architecture, block[role]) if role in block else (None, None) for role in _NORMS],
        *(_projection(block, roles) for roles in (qkv, out, ["router"])),
        tuple(tuple(_projection(block, [role + suffix for role in roles]) for roles in mlp) for suffix in suffixes),
    )


def _projection(parts: Parts, roles: Sequence[str]) -> tuple[Any, ...]:
    return tuple(parts[role].weight.for_kernels(parts[role].bias) for role in roles if role in parts)


def _norm(architecture: Architecture, norm: Part, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray | None]:
    weight, bias = norm.weight + 1 if architecture.offset_norms else norm.weight, norm.bias
    if (bias is not None) != architecture.layer_norm:
        raise ValueError("a norm is of another kind")
    return (weight, bias) if scale == 1 else (weight * scale, None if bias is None else bias * scale)

"""Rotary angles and ALiBi biases, made once for each pass and only for the positions in it."""

import math
from typing import NamedTuple

import torch
from transformers import Cache

from lmkin.architecture import Alibi, Rotary


class Rotation(NamedTuple):
    """Each `[batch, 1, length, head_dim]`. Dimensions that do not turn have a cosine of 1 and a sine of 0."""

    cos: torch.Tensor
    signed_sin: torch.Tensor
    partners: torch.Tensor | None
    """The other dimension of each one's pair, unless the partners are simply the other half."""
    query_scale: torch.Tensor | None

    def apply(self, heads: torch.Tensor) -> torch.Tensor:
        if self.partners is None:
            partners = heads.roll(heads.shape[-1] // 2, dims=-1)
        else:
            partners = heads.gather(-1, self.partners.expand(heads.shape))
        return torch.addcmul(heads * self.cos, partners, self.signed_sin)


def rotary_bases(rotary: Rotary, prompt_lengths: list[int], cache: Cache | None) -> list[float]:
    """One base, or one for each row. Cached keys were turned with the first pass's base, so the cache keeps it."""
    if cache is not None and cache.get_seq_length() > 0 and hasattr(cache, "rotary_bases"):
        return list(cache.rotary_bases)
    bases = [rotary.base_for(length) for length in prompt_lengths]
    bases = bases[:1] if len(set(bases)) == 1 else bases
    if cache is not None:
        cache.rotary_bases = bases
    return bases


def rotation(
    rotary: Rotary, head_dim: int, positions: torch.Tensor, bases: list[float], dtype: torch.dtype, *, training: bool
) -> Rotation:
    device, half = positions.device, rotary.dims // 2
    exponents = torch.arange(0, rotary.dims, 2, device=device, dtype=torch.float32) / rotary.dims
    frequencies = 1.0 / torch.tensor(bases, device=device, dtype=torch.float32)[:, None] ** exponents
    angles = (positions.float() / rotary.position_divisor)[:, None, :, None] * frequencies[:, None, None, :]
    cos, sin = angles.cos(), angles.sin()
    if rotary.interleaved:
        cos, sin = cos.repeat_interleave(2, dim=-1), torch.stack((-sin, sin), dim=-1).flatten(-2)
    else:
        cos, sin = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
    partners = None
    if rotary.interleaved or rotary.dims < head_dim:
        rest = (0, head_dim - rotary.dims)
        cos, sin = torch.nn.functional.pad(cos, rest, value=1.0), torch.nn.functional.pad(sin, rest)
        dims = torch.arange(head_dim, device=device)
        partners = dims ^ 1 if rotary.interleaved else (dims + half) % rotary.dims
    query_scale = None
    if rotary.logn_length is not None and not training:
        scale = (positions + 1).float().log() / math.log(rotary.logn_length)
        query_scale = scale.clamp_min(1.0)[:, None, :, None].to(dtype)
    return Rotation(cos.to(dtype), sin.to(dtype), partners, query_scale)


def alibi_mask(
    alibi: Alibi, num_heads: int, causal_mask: torch.Tensor, padding: torch.Tensor | None, past: int, dtype: torch.dtype
) -> torch.Tensor:
    """The causal mask `[batch, 1, queries, keys]` with each head's bias added.

    The bias comes from distances, which are small where they matter, so 16-bit floats hold it at any length.
    """
    device, (queries, keys) = causal_mask.device, causal_mask.shape[-2:]
    if padding is None:
        positions = torch.arange(keys, device=device)[None]
    else:
        positions = torch.nn.functional.pad(padding.long(), (0, keys - padding.shape[-1])).cumsum(-1)
    query_positions = positions[:, torch.arange(queries, device=device) + past]
    distances = (positions[:, None, None, :] - query_positions[:, None, :, None]).to(dtype)
    slopes = torch.tensor(alibi.slopes(num_heads), device=device, dtype=dtype)[:, None, None]
    visible = causal_mask if causal_mask.dtype == torch.bool else causal_mask == 0
    bias = distances.expand(visible.shape[0], -1, -1, -1) * slopes
    # Half the lowest value, so that adding a score cannot overflow in float16.
    return bias.masked_fill_(~visible, torch.finfo(dtype).min / 2)

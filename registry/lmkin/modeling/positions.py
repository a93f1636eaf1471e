"""Rotary angles and ALiBi biases, made once for each pass and only for the positions in it."""

import functools
import math
from typing import NamedTuple

import numpy as np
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


@functools.lru_cache(maxsize=64)
def _frequencies(rotary: Rotary, lengths: tuple[tuple[int, int], ...]) -> np.ndarray:
    return np.stack([rotary.frequencies(prompt_length, length) for prompt_length, length in lengths])[:, None, :]


def angles(rotary: Rotary, positions: torch.Tensor, cache: Cache | None, *, training: bool) -> torch.Tensor:
    """`[batch, length, pairs]`. What depends on a length takes each row's own, so that a batch changes no row."""
    prompts: tuple[int, ...] = (0,)
    if rotary.ntk_length is not None and not training:
        prompts = tuple((positions.amax(-1) + 1).tolist())
        prompts = prompts[:1] if len(set(map(rotary.base_for, prompts))) == 1 else prompts
        if cache is not None:  # Its keys were turned with the first pass's frequencies.
            prompts = getattr(cache, "prompt_lengths", prompts) if cache.get_seq_length() else prompts
            cache.prompt_lengths = prompts
    lengths = [0]
    if scaling := rotary.dynamic or rotary.long_rope:
        lengths = (positions.amax(-1) + 1).clamp_min(scaling.length).tolist()
    rows = tuple(zip(*(part.tolist() for part in np.broadcast_arrays(prompts, lengths)), strict=True))
    return positions.float()[:, :, None] * torch.from_numpy(_frequencies(rotary, rows)).to(positions.device)


def query_scales(rotary: Rotary, positions: torch.Tensor) -> torch.Tensor | None:
    if rotary.logn_length is None:
        return None
    return ((positions + 1).float().log() / math.log(rotary.logn_length)).clamp_min(1.0)


def rotation(
    rotary: Rotary, head_dim: int, positions: torch.Tensor, cache: Cache | None, dtype: torch.dtype, *, training: bool
) -> Rotation:
    device, half = positions.device, rotary.dims // 2
    turns = angles(rotary, positions, cache, training=training)[:, None]
    cos, sin = turns.cos(), turns.sin()
    if rotary.amplitude != 1:
        cos, sin = cos * rotary.amplitude, sin * rotary.amplitude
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
    scales = None if training else query_scales(rotary, positions)
    query_scale = None if scales is None else scales[:, None, :, None].to(dtype)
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

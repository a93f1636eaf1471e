"""Mixers whose state does not grow with the text.

Both have a causal convolution, with a weight `[channels, 1, taps]`. Channel c of token t becomes the sum over j of
`weight[c, 0, j] * input[t - taps + 1 + j, c]`, with zeros before the first token.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkin.architecture.layers import Layer, inputs
from lmkin.architecture.parts import Mixer
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from lmkin.architecture.decoder import Architecture


@dataclass(frozen=True, kw_only=True, repr=False)
class GatedDelta(Mixer):
    """The gated delta rule.

    The input is projected to q and k (`key_heads` of `key_dim`), v and z (`value_heads` of `value_dim`), and b and a
    (a number for each value head). All of q, then k, then v are the channels of `delta_conv`, which SiLU follows. Each
    head of q and k is then divided by `sqrt(its sum of squares + 1e-6)`, and q also by `sqrt(key_dim)`.

    Value head h uses key head `h // (value_heads / key_heads)`, and has a state S `[key_dim, value_dim]` that starts
    at zero. For each token:

        S *= exp(-exp(delta_decay[h]) * softplus(a[h] + delta_bias[h]))
        S += outer(k, sigmoid(b[h]) * (v - k @ S))
        y = delta_gain * rms_normed(q @ S) * silu(z)

    That norm has the network's epsilon. Its weight `[value_dim]` is used as stored, also with `offset_norms`. The
    heads' y go through the layer `out`.

    Where `ModuleNames.delta_qkvz` or `delta_ba` is one layer, its rows come in `key_heads` groups.
    """

    kind = "gated_delta"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise CheckpointError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly.")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_size(self, length: int) -> int:
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels

    def layers(self, network: Architecture) -> list[Layer]:
        names, hidden, heads = network.names, network.hidden_size, self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        qkv, (first, *gate) = {"q": keys, "k": keys, "v": values}, names.delta_qkvz
        apart = [Layer(first, qkv, hidden), *(Layer(path, {"z": values}, hidden) for path in gate)]
        return [
            *(apart if gate else [Layer(first, qkv | {"z": values}, hidden, groups=self.key_heads)]),
            *inputs(names.delta_ba, {"b": heads, "a": heads}, hidden, False, self.key_heads),
            Layer(names.delta_conv, {"delta_conv": self.channels}, taps=self.taps),
            network.vector("delta_decay", heads),
            network.vector("delta_bias", heads),
            Layer(names.delta_gain, {"delta_gain": self.value_dim}),
            Layer(names.delta_out, {"out": hidden}, values),
        ]


@dataclass(frozen=True, kw_only=True, repr=False)
class ShortConv(Mixer):
    """`out(conv_after * conv(conv_before * conv_input))`, with no activation.

    One layer gives the roles `conv_before`, `conv_after` and `conv_input`, in that order and `channels` of each.
    """

    kind = "short_conv"

    channels: int
    taps: int
    conv_bias: bool = False
    """The convolution and both linear layers have a bias."""

    def state_size(self, length: int) -> int:
        return (self.taps - 1) * self.channels

    def layers(self, network: Architecture) -> list[Layer]:
        names, hidden, bias = network.names, network.hidden_size, self.conv_bias
        return [
            Layer(
                names.conv_in, dict.fromkeys(("conv_before", "conv_after", "conv_input"), self.channels), hidden, bias
            ),
            Layer(names.conv, {"conv": self.channels}, bias=bias, taps=self.taps),
            Layer(names.conv_out, {"out": hidden}, self.channels, bias),
        ]

"""The decoder's layers that torch does not have."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lmkin.weights import row_scaled


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.weight * self._normed(hidden).to(hidden.dtype)

    def _normed(self, hidden: torch.Tensor) -> torch.Tensor:
        wide = hidden.float()
        return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}"


class OffsetRMSNorm(RMSNorm):
    """Multiplies by 1 + its weight, in float32, since 16 bits would lose most of a small weight in the sum."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return ((1 + self.weight.float()) * self._normed(hidden)).to(hidden.dtype)


class NormalizedHead(nn.Linear):
    """An output layer whose rows are divided by their L2 norms. The weight itself stays as it is stored."""

    was_normalized = False
    _norms: torch.Tensor | None = None

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        norms = self._norms
        if norms is None or torch.is_grad_enabled():
            # In slices, as the float32 copy of a whole 16-bit head would be gigabytes.
            rows = self.weight.split(8192)
            norms = torch.cat([torch.linalg.vector_norm(part, dim=-1, dtype=torch.float32) for part in rows])
            norms = norms.clamp_min(1e-12)
            self._norms = None if torch.is_grad_enabled() else norms
        logits = functional.linear(hidden, self.weight)
        return (logits / norms.to(logits.device)).to(logits.dtype)

    def normalize_in_place(self) -> None:
        """For code that multiplies by `weight` itself. What this layer computes stays the same."""
        for rows in self.weight.data.split(8192):
            rows.copy_(functional.normalize(rows.float()))
        self.was_normalized, self._norms = True, None

    def forget_norms(self) -> None:
        """Called at the start of each sequence: the norms cost as much as the product, so decode steps reuse them."""
        self._norms = None


def unpack(packed: torch.Tensor, scale: torch.Tensor, bits: int, dtype: torch.dtype) -> torch.Tensor:
    return row_scaled.unpack(packed, bits).to(dtype) * scale.to(dtype)[:, None]


class _PackedProduct(torch.autograd.Function):
    """Unpacks again for the backward pass, where plain autograd would keep every layer's float weight."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, packed: torch.Tensor, scale: torch.Tensor, bits: int) -> torch.Tensor:
        ctx.save_for_backward(packed, scale)
        ctx.bits = bits
        return functional.linear(hidden, unpack(packed, scale, bits, hidden.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        packed, scale = ctx.saved_tensors
        return gradients[0] @ unpack(packed, scale, ctx.bits, gradients[0].dtype), None, None, None


class PackedLinear(nn.Linear):
    """A linear layer that stays in the form that `Architecture.packed_bits` describes."""

    def __init__(self, in_features: int, out_features: int, bias: bool, bits: int) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        self.bits = bits
        packed = torch.zeros(out_features, in_features * bits // 8, dtype=torch.int8)
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.weight_scale = nn.Buffer(torch.ones(out_features))
        if bias:
            self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = _PackedProduct.apply(hidden, self.weight, self.weight_scale, self.bits)
        return product if self.bias is None else product + self.bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}"

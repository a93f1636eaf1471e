"""The decoder's layers that torch does not have."""

import torch
from torch import nn
from torch.nn import functional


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

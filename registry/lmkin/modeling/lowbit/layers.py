"""The one linear layer for quantised weights, whatever form they are held in."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmkin.errors import UsageError
from lmkin.modeling.lowbit.exact import HeldMatrix, RowScaledMatrix
from lmkin.modeling.lowbit.matrix import CompactMatrix, PackedMatrix
from lmkin.modeling.lowbit.weight import CompactWeight, content_of


class _PackedProduct(torch.autograd.Function):
    """Keeps nothing for the backward pass, which dequantises a few rows at a time."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: CompactMatrix, bias: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        return matrix.multiply(inputs, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        for_inputs = ctx.matrix.multiply_back(gradient) if ctx.needs_input_grad[0] else None
        return for_inputs, None, gradient.sum(dim=0) if ctx.needs_input_grad[2] else None


def packed_product(tokens: Tensor, matrix: CompactMatrix, bias: Tensor | None = None) -> Tensor:
    """`matrix.multiply`, with a gradient for the tokens and the bias."""
    return _PackedProduct.apply(tokens, matrix, bias) if torch.is_grad_enabled() else matrix.multiply(tokens, bias)


class LowBitLinear(nn.Linear):
    """Multiplies by packed weights. The output has the input's dtype.

    `transposed` says that the layer it replaces held its weight as `[in, out]`.
    """

    packed_bits: int | None = None

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, *, transposed: bool = False) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight, self.transposed = weight, transposed
        self.register_parameter("bias", bias)
        give_plain_state(self)

    @classmethod
    def row_scaled(cls, in_features: int, out_features: int, bias: bool, bits: int) -> Self:
        """With the plain tensors of `Architecture.packed_bits`, which transformers loads, moves and saves."""
        integers = torch.zeros(out_features, in_features * bits // 8, dtype=torch.int8)
        layer = cls(nn.Parameter(integers, False), nn.Parameter(torch.zeros(out_features)) if bias else None)
        layer.in_features, layer.packed_bits = in_features, bits
        layer.weight_scale = nn.Buffer(torch.ones(out_features))
        return layer

    @property
    def matrix(self) -> PackedMatrix | None:
        """Its blocks. None for another tool's form, and once something has written to the weight, making it float."""
        content = content_of(self.weight)
        return content if isinstance(content, PackedMatrix) else None

    @property
    def is_exact(self) -> bool:
        """Whether its weight is still as another tool packed it."""
        return bool(self.packed_bits) or isinstance(content_of(self.weight), HeldMatrix)

    def forward(self, input: Tensor) -> Tensor:
        matrix, bias = content_of(self.weight), self.bias
        if self.packed_bits:
            matrix = RowScaledMatrix(self.weight, self.get_buffer("weight_scale"), self.packed_bits, input.dtype)
        if isinstance(matrix, Tensor) or (self.weight.requires_grad and torch.is_grad_enabled()):
            return nn.functional.linear(input.to(self.weight.dtype), self.weight, bias).to(input.dtype)
        if input.shape[-1] != matrix.columns:
            raise ValueError(f"the input has {input.shape[-1]} features, but this layer takes {matrix.columns}")
        tokens = input.reshape(-1, matrix.columns)
        return packed_product(tokens, matrix, bias).view(*input.shape[:-1], matrix.rows).to(input.dtype)

    def extra_repr(self) -> str:
        held_as = self.matrix.form.name if self.matrix else self.packed_bits
        return super().extra_repr() + (f", low_bit={held_as}" if held_as else "")


def give_plain_state(module: nn.Module) -> None:
    """Make the module's state dict hold its compact weight as a plain tensor, which costs no copy and can be saved."""
    module.register_state_dict_post_hook(_to_plain_state)
    module.register_load_state_dict_pre_hook(_from_plain_state)


def _to_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    if not isinstance(state[prefix + "weight"], nn.Parameter):  # Unless keep_vars asked for the parameters.
        content = content_of(state[prefix + "weight"])
        if isinstance(content, PackedMatrix | Tensor):
            state[prefix + "weight"] = content.data


def _from_plain_state(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    given, weight = state.get(prefix + "weight"), module.weight
    if given is None or given.dtype != torch.uint8:
        return
    matrix = copy.copy(content_of(weight))
    if not isinstance(matrix, PackedMatrix) or given.shape != matrix.data.shape:
        raise UsageError(f"{prefix}weight is packed for a layer of another size or type")
    matrix.data = given.clone(memory_format=torch.contiguous_format)
    state[prefix + "weight"] = CompactWeight(matrix, weight.shape, weight.dtype)

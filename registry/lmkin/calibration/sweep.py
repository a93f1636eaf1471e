"""One forward pass that calibrates each layer at the moment when the model reaches it.

The batch holds every text twice. Its first half goes through the float weights, read from their file a few rows at a
time, and its second half through the blocks as they have just been rounded. So each layer sees both the input that
it should get and the one that it will get, and nothing needs to be known about the architecture.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmkin.calibration.fitting import Inputs, fit_matrix, float_runs, token_runs
from lmkin.calibration.running import run_to_head, watching_norms
from lmkin.calibration.survey import Survey
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.experts import LowBitExperts
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.weights.tensor import LazyTensor, peak

Sources = dict[PackedMatrix, LazyTensor]


class Sweep:
    """`sources` has every matrix's float rows. Those in `wanted` are rounded anew, and `advance` hears their sizes."""

    def __init__(
        self, sources: Sources, wanted: set[PackedMatrix], survey: Survey, advance: Callable[[int], object]
    ) -> None:
        self._sources, self._waiting, self._survey, self._advance = sources, set(wanted), survey, advance
        self._tokens, self._batch_shape = 0, (0, 0)
        self._residual: Tensor | None = None
        self._shared: tuple[Tensor, Inputs] | None = None

    def run(self, model: Any, ids: Tensor) -> Inputs:
        """Gives the head's inputs."""
        self._tokens, self._batch_shape = ids.numel(), (2 * len(ids), ids.shape[1])
        with self._standing_in(model), watching_norms(model, self._see_residual):
            hidden = run_to_head(model, ids.repeat(2, 1), self._survey.dtype)
        self._residual = self._shared = None
        inputs, head = self._inputs(hidden), model.get_output_embeddings()
        if isinstance(head, LowBitLinear) and head.matrix:
            self._calibrate(head.matrix, inputs)
        return inputs

    def multiply(self, layer: LowBitLinear, given: Tensor) -> Tensor:
        matrix, inputs = layer.matrix, self._inputs(given)
        assert matrix is not None
        is_writer = inputs.exact is not None and layer in self._survey.residual_writers
        self._calibrate(matrix, inputs, self._residual_error() if is_writer else None)
        actual, exact = inputs.actual, inputs.exact
        del inputs
        if is_writer:
            self._shared = None  # No other layer takes this input, and its statistics are large.
        out = given.new_empty(given.numel() // matrix.columns, matrix.rows)
        _packed_product(actual, matrix, layer.bias, out[len(out) - len(actual) :])
        if exact is not None:
            _float_product(exact, self._sources[matrix], layer.bias, out[: len(exact)])
        return out.view(*given.shape[:-1], matrix.rows)

    def exact_expert(self, given: Tensor, matrix: PackedMatrix) -> Tensor:
        return _float_product(given, self._sources[matrix], None, given.new_empty(len(given), matrix.rows))

    def actual_expert(self, given: Tensor, matrix: PackedMatrix) -> Tensor:
        """The two halves send an expert other tokens, so it has no exact inputs to compare its own with."""
        if self._shared is None or self._shared[0] is not given:
            self._shared = given, Inputs(given, None)
        self._calibrate(matrix, self._shared[1])
        return _packed_product(given, matrix, None, given.new_empty(len(given), matrix.rows))

    def _calibrate(self, matrix: PackedMatrix, inputs: Inputs, missing: Tensor | None = None) -> None:
        if matrix not in self._waiting:
            return
        self._waiting.remove(matrix)  # A layer that is used again keeps what it got the first time.
        if inputs.are_enough:
            if not peak(inputs.actual) < 1e15:
                raise CheckpointError(f"{self._sources[matrix].label} is given NaN or infinity: the model is damaged")
            fit_matrix(matrix, self._sources[matrix], inputs, missing)
        self._advance(matrix.rows * matrix.columns)

    def _inputs(self, given: Tensor) -> Inputs:
        if self._shared is None or self._shared[0] is not given:
            self._shared = None
            rows = given.reshape(-1, given.shape[-1])
            exact, actual = rows[: self._tokens], rows[self._tokens :]
            # An expert that is a layer of its own gets some tokens from each half, and not the same ones.
            is_paired = given.shape[:-1] == self._batch_shape or (
                len(actual) == self._tokens and _are_alike(exact, actual)
            )
            self._shared = given, Inputs(actual, exact) if is_paired else Inputs(rows, None)
        return self._shared[1]

    def _see_residual(self, residual: Tensor) -> None:
        self._residual = residual

    def _residual_error(self) -> Tensor:
        assert self._residual is not None
        exact, actual = self._residual.flatten(0, 1).chunk(2)
        # A norm comes next, so an error counts less in the few tokens that carry huge values.
        sizes = torch.linalg.vector_norm(exact, dim=1, keepdim=True, dtype=torch.float32)
        return (exact - actual).mul_((2 * sizes.median() / sizes).square().nan_to_num().clamp(max=1).to(exact.dtype))

    @contextmanager
    def _standing_in(self, model: nn.Module) -> Iterator[None]:
        modules = model.named_modules(remove_duplicate=False)
        layers = {
            path: one
            for path, one in modules
            if isinstance(one, LowBitExperts) or (isinstance(one, LowBitLinear) and one.matrix in self._sources)
        }
        try:
            for path, layer in layers.items():
                stand_in = _Layer(layer, self) if isinstance(layer, LowBitLinear) else _Experts(layer, self)
                model.set_submodule(path, stand_in)
            yield
        finally:
            for path, layer in layers.items():
                model.set_submodule(path, layer)


class _Layer(LowBitLinear):
    def __init__(self, layer: LowBitLinear, sweep: Sweep) -> None:
        super().__init__(layer.weight, layer.bias, transposed=layer.transposed)  # type: ignore[arg-type]
        self._multiply = lambda given: sweep.multiply(layer, given)

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)


class _Experts(LowBitExperts):
    def __init__(self, experts: LowBitExperts, sweep: Sweep) -> None:
        super().__init__(experts.gate_up_proj, experts.down_proj, experts)
        self._products = sweep.exact_expert, sweep.actual_expert
        self._current = self._products[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        outputs = []
        for half, product in enumerate(self._products):
            self._current = product
            given = (one.chunk(2)[half] for one in (hidden_states, top_k_index, top_k_weights))
            outputs.append(super().forward(*given))
        return torch.cat(outputs)

    def _product(self) -> tuple[Callable[[Tensor, Any], Tensor], list[Any]]:
        return self._current, self.matrices() or []


def _packed_product(inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, out: Tensor) -> Tensor:
    for tokens in token_runs(len(inputs)):
        out[tokens] = matrix.multiply(inputs[tokens], bias)
    return out


def _float_product(inputs: Tensor, rows: LazyTensor, bias: Tensor | None, out: Tensor) -> Tensor:
    for run, weights in float_runs(rows):
        narrow = weights.to(inputs.dtype), None if bias is None else bias[run].to(inputs.dtype)
        for tokens in token_runs(len(inputs)):
            out[tokens, run] = nn.functional.linear(inputs[tokens], *narrow)
    return out


def _are_alike(exact: Tensor, actual: Tensor) -> bool:
    """Whether these are the same tokens. They are not in a model that puts time before the batch."""
    step = max(1, len(exact) // 61)
    one, other = exact[::step].float(), actual[::step].float()
    return bool((one - other).norm(dim=1).median() <= 0.7 * (one - other.roll(1, 0)).norm(dim=1).median())

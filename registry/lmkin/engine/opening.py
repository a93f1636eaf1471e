"""A native decoder straight from a model's files."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lmkin.architecture import Layer
from lmkin.checkpoints.maps import SharedMaps
from lmkin.engine import native
from lmkin.engine.decoder import NativeDecoder
from lmkin.engine.mapped_rows import MappedRows
from lmkin.engine.matrix import Arena, FloatMatrix, Matrix, TiledMatrix, owned_floats, quantize, row_runs
from lmkin.engine.network import Parameters, require_covered
from lmkin.engine.step import NotCovered
from lmkin.weights.block_choice import TIED, BlockTypes
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.encoding import Weights
from lmkin.weights.roles import ByRole, DecoderWeights
from lmkin.weights.tensor import LazyTensor, joined, widened

Stored = dict[str, tuple[LazyTensor, LazyTensor | None]]
"""Each layer's weight and bias, under the first of its roles."""


def open_stepper(
    weights: Weights, low_bit: str | BlockFormat | None = None, threads: int | None = None
) -> NativeDecoder:
    """Stored blocks stay as they are. Floats stay in their file, unless `low_bit` asks to quantise the linear layers.

    Raises `NotCovered` for a model that the kernels cannot run. Its plugin's description is taken on trust.
    """
    if (architecture := weights.architecture) is None:
        raise NotCovered("no plugin describes this model as a plain decoder")
    require_covered(architecture)
    threads = threads or native.default_threads()
    types = BlockTypes(weights, block_format(low_bit) if low_bit else None)
    types.warn_of_rounding()
    by_role = DecoderWeights(weights, architecture)
    whole = {architecture.names.spelled(name): tensor for name, tensor in weights.tensors.items()}
    blocks = [
        _stored(whole, architecture.block_prefix(index), architecture.block_layers(index), block)
        for index, block in enumerate(by_role.blocks)
    ]
    outer = _stored(whole, "", architecture.outer_layers(), by_role.outer)
    embedding, head = outer["embedding"][0], outer["head"][0]
    if architecture.tied_head and _is_copy(head, embedding):
        outer["embedding"] = (embedding := head), None

    # In the order in which a step reads them.
    forms: dict[LazyTensor, BlockFormat | None] = {}
    for index, block in enumerate(blocks):
        paths = {
            layer.role: architecture.block_prefix(index) + layer.path for layer in architecture.block_layers(index)
        }
        forms |= {tensor: types.of(paths[role], tensor, role) for role, tensor in _matrices_in(block)}
    forms[head] = types.of("head", head, TIED if head is embedding else "head")
    forms.setdefault(embedding, types.of("embedding", embedding, "embedding"))
    if "layer_projection" in outer:
        projection = outer["layer_projection"][0]
        forms[projection] = types.of(architecture.names.layer_projection, projection)
    matrices: dict[LazyTensor, Matrix | MappedRows] = {}
    if "layer_embedding" in outer:
        table = outer["layer_embedding"][0]
        matrices[table] = MappedRows(table)
    matrices |= _read_matrices({tensor: form for tensor, form in forms.items() if form}, threads)
    matrices |= _map_matrices(tensor for tensor, form in forms.items() if not form)

    def loaded(layers: Stored) -> dict[str, Parameters]:
        return {
            role: Parameters(matrices.get(weight) or _vector(weight), _vector(bias) if bias else None)
            for role, (weight, bias) in layers.items()
        }

    name = types.main.name if types.main else next(iter(forms)).dtype
    return NativeDecoder(architecture, loaded(outer), [loaded(block) for block in blocks], threads, name)


def _stored(whole: ByRole, prefix: str, layers: list[Layer], by_role: ByRole) -> Stored:
    def tensor(layer: Layer, kind: str) -> LazyTensor:
        fused = len(layer.roles) > 1 and whole.get(prefix + layer.tensor_name(kind))
        return fused or joined([by_role[f"{role}.{kind}"] for role in layer.roles])

    return {layer.role: (tensor(layer, "weight"), tensor(layer, "bias") if layer.bias else None) for layer in layers}


def _is_copy(head: LazyTensor, embedding: LazyTensor) -> bool:
    """Some checkpoints store a tied head twice."""
    if head is embedding or head.computed or embedding.computed:
        return False
    return all(np.array_equal(head.narrow_array(run), embedding.narrow_array(run)) for run in row_runs(*head.shape))


def _matrices_in(layers: Stored) -> Iterator[tuple[str, LazyTensor]]:
    return ((role, weight) for role, (weight, _) in layers.items() if len(weight.shape) == 2)


def _vector(tensor: LazyTensor) -> np.ndarray:
    return widened(owned_floats(tensor))


def _map_matrices(tensors: Iterable[LazyTensor]) -> dict[LazyTensor, Matrix]:
    """In their own dtype. Only those whose rows the file does not hold as they are needed get copied."""
    maps, matrices = SharedMaps(), {}
    for tensor in tensors:
        matrices[tensor] = matrix = FloatMatrix(maps.reading(tensor.narrow_array))
        if matrix.data.flags.writeable:
            maps.drop_pages()
    return dict(matrices)


def _read_matrices(forms: dict[LazyTensor, BlockFormat], threads: int) -> dict[LazyTensor, Matrix]:
    arena = Arena(sum(TiledMatrix.size(form, *tensor.shape) for tensor, form in forms.items()))
    matrices = {
        tensor: TiledMatrix.empty(form, tensor.shape[0], tensor.shape[1], arena) for tensor, form in forms.items()
    }

    def read(tensor: LazyTensor) -> None:
        matrix = matrices[tensor]
        for run in row_runs(*tensor.shape):
            exact = tensor.exact_blocks(matrix.form, run)
            matrix.write(run, quantize(tensor.array(run), matrix.form, tensor.label) if exact is None else exact)

    pool = ThreadPoolExecutor(threads)
    try:
        # The largest first, so that no thread is left alone with the head.
        list(pool.map(read, sorted(matrices, key=lambda tensor: -matrices[tensor].data.size)))
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(matrices)

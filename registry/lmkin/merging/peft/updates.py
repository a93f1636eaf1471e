"""The arithmetic of one peft LoRA layer."""

import math

import torch

from lmkin.adapters.lora_config import LoraSettings
from lmkin.adapters.peft_adapter import LoraModule
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.misfits import Misfit, wrong_shape
from lmkin.merging.peft.skeleton import ExpertPart, Slot
from lmkin.merging.recipe import Delta, Update, principal_factors
from lmkin.weights.tensor import LazyTensor, derived


def lora_update(module: LoraModule, slot: Slot, rank: int, scale: float, config: LoraSettings) -> Update:
    """The update to the weight in `slot`, laid out as that weight is. Checks the module's tensors first."""
    prefix = "embedding_" if slot.kind == "embedding" else ""
    roles = {f"{prefix}A", f"{prefix}B"}
    roles |= {"magnitude_vector"} if config.use_dora else set()
    roles |= {"B.bias"} if config.lora_bias else set()
    for role in sorted(module.tensors.keys() - roles):
        raise Misfit(f"{module.tensors[role].label} does not belong to the layer that {config.path.name} describes")
    for role in sorted(roles - module.tensors.keys()):
        raise CheckpointError(f"the adapter lacks lora_{role} of {module.path}, which {config.path} calls for")
    first, second = module.tensors[f"{prefix}A"], module.tensors[f"{prefix}B"]

    experts = slot.shape[0] if slot.kind.endswith("experts") else 1
    matrix = slot.shape[1:] if slot.kind.endswith("experts") else slot.shape
    flipped = slot.kind in ("transposed", "embedding", "transposed experts")
    outputs, inputs, *kernel = matrix[::-1] if flipped else matrix
    wanted = [(rank * experts, inputs, *kernel), (outputs, rank * experts, *[1] * len(kernel))]
    blocks = [1, 1]
    for index, (source, shape) in enumerate(zip((first, second), wanted, strict=True)):
        if config.blocks > 1 and source.shape == (shape[0], shape[1] / config.blocks):
            blocks[index] = config.blocks
        elif source.shape != shape:
            raise _misfit(module, source, shape, first, second, rank * experts, config)
    for role in roles & {"magnitude_vector", "B.bias"}:
        if math.prod(module.tensors[role].shape) != outputs:
            raise Misfit(f"{module.tensors[role].label} must have {outputs} values, one for each output")

    def update(device: torch.device) -> Delta:
        a, b = (source.floats(device).flatten(1) for source in (first, second))
        a, b = (torch.block_diag(*m.chunk(n)) if n > 1 else m for m, n in zip((a, b), blocks, strict=True))
        if slot.kind.endswith("experts"):
            a, b = a.view(experts, rank, inputs), b.view(outputs, rank, experts).permute(2, 0, 1)
        # The scale goes on the same factor of the result either way, so that tied layers come out bit for bit alike.
        left, right = (a.mT, b.mT) if flipped else (b, a)
        return Delta(left * scale, right)

    return update


def _misfit(
    module: LoraModule,
    source: LazyTensor,
    shape: tuple[int, ...],
    a: LazyTensor,
    b: LazyTensor,
    rank: int,
    config: LoraSettings,
) -> Exception:
    if len(a.shape) > 2 and len(b.shape) > 2 and a.shape[0] != b.shape[1]:
        return UsageError(f"{module.path} is a grouped convolution, and its LoRA mixes the groups: no weight does that")
    if len(b.shape) > 1 and a.shape[:1] == b.shape[1:2] != (rank,):
        return Misfit(f"{a.label} has rank {a.shape[0]}, but r and rank_pattern in {config.path.name} give {rank}")
    return wrong_shape(source, shape)


def bias_update(bias: LazyTensor, scale: float) -> Update:
    return lambda device: Delta(bias.floats(device).flatten() * scale)


def residual(
    weight: LazyTensor, start: str, rank: int, scale: float, flipped: bool, load_dtype: str | None
) -> LazyTensor:
    """The weight that PiSSA or OLoRA left in the base when it moved a part into the adapter."""

    def compute(device: torch.device) -> torch.Tensor:
        dtype = getattr(torch, load_dtype or "float32")
        matrix = weight.load(device).to(dtype).float()
        view = matrix.T if flipped else matrix
        if start == "pissa":
            view.addmm_(*principal_factors(view, rank), alpha=-1)
        else:
            basis = torch.linalg.qr(view[:, :rank]).Q
            view.addmm_(basis, basis.T @ view, alpha=-scale)
        return matrix.to(dtype)

    return derived(weight, compute)


def expert_rows(source: LazyTensor, part: ExpertPart) -> LazyTensor:
    def compute(device: torch.device) -> torch.Tensor:
        return source.open(device)(slice(part.expert, part.expert + 1))[0, part.rows]

    return derived(source, compute, (part.rows.stop - part.rows.start, source.shape[2]), computed=False)


def expert_update(update: Update, part: ExpertPart) -> Update:
    def select(device: torch.device) -> Delta:
        left, right = update(device)
        return Delta(left[part.expert, part.rows], None if right is None else right[part.expert])

    return select


def in_window(update: Update, first_row: int, row_count: int) -> Update:
    """`update` as one to a taller matrix, in which its rows start at `first_row`."""

    def pad(device: torch.device) -> Delta:
        left, right = update(device)
        return Delta(torch.nn.functional.pad(left, (0, 0, first_row, row_count - first_row - len(left))), right)

    return pad

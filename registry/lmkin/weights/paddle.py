"""A model in Paddle's layout, whose matrices are `[in, out]`, and its weight_only_int8."""

from dataclasses import replace
from typing import Any

from lmkin.checkpoints.config_edits import Config, unquantized
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, derived


def is_paddle(checkpoint: Checkpoint, config: Config) -> bool:
    # Other tools save NumPy arrays too.
    marked = "paddlenlp_version" in config or any(name.startswith("llama.") for name in checkpoint.tensors)
    as_arrays = checkpoint.metadata.get("format") in ("np", "paddle", "pd")
    return checkpoint.files[0].suffix == ".pdparams" or (as_arrays and marked)


def decode(weights: Weights) -> Weights:
    modules = [name.removesuffix(".quant_weight") for name in weights.tensors if name.endswith(".quant_weight")]
    if not weights.is_paddle or not modules:
        return weights
    tensors, section = dict(weights.tensors), weights.config.get("quantization_config")
    algorithm = section.get("weight_quantize_algo") if isinstance(section, dict) else None
    for module in modules:
        packed, scale = tensors.pop(f"{module}.quant_weight"), tensors.pop(f"{module}.quant_scale", None)
        if algorithm not in (None, "weight_only_int8"):
            raise UsageError(f"{packed.label} is quantised with {algorithm}; only weight_only_int8 can be unpacked")
        if scale is None or packed.dtype != "int8" or len(packed.shape) != 2 or scale.shape != packed.shape[:1]:
            raise CheckpointError(f"{packed.label} is not an int8 matrix with one quant_scale for each output")
        tensors[f"{module}.weight"] = _weight_only_int8(packed, scale)
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant="int8")


def _weight_only_int8(packed: LazyTensor, scale: LazyTensor) -> LazyTensor:
    import torch

    outputs, inputs = packed.shape

    def compute(device: Any) -> torch.Tensor:
        # Flipping the top bit subtracts 128 from a byte read as unsigned.
        flat = (packed.load(device).view(torch.uint8) ^ 128).view(torch.int8).flatten()
        layouts = []
        if inputs % 64 == 0 and outputs % 2 == 0:
            tiles = flat.view(outputs // 2, inputs // 64, 2, 4, 8, 2)
            layouts.append(tiles.permute(1, 3, 5, 4, 0, 2))
        if len(flat) % 4 == 0:
            layouts.append(flat.view(-1, 2, 2).mT)
        # The file does not say for which GPU its bytes were shuffled. In the right order, every column reaches the
        # end of the range, since its scale came from its largest value.
        for layout in layouts:
            values = layout.reshape(inputs, outputs)
            peaks = torch.maximum(values.amax(0).int(), -values.amin(0).int())
            if ((peaks >= 126) | (peaks == 0)).all():
                return values * scale.floats(device)
        raise CheckpointError(f"{packed.label} is not in any byte order that Paddle's weight_only_int8 is known to use")

    return replace(derived(packed, compute, (inputs, outputs)), dtype=scale.dtype)

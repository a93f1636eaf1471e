"""peft's `layer_replication`, as a deeper base."""

import re
from dataclasses import replace

from lmkin.errors import UsageError
from lmkin.merging.completeness import LAYER_COUNT_KEYS
from lmkin.weights.encoding import Weights

MAX_LAYERS = 10_000
_LAYER = re.compile(r"((?:\w+\.)*?(?:layers|layer|h)\.)(\d+)(\..+)")


def replicate(base: Weights, spans: list[list[int]]) -> Weights:
    """`base` with the layers `range(start, end)` of each span, one span after another."""
    layers = {name: match for name in base.tensors if (match := _LAYER.fullmatch(name))}
    count = len({match[2] for match in layers.values()})
    keys = [key for key in LAYER_COUNT_KEYS if base.config.get(key) == count]
    if len({match[1] for match in layers.values()}) != 1 or not keys:
        raise UsageError(f"layer_replication cannot be merged into {base.name}: it is not a single stack of layers")
    if not all(0 <= start <= end <= count for start, end in spans):
        raise UsageError(f"wrong base: layer_replication is {spans}, and {base.name} has {count} layers")
    order = [layer for start, end in spans for layer in range(start, end)]
    if not 0 < len(order) <= MAX_LAYERS:
        raise UsageError(f"layer_replication must give between 1 and {MAX_LAYERS} layers, not {len(order)}")

    config = {**base.config, **dict.fromkeys(keys, len(order))}
    for key, value in base.config.items():
        per_layer = isinstance(value, list) and len(value) == count and "layer" in key
        if per_layer and all(item == value[0] for item in value):
            config[key] = value[:1] * len(order)
        elif per_layer or (value and key in ("scale_attn_by_inverse_layer_idx", "sliding_window_pattern")):
            raise UsageError(f"layer_replication cannot be merged into {base.name}: {key} makes its layers differ")

    tensors = {name: source for name, source in base.tensors.items() if name not in layers}
    for new, old in enumerate(order):
        tensors |= {f"{m[1]}{new}{m[3]}": base.tensors[name] for name, m in layers.items() if int(m[2]) == old}
    resolved = replace(base.resolved, config=base.resolved.config | config)  # It describes the network.
    return replace(base, resolved=resolved, tensors=tensors, config=config)

"""From a base and its adapters to one plan, from their headers alone."""

import dataclasses

from lmkin.adapters.merged import refuse_second_use
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import BaseQuantization, check_base
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.combine import Part, combine
from lmkin.merging.completeness import check_described_tensors
from lmkin.merging.inputs import WeightedAdapter, training_quantization
from lmkin.merging.paddle.adapter import PaddleAdapter
from lmkin.merging.paddle.plan import plan_paddle
from lmkin.merging.peft.model import plan_peft
from lmkin.merging.recipe import MergePlan
from lmkin.weights.encoding import Weights


def plan_merge(base: Weights, adapters: list[WeightedAdapter], base_quant: str) -> MergePlan:
    check_described_tensors(base)
    for one in adapters:
        if one.weight == 1:  # With another weight, it may well be meant to add to its own share, or take that away.
            refuse_second_use(one.adapter.folder, one.adapter.tensors, base.checkpoint)
        if one.record:
            check_base(one.record, base.checkpoint)
    quantization = BaseQuantization()
    if isinstance(adapters[0].adapter, LoraAdapter):
        quantization = training_quantization(base, adapters, base_quant)
        if quantization.method != "none" and quantization.dtype is None and base.resolved.dtype in COMPUTE_DTYPES:
            quantization = dataclasses.replace(quantization, dtype=base.resolved.dtype)
    parts = []
    for one in adapters:
        try:
            if isinstance(one.adapter, PaddleAdapter):
                plan = plan_paddle(base, one.adapter, base_quant)
            else:
                plan = plan_peft(base, one.adapter, quantization)
        except (UsageError, CheckpointError) as error:
            if len(adapters) > 1:
                error.args = (f"{one.adapter.folder}: {error}",)
            raise
        parts.append(Part(one.adapter.folder, one.weight, plan))
    if len({part.plan.base_quant for part in parts}) > 1:
        raise UsageError("these adapters were trained on bases that were quantised differently; pass --base-quant")
    plan = combine(base, parts)
    return dataclasses.replace(plan, config=plan.config | base.resolved.config_updates, quantization=quantization)

"""Working out which model a peft adapter was trained on: its class, and the config that fits the adapter."""

from collections.abc import Callable
from dataclasses import replace

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import BaseQuantization
from lmkin.architecture import ModuleNames
from lmkin.checkpoints.config_edits import with_vocabulary
from lmkin.errors import UsageError
from lmkin.merging.completeness import check_alike_layers
from lmkin.merging.misfits import Misfit
from lmkin.merging.peft.plan import PeftPlanner
from lmkin.merging.peft.replication import replicate
from lmkin.merging.peft.skeleton import Skeleton, described_skeleton, stored_skeleton
from lmkin.merging.recipe import MergePlan
from lmkin.weights.encoding import Weights
from lmkin.weights.experts import restack
from lmkin.weights.tensor import LazyTensor

CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
BIAS_SWITCHES = ("attention_bias", "mlp_bias")


def plan_peft(base: Weights, adapter: LoraAdapter, quantization: BaseQuantization) -> MergePlan:
    config = adapter.config
    if base.is_paddle:
        raise UsageError(f"{adapter.folder} is a peft adapter, and {base.name} is in Paddle's layout; use its original")
    if config.replication:
        base = replicate(base, config.replication)

    # Importing transformers takes longer than merging a small model, so the common cases do without it.
    skeleton = described_skeleton(base)
    if skeleton and config.task not in CLASSIFYING_TASKS and not config.lora_bias and not config.target_parameters:
        names = (*adapter.copies, *adapter.overwrites)
        if all(map(skeleton.locate, names)):
            return PeftPlanner(*_grown(base, adapter, skeleton), adapter, quantization).plan()

    from lmkin.merging.peft import transformers_skeleton as known

    if not known.is_known(base.config):
        from lmkin.modeling.classes import family_class

        if skeleton is None and (own_class := family_class(base.resolved)):
            skeleton = known.transformers_skeleton(base, own_class)
        if skeleton is None and not (adapter.record and adapter.record.fingerprint):  # That vouches for every tensor.
            check_alike_layers(base)
        skeleton = skeleton or stored_skeleton(base, config.fan_in_fan_out)
        return PeftPlanner(*_grown(base, adapter, skeleton), adapter, quantization).plan()

    misfits = []
    for model_class in known.candidate_classes(base.config, config.task, config.model_class):
        try:
            fitted = _fit(base, adapter, lambda edited: known.transformers_skeleton(edited, model_class))  # noqa: B023
            return PeftPlanner(*fitted, adapter, quantization).plan()
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0] if misfits else UsageError(f"transformers has no model class for {base.name}")


def _fit(base: Weights, adapter: LoraAdapter, build: Callable[[Weights], Skeleton]) -> tuple[Weights, Skeleton]:
    """Edit the config where the adapter's tensors show that the model was built with other values."""
    skeleton = build(base)
    if len(tensors := _in_stacks(base, skeleton)) < len(base.tensors):
        skeleton = build(base := replace(base, tensors=tensors))
    config = _grown(base, adapter, skeleton)[0].config
    if (labels := _label_count(base, adapter, skeleton, build)) is not None:
        names = {str(label): f"LABEL_{label}" for label in range(labels)}
        config = {**config, "id2label": names, "label2id": {name: int(label) for label, name in names.items()}}
        config |= {"num_labels": labels} if "num_labels" in config else {}

    def missing_biases(candidate: Skeleton) -> int:
        return sum(candidate.locate(f"{module.path}.bias") is None for module in adapter.modules.values())

    for switch in BIAS_SWITCHES if adapter.config.lora_bias else ():
        if missing_biases(build(replace(base, config={**base.config, switch: True}))) < missing_biases(skeleton):
            config = {**config, switch: True}
    if config == base.config:
        return base, skeleton
    base = replace(base, config=config)
    return base, build(base)


def _in_stacks(base: Weights, skeleton: Skeleton) -> dict[str, LazyTensor]:
    """A low-bit folder holds each expert's matrices by themselves, also where the class reads only stacks."""
    tensors = dict(base.tensors)
    for name, slot in skeleton.slots.items():
        if slot.kind.endswith("experts") and not (slot.stored or slot.converted):
            restack(tensors, name.rpartition(".")[0], slot.shape[0], ModuleNames(), transposed=slot.kind != "experts")
    return tensors


def _label_count(
    base: Weights, adapter: LoraAdapter, skeleton: Skeleton, build: Callable[[Weights], Skeleton]
) -> int | None:
    for name, source in adapter.copies.items():
        live = skeleton.locate(name)
        if live and live not in (skeleton.embedding, skeleton.head) and source.shape != skeleton.slots[live].shape:
            labels = source.shape[0] if source.shape else 1
            trial = {key: value for key, value in base.config.items() if key not in ("id2label", "label2id")}
            rebuilt = build(replace(base, config={**trial, "num_labels": labels}))
            if live in rebuilt.slots and rebuilt.slots[live].shape == source.shape:
                return labels
    return None


def _grown(base: Weights, adapter: LoraAdapter, skeleton: Skeleton) -> tuple[Weights, Skeleton]:
    """The base's config and the skeleton, with the vocabulary that the adapter was trained with."""
    if skeleton.embedding is None or skeleton.slots[skeleton.embedding].kind != "embedding":
        return base, skeleton
    old = skeleton.slots[skeleton.embedding].shape[0]
    tied = next((group for group in skeleton.ties if skeleton.embedding in group), [])
    names = {skeleton.embedding, skeleton.head, *tied} & {n for n, s in skeleton.slots.items() if s.shape[:1] == (old,)}
    whole = (*adapter.copies.items(), *adapter.overwrites.items())
    sizes = [source.shape[0] for name, source in whole if skeleton.locate(name) in names and source.shape]
    for module in adapter.tokens:
        if not sizes and (live := skeleton.locate(f"{module}.weight")) in names:
            ids = adapter.config.token_ids(module, str(live).removesuffix(".weight")) or [0]
            # The planner checks that the trained rows cover all that the base lacks.
            sizes += [max(ids) + 1] if old <= max(ids) < old + len(ids) else []
    if not sizes or max(sizes) == old:
        return base, skeleton
    slots = {
        name: replace(slot, shape=(max(sizes), *slot.shape[1:])) if name in names else slot
        for name, slot in skeleton.slots.items()
    }
    return replace(base, config=with_vocabulary(base.config, old, max(sizes))), replace(skeleton, slots=slots)

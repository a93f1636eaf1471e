"""From a PaddleNLP adapter to a plan, for a base in Paddle's layout or Hugging Face's."""

import logging
import re
from typing import Any

import torch

from lmkin.adapters.fields import Fields, is_count
from lmkin.checkpoints.config_edits import Config, unquantized, with_vocabulary
from lmkin.errors import UsageError
from lmkin.merging.completeness import check_alike_layers, refuse_missing
from lmkin.merging.misfits import no_place, skipped_target, wrong_shape
from lmkin.merging.paddle.adapter import PaddleAdapter
from lmkin.merging.paddle.layout import FUSED, Link, PaddleLayout, View
from lmkin.merging.paddle.rounding import PaddleQuantization, round_trip
from lmkin.merging.recipe import Delta, MergePlan, Recipe, Update, principal_factors
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, derived

ALGORITHMS = {None: "none", "nf4": "nf4", "fp4": "fp4", "weight_only_int8": "int8"}
HEAD = "lm_head.weight"

logger = logging.getLogger(__name__)


def plan_paddle(base: Weights, adapter: PaddleAdapter, base_quant: str) -> MergePlan:
    layout = PaddleLayout(base)
    check_alike_layers(base)
    refuse_missing(base, layout.missing())
    recipes = {name: Recipe.of(source) for name, source in base.tensors.items()}
    trained_config = Fields(path) if (path := adapter.folder / "config.json").is_file() else None
    quantization = _quantization(base, trained_config, base_quant)
    quantized = quantization.method != "none" or bool(base.stored_quant)
    if quantized and (adapter.pissa or adapter.mora or adapter.mixer or adapter.settings.flag("loraga")):
        raise UsageError("PaddleNLP trains only plain LoRA on a quantised base: no pissa, use_mora, loraga or mixer")
    if quantized and adapter.settings.flag("rslora"):
        logger.info("PaddleNLP ignores rslora on a quantised base, so the scale is lora_alpha / r")

    def locate(name: str, label: str) -> View:
        if (view := layout.view(name)) is None:
            raise no_place(label, base)
        return view

    def put(view: View, value: LazyTensor, trained: bool) -> None:
        for link in view.links:
            recipe = recipes[link.stored]
            recipe.replaces = (recipe.replaces or recipe.source) if trained else None
            recipe.source = view.scatter(value, link, recipe.source)

    linears = _trained_linears(base, adapter, trained_config)
    for name in linears if quantization.method != "none" and not base.stored_quant else ():
        if not any(pattern.fullmatch(name.removesuffix(".weight")) for pattern in quantization.ignored):
            view = locate(name, name)
            put(view, _round_trip(base, view, quantization), trained=False)

    for name, source in _with_tied_twins(adapter, layout).items():
        view = locate(name, source.label)
        free_axis = _vocabulary_axis(name, layout)
        fixed = [[size for axis, size in enumerate(shape) if axis != free_axis] for shape in (source.shape, view.shape)]
        if fixed[0] != fixed[1] or len(source.shape) != len(view.shape) or not source.is_float:
            raise wrong_shape(source, view.shape)
        put(view, source, trained=True)

    for module, tensors in adapter.modules.items():
        label = next(iter(tensors.values())).label
        view = locate(f"{module}.weight", label)
        if len(view.shape) != 2 or _vocabulary_axis(f"{module}.weight", layout) == 0:
            raise UsageError(f"{label} cannot be merged: {module} is not a linear layer of its own")
        updates = [adapter.update(module, view.shape[0], view.shape[1], quantized)]
        # A saved weight is the residual already.
        if adapter.pissa and f"{module}.weight" not in adapter.replacements:
            updates.append(_without_principal_part(base, view, adapter.rank))
        for link in view.links:
            recipe = recipes[link.stored]
            recipe.updates += [_linked(update, view, link, recipe.source.shape) for update in updates]
            recipe.whole |= adapter.pissa or adapter.mora

    kinds = {re.sub(r"\d+", "", module) for module in adapter.modules}
    for module in (name.removesuffix(".weight") for name in linears):
        if adapter.is_target(module) and module not in adapter.modules and re.sub(r"\d+", "", module) in kinds:
            raise skipped_target(adapter.settings.path, module, base)
    config, vocabulary = _fit_vocabulary(base, recipes, layout)
    method = "none" if base.stored_quant else quantization.method
    return MergePlan(recipes, unquantized(config) if quantized else config, method, vocabulary=vocabulary)


def _quantization(base: Weights, trained_config: Fields | None, asked: str) -> PaddleQuantization:
    sections = [c.get("quantization_config") for c in (trained_config.fields if trained_config else {}, base.config)]
    section = next((s for s in sections if isinstance(s, dict) and s.get("weight_quantize_algo") is not None), {})
    algorithm = section.get("weight_quantize_algo")
    if asked == "auto" and not (isinstance(algorithm, str | None) and algorithm in ALGORITHMS):
        raise UsageError(f"weight_quantize_algo {algorithm} cannot be merged; nf4, fp4 and weight_only_int8 can")
    method = ALGORITHMS[algorithm] if asked == "auto" else asked
    if base.stored_quant and method not in ("none", base.stored_quant):
        raise UsageError(f"{base.name} is stored as {base.stored_quant}, but the adapter was trained on {method}")
    if not section:
        return PaddleQuantization(method)

    def size(key: str, default: int) -> int:
        value: Any = section.get(f"qlora_{key}", section.get(key, default))
        if not is_count(value) or value > 2**20:
            raise UsageError(f"{key} in quantization_config must be a positive integer, not {value!r}")
        return int(value)

    try:
        ignored = tuple(re.compile(pattern) for pattern in section.get("ignore_modules") or ())
    except (re.error, TypeError) as error:
        raise UsageError(f"ignore_modules in quantization_config must list regular expressions: {error}") from None
    return PaddleQuantization(
        method,
        size("weight_blocksize", 64),
        bool(section.get("qlora_weight_double_quant", section.get("weight_double_quant"))),
        size("weight_double_quant_block_size", 256),
        ignored,
    )


def _trained_linears(base: Weights, adapter: PaddleAdapter, trained_config: Fields | None) -> list[str]:
    """Paddle's names for the decoder's linear weights, fused as they were in training."""
    adapted = {module.rpartition(".")[2] for module in adapter.modules}
    flags = trained_config.fields if trained_config else {}
    prefix = next((name.partition(".")[0] for name in adapter.modules if not name.startswith("lm_head")), "llama")
    names: dict[str, None] = {}
    for name, source in base.tensors.items():
        if len(source.shape) != 2 or not re.search(r"\.\d+\..*\.weight$", name):
            continue
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        parent = parent if base.is_paddle else f"{prefix}.{parent.partition('.')[2]}"
        layers: tuple[str, ...] = (layer,)
        for (fused, members), flag in zip(FUSED.items(), ("fuse_attention_qkv", "fuse_attention_ffn"), strict=True):
            if layer in (fused, *members):
                # The adapter's names tell best, then the config saved with it, then the base.
                known = fused in adapted if adapted & {fused, *members} else flags.get(flag, layer == fused)
                layers = (fused,) if known else members
        names |= dict.fromkeys(f"{parent}.{found}.weight" for found in layers)
    return list(names)


def _round_trip(base: Weights, view: View, quantization: PaddleQuantization) -> LazyTensor:
    first = base.tensors[view.links[0].stored]
    return derived(first, lambda device: round_trip(view.gather(base.tensors, device), quantization), view.shape)


def _without_principal_part(base: Weights, view: View, rank: int) -> Update:
    # The stored parts of a fused layer all ask for the same factors, which are small and slow to find.
    known: list[Delta] = []

    def update(device: torch.device) -> Delta:
        if not known:
            left, right = principal_factors(view.gather(base.tensors, device).float(), rank)
            known.append(Delta(-left, right))
        return known[0]

    return update


def _linked(update: Update, view: View, link: Link, stored_shape: tuple[int, ...]) -> Update:
    """The share of an update that falls on one stored tensor, laid out as that tensor is."""

    def share(device: torch.device) -> Delta:
        by_output = update(device).transposed().select(link.ours)
        if not isinstance(link.theirs, slice):
            spread = by_output.left.new_zeros(stored_shape[1], by_output.left.shape[1])
            spread[link.theirs] = by_output.left
            by_output = by_output._replace(left=spread)
        return by_output if view.flipped else by_output.transposed()

    return share


def _vocabulary_axis(name: str, layout: PaddleLayout) -> int | None:
    if name.endswith("embed_tokens.weight") or (name == HEAD and layout.tied):
        return 0
    return 1 if name == HEAD else None


def _with_tied_twins(adapter: PaddleAdapter, layout: PaddleLayout) -> dict[str, LazyTensor]:
    """The adapter's whole tensors. A tied embedding and head are one, whichever of them was saved."""
    replacements = dict(adapter.replacements)
    shared = [name for name in replacements if _vocabulary_axis(name, layout) == 0]
    if layout.tied and shared:
        source = replacements[shared[0]]
        replacements = {name: found for name, found in replacements.items() if name not in shared}
        twins = (name for name in layout.base.tensors if _vocabulary_axis(name, layout) == 0)
        replacements |= dict.fromkeys(twins, source)
    return replacements


def _fit_vocabulary(base: Weights, recipes: dict[str, Recipe], layout: PaddleLayout) -> tuple[Config, int | None]:
    sizes = {}
    for name, recipe in recipes.items():
        if (axis := _vocabulary_axis(name, layout)) is not None:
            axis *= base.is_paddle
            sizes[name] = base.tensors[name].shape[axis], recipe.source.shape[axis]
    if all(old == new for old, new in sizes.values()):
        return base.config, max((new for _, new in sizes.values()), default=None)
    if len(set(sizes.values())) > 1:
        raise UsageError(
            f"the adapter changes the size of the vocabulary, but does not hold both {' and '.join(sizes)}"
        )
    old, new = next(iter(sizes.values()))
    return with_vocabulary(base.config, old, new), new

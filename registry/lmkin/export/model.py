"""The model being exported, with everything that both formats need from it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedTokenizerBase

from lmkin.architecture import Architecture, ModuleNames
from lmkin.checkpoints.reader import row_chunks
from lmkin.checkpoints.side_files import as_chat_template, named_templates
from lmkin.errors import CheckpointError, UsageError
from lmkin.export.targets import choose_target, is_stock, own_target
from lmkin.hookspecs import ExportMapping, ExportTarget
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.description_check import why_untrusted
from lmkin.text.encoding import control_ids, reply_format
from lmkin.text.loading import fits_rows, load_tokenizer
from lmkin.text.profile import as_ids, chat_profile
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import open_weights
from lmkin.weights.roles import DecoderWeights
from lmkin.weights.tensor import LazyTensor, Rows

logger = logging.getLogger(__name__)

_CHUNK_ELEMENTS = 2**22
# What stock tools understand of a generation config. The rest is for the vendors' own chat().
_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class ExportedModel:
    resolved: ResolvedModel
    architecture: Architecture
    mapping: ExportMapping
    target: ExportTarget
    stored: Weights
    weights: DecoderWeights
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    """The one that usually ends a reply comes first."""
    sampling: dict[str, Any]
    as_itself: bool = False
    """The target is the model's own class, so its config and tensors stay as they are."""

    @property
    def name(self) -> str:
        return _name(self.resolved)

    def tensors(self, usual_names: ModuleNames) -> dict[str, LazyTensor]:
        target = self.target
        if self.as_itself:
            return self.weights.stored
        return self.weights.arranged(
            target.names or usual_names, interleaved=target.interleaved, separate_head=target.separate_head
        )

    def context_length(self) -> int:
        """How far the target computes the same as the model."""
        length = self.architecture.max_positions
        limits: list[tuple[int | None, str]] = []
        for rotary in self.architecture.rotaries:
            rescales = "the training length of {}. Beyond it the model rescales its attention (dynamic NTK or log-n)"
            limits += [(rotary.ntk_length, rescales), (rotary.logn_length, rescales)]
            if rotary.dynamic and not self.target.computes("dynamic"):
                limits.append((rotary.dynamic.length, rescales))
        if not self.target.computes("windows"):
            forgets = "the sliding window of {}. Beyond it the model stops attending to the oldest tokens"
            windows = (attention.window for attention in self.architecture.attentions.values())
            limits += [(window, forgets) for window in windows if window and window < length]
        if caps := [(limit, cause) for limit, cause in limits if limit is not None]:
            limit, cause = min(caps)
            length = min(length, limit)
            logger.warning(
                "The export is capped at %d tokens, %s, which other tools do not.", length, cause.format(self.name)
            )
        return length


def open_model(resolved: ResolvedModel, to: str) -> ExportedModel:
    mapping = (resolved.entry and resolved.entry.ask("export_mapping")) or ExportMapping()
    if mapping.refusal:
        raise UsageError(f"{resolved.model_type} cannot be exported: {mapping.refusal}")
    architecture, doubt = resolved.architecture, why_untrusted(resolved)
    if architecture is None or doubt:
        raise UsageError(
            f"{resolved.model_id or resolved.folder} cannot be exported: {doubt}. If transformers knows the model, its "
            "float folder already is a stock one, which llama.cpp's own converter takes."
        )
    has_class = resolved.config.get("model_type") in CONFIG_MAPPING
    as_itself = to == "transformers" and has_class and (resolved.entry is None or is_stock(resolved.entry))
    target = None if as_itself else choose_target(architecture, mapping, to, _name(resolved))
    stored = open_weights(resolved)
    target = target or own_target(architecture, stored.config)
    weights, tokenizer = DecoderWeights(stored, architecture), load_tokenizer(resolved)
    if "tied_head" in target.needs and not weights.tied:
        weights.tied = _same_values(weights.outer["embedding.weight"], weights.outer["head.weight"])
        if not weights.tied:
            raise UsageError(f"{target.name} cannot hold a head that differs from the embedding, as this one does.")
    _check_rows(tokenizer, architecture.vocab_size)
    profile = chat_profile(resolved, tokenizer)
    stop_ids = profile.stop_ids
    if tokenizer.chat_template:
        templates = named_templates(tokenizer.chat_template)
        for old, new in mapping.template_edits.items():
            templates = {name: template.replace(old, new) for name, template in templates.items()}
        tokenizer.chat_template = as_chat_template(templates)
        ends = control_ids(tokenizer, reply_format(tokenizer, with_tools=True).ends)
        stop_ids = as_ids(stop_ids, list(ends.values()))
    sampling = {key: profile.settings[key] for key in _GENERATION_KEYS if profile.settings.get(key) is not None}
    return ExportedModel(
        resolved, architecture, mapping, target, stored, weights, tokenizer, stop_ids, sampling, as_itself
    )


def _name(resolved: ResolvedModel) -> str:
    return str(resolved.model_type or resolved.config.get("model_type"))


def _check_rows(tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    if not fits_rows(tokenizer, rows):
        raise UsageError(
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows} rows. After add_tokens, call "
            "resize_token_embeddings before you save the model."
        )
    if tokenizer.pad_token_id >= rows:
        tokenizer.pad_token = tokenizer.eos_token


def _same_values(first: LazyTensor, second: LazyTensor) -> bool:
    return all(map(torch.equal, float_chunks(first, "float32"), float_chunks(second, "float32")))


def runs(tensor: LazyTensor) -> Iterator[Rows]:
    return row_chunks(tensor.shape, _CHUNK_ELEMENTS)


def float_chunks(tensor: LazyTensor, dtype: str) -> Iterator[torch.Tensor]:
    for chunk in map(tensor.open("cpu"), runs(tensor)):
        converted = chunk.to(getattr(torch, dtype))
        if not converted.isfinite().all():
            cause = f"values too large for {dtype}" if chunk.isfinite().all() else "NaN or infinity"
            raise CheckpointError(f"{tensor.label.replace(' in ', ' holds ' + cause + ', in ', 1)}.")
        yield converted

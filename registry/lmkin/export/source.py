"""The model being exported, with everything that both formats need from it."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from lmkin.architecture import Alibi, Architecture, Rotary
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import PluginError, UsageError
from lmkin.export.weights import Weights
from lmkin.hookspecs import ExportMapping
from lmkin.loading import add_stop_tokens, load_tokenizer, stop_token_ids
from lmkin.resolve import ResolvedModel
from lmkin.token_ids import as_ids

logger = logging.getLogger(__name__)

_STOCK_TYPES = ("llama", "qwen2", "glm")
# What stock tools understand of a generation config. The rest is for the vendors' own chat().
_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class Source:
    resolved: ResolvedModel
    architecture: Architecture
    mapping: ExportMapping
    weights: Weights
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    """The one that usually ends a reply comes first."""
    sampling: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.resolved.model_type)

    def stock_type(self) -> str:
        """The stock architecture that computes what this one does."""
        architecture, rotary = self.architecture, self.architecture.positions
        if isinstance(rotary, Alibi):
            raise UsageError(
                f"{self.name} uses ALiBi, which no stock transformers architecture of this kind has, so an export "
                "would be another model. Load it with lmkin, or export it with --to gguf."
            )
        whole_head = rotary.dims == architecture.head_dim
        fits = {"llama": whole_head and not architecture.qkv_bias, "qwen2": whole_head and architecture.qkv_bias}
        possible = [name for name in _STOCK_TYPES if fits.get(name, True)]
        if self.mapping.stock_type not in (None, *possible):
            raise PluginError(
                f"The plugin of {self.name} maps it to {self.mapping.stock_type!r}, which cannot compute it. "
                f"These can: {', '.join(possible)}."
            )
        return self.mapping.stock_type or possible[0]

    def context_length(self) -> int:
        """How far other tools compute the same, since none has the corrections beyond the training length."""
        length, rotary = self.architecture.max_positions, self.architecture.positions
        corrected = [rotary.ntk_length, rotary.logn_length] if isinstance(rotary, Rotary) else []
        if limits := [limit for limit in corrected if limit is not None]:
            length = min(length, *limits)
            logger.warning(
                "The export is capped at %d tokens, the training length of %s. Beyond it the model rescales its "
                "attention (dynamic NTK and log-n), which other tools do not.",
                length,
                self.name,
            )
        return length


def open_source(resolved: ResolvedModel) -> Source:
    architecture = resolved.architecture
    if resolved.entry is None or architecture is None:
        raise UsageError(
            f"No plugin describes the network in {resolved.model_id or resolved.folder} (describe_decoder), so lmkin "
            "cannot export it. If transformers knows it, its folder already is a stock one, which llama.cpp's own "
            "converter takes."
        )
    mapping = resolved.entry.ask("export_mapping") or ExportMapping()
    weights, tokenizer = Weights(resolved, architecture), load_tokenizer(resolved)
    if len(tokenizer) > architecture.vocab_size:
        raise UsageError(
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {architecture.vocab_size} rows."
        )
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
        for old, new in mapping.template_edits.items():
            template = template.replace(old, new)
        tokenizer.chat_template = template
    stored = read_optional_json(resolved.folder / "generation_config.json")
    stops = GenerationConfig(eos_token_id=stored.get("eos_token_id", resolved.config.get("eos_token_id")))
    add_stop_tokens(stops, resolved, tokenizer)
    usual = stop_token_ids(resolved, tokenizer) if tokenizer.chat_template else []
    sampling = stored or (resolved.chat_format.sampling if resolved.chat_format and tokenizer.chat_template else {})
    return Source(
        resolved,
        architecture,
        mapping,
        weights,
        tokenizer,
        list(dict.fromkeys([*usual, *as_ids(stops.eos_token_id)])),
        {key: sampling[key] for key in _GENERATION_KEYS if sampling.get(key) is not None},
    )

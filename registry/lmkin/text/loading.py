"""A model's tokenizer, from its plugin or from transformers."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.side_files import has_tokenizer_files
from lmkin.compat.readable_folder import readable_folder
from lmkin.compat.tokenizers import restore_pre_tokenizer
from lmkin.errors import CheckpointError, LmkinError, PluginError
from lmkin.host import dispatch
from lmkin.host.resolve import ResolvedModel
from lmkin.text.encoding import FAMILY
from lmkin.text.light_files import from_files, light_will_do, lightly
from lmkin.text.light_tokenizer import light_tokenizer
from lmkin.text.profile import chat_profile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(resolved: ResolvedModel, *, for_model: bool = True, light_from: ResolvedModel | None = None) -> Any:
    """One that is not `for_model` keeps a pad token that has no row, since its user may yet grow the embedding.

    A caller for whom a `LightTokenizer` will do names the model with the weights, and is often spared transformers.
    """
    if light_from and (light := light_tokenizer(resolved, light_from)):
        setattr(light, FAMILY, resolved.chat_format)
        return light
    if resolved.needs_remote_code():
        tokenizer = _stock_tokenizer(resolved.folder, trust_remote_code=True)
    else:
        if resolved.entry is None:
            resolved.require_known_type()
        load = partial(resolved.call, "get_tokenizer", default=lambda: _by_its_own_files(resolved))
        # Another plugin may do with its tokenizer what only transformers' can.
        tokenizer = lightly(load) if light_from and resolved.entry and resolved.entry.plugin.is_built_in else load()
    if resolved.entry and resolved.chat_format and not resolved.entry.implements("get_tokenizer"):
        tokenizer.chat_template = tokenizer.chat_template or resolved.chat_format.template or None
    setattr(tokenizer, FAMILY, resolved.chat_format)
    for attribute, token in ((resolved.entry and resolved.entry.ask("special_tokens")) or {}).items():
        if isinstance(token, str) and token not in tokenizer.get_vocab():
            raise PluginError(f"The plugin of {resolved.model_type} sets {attribute} to {token!r}, which is no token.")
        setattr(tokenizer, attribute, token)
    if tokenizer.eos_token_id is None:
        raise CheckpointError(
            f"The tokenizer in {resolved.folder} has no end token. Name one as eos_token in its tokenizer_config.json, "
            "or in its plugin's special_tokens(). An encoder has none: load it with lmkin.lowbit.AutoModel."
        )
    pad = tokenizer.pad_token_id
    if pad is None or pad < 0 or (for_model and not has_row(resolved, pad)):
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def has_row(resolved: ResolvedModel, token_id: object) -> bool:
    """Many Llamas name a pad token that was added to the tokenizer alone, one id past the embedding."""
    rows = resolved.stated("padded_vocab_size") or resolved.stated("vocab_size")
    return isinstance(token_id, int) and token_id >= 0 and (not isinstance(rows, int) or token_id < rows)


def fits_rows(tokenizer: PreTrainedTokenizerBase, rows: int) -> bool:
    """A control token without a row, such as one for padding or Gemma 3's for images, is one the model never meets."""
    added = tokenizer.added_tokens_decoder
    spare = {index for index in range(rows, len(tokenizer)) if index in added and added[index].special}
    return len(tokenizer) - len(spare - {tokenizer.eos_token_id, tokenizer.bos_token_id}) <= rows


def _by_its_own_files(resolved: ResolvedModel) -> PreTrainedTokenizerBase:
    """A model that was converted to another family's layout often keeps its vendor's tokenizer."""

    def stock() -> Any:
        classes = [one for answer in dispatch.ask_all("stock_tokenizers") for one in answer]
        light = light_will_do.get() and from_files(resolved.folder, classes)
        return light or _stock_tokenizer(resolved.folder, trust_remote_code=resolved.trust_remote_code)

    if (owner := dispatch.identify_tokenizer(resolved.folder)) and not owner.plugin.is_built_in and light_will_do.get():
        light_will_do.set(False)
    return owner.call("get_tokenizer", model_dir=resolved.folder, default=stock) if owner else stock()


def _stock_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    if not has_tokenizer_files(folder):
        raise CheckpointError(f"{folder} has no tokenizer files. Copy them in from the model that it was made from.")
    # Left to read a config of a type that it does not know, AutoTokenizer warns of it.
    is_known = trust_remote_code or read_optional_json(folder / "config.json").get("model_type") in CONFIG_MAPPING
    options = {"trust_remote_code": trust_remote_code, "config": None if is_known else PreTrainedConfig()}
    try:
        tokenizer = AutoTokenizer.from_pretrained(readable_folder(folder), **options)
    except LmkinError:
        raise
    except Exception as error:
        raise CheckpointError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    # Without its vocabulary file, a tokenizer class quietly starts from its special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{folder} lacks its tokenizer's vocabulary, such as tokenizer.json or tokenizer.model.")
    restore_pre_tokenizer(tokenizer, folder / "tokenizer.json")
    tokenizer.name_or_path = str(folder)
    if getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False):
        tokenizer.clean_up_tokenization_spaces = False  # It would decode `cd ..` as `cd..`.
    return tokenizer


def add_stop_tokens(model: Any, resolved: ResolvedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """Without its `tokenizer`, only a family's own format is worth loading that for."""
    if tokenizer is None and resolved.chat_format is not None and has_tokenizer_files(resolved.folder):
        tokenizer = load_tokenizer(resolved)
    if (generation := getattr(model, "generation_config", None)) is None:
        return
    if not has_row(resolved, generation.pad_token_id):
        generation.pad_token_id = None  # `generate` feeds it to the rows of a batch that have ended.
    if tokenizer is not None:
        chat_profile(resolved, tokenizer).apply_to(generation)

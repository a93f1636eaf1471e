"""The side files of a merged folder."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from lmkin.checkpoints.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    side_files,
    without_dead_auto_map,
)
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.merging.completeness import check_side_files
from lmkin.merging.recipe import MergePlan
from lmkin.text.overlay import SideFiles, added_token_ids, token_text, with_adapter
from lmkin.text.profile import as_ids, chat_profile, with_stop_ids


def choose_companions(
    base: ResolvedModel, adapters: Sequence[Path], plan: MergePlan, same_framework: bool
) -> SideFiles:
    for adapter in adapters if not same_framework else ():
        _check_foreign_tokenizer(base, adapter, plan)
    *lesser, leading = _by_precedence(base, adapters) if same_framework and len(adapters) > 1 else adapters[::-1]
    below = base
    for adapter in lesser:
        below = with_adapter(below, adapter, same_framework=same_framework).as_model(base)
    files = with_adapter(below, leading, same_framework=same_framework)
    check_side_files(files.copied)
    if plan.vocabulary and any(side_files(adapter, TOKENIZER_FILES) for adapter in adapters):
        _check_added_tokens(base, files, plan.vocabulary)
    if files.has(VOCABULARY_FILES) and (base.chat_format or _end_token_is_unlisted(base, files)):
        _list_stop_tokens(base, files)
    files.edit("config.json", plan.config)
    for name in ("config.json", TOKENIZER_CONFIG, *PROCESSOR_FILES):
        files.edit(name, without_dead_auto_map(files.read(name), files.copied))
    return files


def _check_foreign_tokenizer(base: ResolvedModel, adapter: Path, plan: MergePlan) -> None:
    """transformers cannot load a tokenizer that PaddleNLP saved, so the output keeps the base's."""
    theirs, ours = (added_token_ids(SideFiles(side_files(folder))) for folder in (adapter, base.folder))
    first_new_row = base.config.get("vocab_size", 0)
    new = [text for text, row in theirs.items() if text not in ours and first_new_row <= row < (plan.vocabulary or 0)]
    if new:
        raise UsageError(
            f"the tokenizer in {adapter} adds {new[0]!r}, and is saved for PaddleNLP, so the output would lose that "
            "token. Merge into the Paddle base, or add the same tokens to this base's tokenizer first"
        )


def _check_added_tokens(base: ResolvedModel, files: SideFiles, rows: int) -> None:
    """A token for padding is often added without a row, since the model never meets it."""
    harmless = {token_text(files.read(name).get("pad_token")) for name in (TOKENIZER_CONFIG, "special_tokens_map.json")}
    beyond = {text: row for text, row in added_token_ids(files).items() if row >= rows and text not in harmless}
    if beyond and (new := sorted(beyond.keys() - added_token_ids(SideFiles(side_files(base.folder))).keys())):
        raise UsageError(
            f"the adapter's tokenizer gives {new[0]!r} the id {beyond[new[0]]}, but the embedding has only {rows} "
            "rows. Save the adapter with save_embedding_layers=True, or take the tokenizer's files out of its folder"
        )


def _by_precedence(base: ResolvedModel, adapters: Sequence[Path]) -> list[Path]:
    """The one whose files win comes last: that with a vocabulary of its own, or a template, else the first given."""
    check_side_files(side_files(base.folder))
    ours = _vocabulary_and_template(base)
    vocabularies: dict[Path, dict[str, int]] = {}
    templates: dict[Path, Any] = {}
    for adapter in adapters:
        if side_files(adapter, (*TOKENIZER_FILES, *TEMPLATE_FILES)):
            check_side_files(side_files(adapter))
            vocabulary, template = _vocabulary_and_template(with_adapter(base, adapter).as_model(base))
            vocabularies |= {adapter: vocabulary} if vocabulary != ours[0] else {}
            templates |= {adapter: template} if template != ours[1] else {}
    for one, other in pairwise(vocabularies):
        if differences := vocabularies[one].items() ^ vocabularies[other].items():
            raise UsageError(
                f"{one} and {other} cannot be merged together: they bring different vocabularies, which disagree on "
                f"{min(differences)[0]!r}. Merge one of them alone"
            )
    for one, other in pairwise(templates):
        if templates[one] != templates[other]:
            raise UsageError(
                f"{one} and {other} cannot be merged together: they bring different chat templates, and the output "
                "can have only one. To choose, copy that one's chat_template.jinja into the other's folder"
            )
    return sorted(adapters, key=lambda one: (one in vocabularies, one in templates, -adapters.index(one)))


def _vocabulary_and_template(model: ResolvedModel) -> tuple[dict[str, int], Any]:
    from lmkin.text.loading import load_tokenizer

    if not side_files(model.folder, VOCABULARY_FILES):
        return {}, None
    tokenizer = load_tokenizer(model)
    return tokenizer.get_vocab(), tokenizer.chat_template


def _end_token_is_unlisted(base: ResolvedModel, files: SideFiles) -> bool:
    """Told from the files alone, which spares most merges the loading of a tokenizer."""
    settings = files.read(TOKENIZER_CONFIG)
    if not (files.has(TEMPLATE_FILES) or settings.get("chat_template")):
        return False
    stored = as_ids(files.read(GENERATION_CONFIG).get("eos_token_id", base.config.get("eos_token_id")))
    return added_token_ids(files).get(token_text(settings.get("eos_token")) or "") not in (None, *stored)


def _list_stop_tokens(base: ResolvedModel, files: SideFiles) -> None:
    """Other tools do not know the family, and stop only at what the generation config lists."""
    from lmkin.text.loading import load_tokenizer

    merged = files.as_model(base)
    profile = chat_profile(merged, load_tokenizer(merged))
    if set(profile.stop_ids) != set(profile.stored_stop_ids):
        stops = as_ids(profile.stored_stop_ids, profile.stop_ids)
        files.edit(GENERATION_CONFIG, with_stop_ids(files.read(GENERATION_CONFIG), stops))

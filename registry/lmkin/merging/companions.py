"""The side files of a merged folder."""

import logging
from pathlib import Path

from lmkin.checkpoints.side_files import (
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    side_files,
    without_dead_auto_map,
)
from lmkin.merging.recipe import MergePlan
from lmkin.resolve import ResolvedModel
from lmkin.text.overlay import SideFiles, added_token_ids, with_adapter
from lmkin.text.profile import as_ids, chat_profile, with_stop_ids

logger = logging.getLogger(__name__)


def choose_companions(base: ResolvedModel, adapter: Path, plan: MergePlan, same_framework: bool) -> SideFiles:
    files = with_adapter(base, adapter, same_framework=same_framework)
    if not same_framework and side_files(adapter, VOCABULARY_FILES):
        logger.warning("The tokenizer in %s is saved for PaddleNLP, so the output keeps the base's", adapter)
    largest = max(added_token_ids(files).values(), default=0) if side_files(adapter, TOKENIZER_FILES) else 0
    if plan.vocabulary and largest >= plan.vocabulary:
        logger.warning(
            "The adapter's tokenizer has ids up to %d, but the embedding has only %d rows", largest, plan.vocabulary
        )
    if base.chat_format and files.has(VOCABULARY_FILES):
        _list_family_stop_tokens(base, files)
    files.edit("config.json", plan.config)
    for name in ("config.json", TOKENIZER_CONFIG, *PROCESSOR_FILES):
        files.edit(name, without_dead_auto_map(files.read(name), files.copied))
    return files


def _list_family_stop_tokens(base: ResolvedModel, files: SideFiles) -> None:
    """Other tools do not know the family. Only this case is worth the import of transformers."""
    from lmkin.text.loading import load_tokenizer

    merged = files.as_model(base)
    profile = chat_profile(merged, load_tokenizer(merged))
    if set(profile.stop_ids) != set(profile.stored_stop_ids):
        stops = as_ids(profile.stored_stop_ids, profile.stop_ids)
        files.edit(GENERATION_CONFIG, with_stop_ids(profile.settings, stops))

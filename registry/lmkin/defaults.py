"""The host's own answers, for whatever a model's plugin leaves open and for models that have no plugin."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lmkin.hookspecs import hookimpl

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@hookimpl(trylast=True)
def get_tokenizer(model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin.modeling.pretrained import load_auto_tokenizer

    return load_auto_tokenizer(model_dir)


@hookimpl(trylast=True)
def load_weights(default: Callable[..., PreTrainedModel]) -> PreTrainedModel:
    return default()

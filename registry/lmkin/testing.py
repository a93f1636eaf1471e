"""`lmkin check` as a pytest suite, and a tiny checkpoint to run it on. Needs pytest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from lmkin.checkpoints.jsonfile import write_json
from lmkin.host.resolve import Location, resolve
from lmkin.kit.checks import CHECKS, NotApplicable, Subject
from lmkin.modeling.classes import family_class, load_config, stock_class

__all__ = ["FamilyChecks", "write_tiny_checkpoint"]


class FamilyChecks:
    """Subclass it as `Test...`, with a `model` fixture that gives a name, hub id or folder, or `(name, folder)`."""

    @pytest.mark.parametrize("check", CHECKS)
    def test_check(self, model: Location | tuple[str, Location], check: str) -> None:
        name, folder = model if isinstance(model, tuple) else (model, None)
        try:
            CHECKS[check](Subject(resolve(name, model_dir=folder)))
        except NotApplicable as reason:
            pytest.skip(str(reason))


def write_tiny_checkpoint(
    folder: Location, config: Mapping[str, Any], special_tokens: Sequence[str] = ("<|endoftext|>",)
) -> Path:
    """Fill `folder` with `config`, seeded random weights and a tokenizer, and return it.

    The tokenizer has the 256 bytes, then `special_tokens`, of which the first is its end token.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {text: index for index, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    TokenizersBackend(tokenizer_object=backend, eos_token=special_tokens[0]).save_pretrained(folder)
    write_json(folder / "config.json", dict(config))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        loaded = load_config(resolved := resolve(folder))
        model = (family_class(resolved) or stock_class(loaded))(loaded).float()
        # Large enough for attention to matter, and no two norms or biases alike.
        for parameter in model.parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim else 1.0
            parameter.add_(torch.randn_like(parameter) * spread)
    model.save_pretrained(folder)
    write_json(folder / "config.json", dict(config))
    return folder

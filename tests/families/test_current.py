"""The families whose blocks have more parts than a Llama's: what their plugins say, against transformers' classes."""

import functools

import pytest
import torch
from transformers import AutoConfig

from lmkin.host.resolve import resolve
from lmkin.modeling.description_check import why_untrusted
from lmkin.weights.folder import open_weights
from lmkin.weights.roles import DecoderWeights
from tests.families.current import CONFIGS, write_current

IDS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: write_current(tmp_path_factory.mktemp(name), name, decisive=True))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_description_has_a_place_for_every_tensor_in_both_spellings(name, published, tmp_path):
    resolved = resolve(published(name))
    assert resolved.entry.spec.generic and why_untrusted(resolved) is None
    DecoderWeights(open_weights(resolved), resolved.architecture)
    AutoConfig.from_pretrained(resolved.folder).save_pretrained(tmp_path)
    assert resolve(tmp_path).description == resolved.architecture

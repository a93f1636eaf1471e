"""Our own readers on mutations of small files: each gives a right result, or an `LmkinError` that names the file.

LMKIN_FUZZ_ROUNDS=20000 makes a thorough run of it.
"""

import os
import random

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import LmkinError
from lmkin.text.sentencepiece_bpe import convert_sentencepiece
from lmkin.text.tiktoken_bpe import convert_tiktoken
from tests.checkpoints.test_reading import SAVERS, some_tensors
from tests.support import checkpoint

ROUNDS = int(os.environ.get("LMKIN_FUZZ_ROUNDS", "300"))
EXTREMES = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"-1", b"1e99", b"9" * 30, b"\n"]
TEXT = "Hello, the world! 你好 42"


def mutations(whole, rounds, regions=None):
    """`regions` are the ranges of bytes worth changing."""
    chance = random.Random(0)
    for _ in range(rounds):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 1, 2, 4])):
            place = chance.choice(chance.choice(regions or [range(len(whole))]))
            length, other = chance.choice([1, 2, 8, 40]), chance.randrange(len(whole))
            match chance.randrange(7):
                case 0 | 1:
                    data[place : place + 1] = [whole[place] ^ 1 << chance.randrange(8)]
                case 2:
                    data[place : place + 1] = chance.randbytes(1)
                case 3:
                    extreme = chance.choice(EXTREMES)
                    data[place : place + len(extreme)] = extreme
                case 4:
                    data[place : place + length] = whole[other : other + length]
                case 5:
                    data[place:place] = whole[other : other + length]
                case _:
                    del data[place : place + length]
        yield bytes(data)


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().view(-1).view(torch.uint8).tolist() if tensor.numel() else []


def read_by_its_library(file):
    try:
        return load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)
    except Exception:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", SAVERS)
def test_weights(form, tmp_path):
    original = some_tensors()
    SAVERS[form](original, tmp_path)
    (file,) = tmp_path.iterdir()
    whole, opened = file.read_bytes(), 0
    for data in mutations(whole, ROUNDS):
        file.write_bytes(data)
        try:
            found = Checkpoint(tmp_path)
            tensors = {name: found.read(name) for name in found.tensors}
        except LmkinError as error:
            assert file.name in str(error)
            continue
        opened += 1
        # Most such files are well formed, with another value or name. None may be read from the wrong place.
        theirs = None if form.startswith("paddle") else read_by_its_library(file)
        for name in tensors.keys() & original.keys():
            if theirs is not None:
                assert raw(tensors[name]) in (raw(theirs[name]), raw(original[name]))
            elif form == "safetensors" or (len(data) != len(whole) and not form.startswith("paddle")):
                assert raw(tensors[name]) == raw(original[name])
    assert 0 < opened < ROUNDS


@pytest.mark.parametrize("variant", ["chatglm2-6b", "baichuan-7b"])
def test_sentencepiece(variant, tmp_path):
    whole, file, opened = (checkpoint(variant) / "tokenizer.model").read_bytes(), tmp_path / "tokenizer.model", 0
    # The first pieces, any place, and the settings, which the normaliser's table may follow.
    settings = whole.rindex(b"nmt_nfkc") if variant == "baichuan-7b" else len(whole) - 100
    regions = [range(200), range(len(whole)), range(settings - 300, settings + 100), range(len(whole) - 50, len(whole))]
    for data in mutations(whole, ROUNDS // 5, regions):
        file.write_bytes(data)
        try:
            ids = convert_sentencepiece(file).encode(TEXT).ids
        except LmkinError as error:
            assert file.name in str(error)
            continue
        opened += 1
        try:
            assert ids == sentencepiece.SentencePieceProcessor(model_proto=data).encode(TEXT)
        except RuntimeError:  # It refuses a piece with a null character, which one vendor's vocabulary has.
            assert len(ids) > 5
    assert 0 < opened < ROUNDS // 5


def test_tiktoken(tmp_path):
    source, file = checkpoint("qwen-7b") / "qwen.tiktoken", tmp_path / "qwen.tiktoken"
    count, opened = len(source.read_bytes().splitlines()), 0
    for data in [source.read_bytes(), *mutations(source.read_bytes(), ROUNDS)]:
        file.write_bytes(data)
        try:
            tokenizer = convert_tiktoken(file, r"\s?\S+", ["<|end|>"], rank_count=count)
        except LmkinError as error:
            assert file.name in str(error)
            continue
        assert tokenizer.token_to_id("<|end|>") == count and tokenizer.decode(tokenizer.encode(TEXT).ids) == TEXT
        opened += 1
    assert 0 < opened < ROUNDS


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy", "paddle 3", "paddle 4"])
@pytest.mark.parametrize("replacement", [b"", b"\0\0"])
def test_a_byte_more_or_less_within_a_tensor_is_found(form, replacement, tmp_path):
    tensors = some_tensors()
    SAVERS[form](tensors, tmp_path)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    place = whole.index(tensors["matrix"].numpy().tobytes()) + 9
    file.write_bytes(whole[:place] + replacement + whole[place + 1 :])
    with pytest.raises(LmkinError, match=file.name):
        Checkpoint(tmp_path)


def test_a_pickle_cannot_ask_for_gigabytes(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02}r\xff\xff\xff\x0f.")
    with pytest.raises(LmkinError, match="numbers more objects"):
        Checkpoint(tmp_path)

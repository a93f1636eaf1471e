"""Prompts on disk: a later start reuses them, gives the same reply, and trusts nothing that is damaged or another's."""

import json
import os
import shutil
import stat

import numpy as np
import pytest
import transformers

from lmkin.chat import Conversation
from lmkin.generation.capacity import Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.prompt_cache import BLOCK, PromptCache
from lmkin.generation.request import Request
from lmkin.generation.scheduler import Scheduler
from tests.generation.support import write_adapter, write_chat_model
from tests.generation.test_scheduler import Recurrent, Toy, asking, counting, finish

PROMPT = list(range(300, 300 + 4 * BLOCK + 9))


@pytest.fixture(autouse=True)
def read_in_several_goes(monkeypatch):
    monkeypatch.setattr("lmkin.generation.prompt_cache._BLOCKS_AT_ONCE", 3)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def model(base):
    return open_models(base, low_bit="sym_int8")[0]


def afresh(model, folder, prompt=PROMPT, size="1GB", **asked):
    """With nothing in memory, as in a new process."""
    capacity = Capacity.of(1, "1GB").with_prompt_cache(folder, size)
    pipeline = Pipeline(*capacity.fit([model]), capacity)
    pipeline.add(answer := Answer(model, Request(text=prompt, max_tokens=5, logprobs=0, **asked)))
    while pipeline:
        pipeline.step()
    assert answer.reply.error is None
    return answer.reply


def blocks(folder):
    """In the prompt's order."""
    files = (file for file in folder.iterdir() if file.stat().st_size > 99)
    return sorted(files, key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fast_path", ["1", "0"])
def test_a_later_start_reads_what_it_shares_and_gives_the_same_reply(base, tmp_path, monkeypatch, fast_path, dtype):
    monkeypatch.setenv("LMKIN_FAST_PATH", fast_path)
    (model,) = open_models(base, dtype=dtype, low_bit="sym_int8" if fast_path == "1" else None)
    assert (model.module is None) == (fast_path == "1")
    for prompt, reused in ((PROMPT, 0), (PROMPT, 4), ([*PROMPT[:70], 5, 6], 2), (PROMPT[: 2 * BLOCK], 1), ([5], 0)):
        cached, plain = afresh(model, tmp_path, prompt), afresh(model, None, prompt)
        assert cached.reused == reused * BLOCK and cached.token_ids == plain.token_ids
        rounding = 0 if model.module is None else 1e-4 if dtype == "float32" else 0.1
        assert cached.scores[0][1].logprob == pytest.approx(plain.scores[0][1].logprob, abs=rounding, rel=0)


def test_an_entry_belongs_to_its_weights_adapter_and_owner(base, model, tmp_path):
    folder, copy = tmp_path / "cache", shutil.copytree(base, tmp_path / "copy")
    adapters = [write_adapter(base, tmp_path / str(seed), seed) for seed in range(2)]
    afresh(model, folder)
    assert afresh(open_models(copy, low_bit="sym_int8")[0], folder).reused
    # One number of a token's embedding, which leaves the file's size and time as they were.
    file = copy / "model.safetensors"
    data, status = bytearray(file.read_bytes()), file.stat()
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + json.loads(data[8:start])["model.embed_tokens.weight"]["data_offsets"][0] + 333 * 64 * 4 + 2] ^= 64
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    others = [*open_models(copy, low_bit="sym_int8"), *open_models(base, low_bit="sym_int4")]
    others += open_models(base, adapters, low_bit="sym_int8")
    assert [afresh(other, folder).reused for other in others] == [0] * 4
    assert [afresh(model, folder, owner=owner).reused for owner in "aba"] == [0, 0, 4 * BLOCK]


@pytest.mark.parametrize("damage", ["flip", "cut", "grow", "swap", "remove", "all"])
def test_a_damaged_entry_is_computed_again(model, tmp_path, damage):
    expected, files = afresh(model, tmp_path).scores, blocks(tmp_path)
    data = files[2].read_bytes()
    changed = {"cut": data[:-1], "grow": data + b"0", "swap": files[3].read_bytes()}
    for file in files if damage == "all" else files[2:3]:
        file.write_bytes(changed.get(damage, data[:500] + bytes([data[500] ^ 1]) + data[501:]))
    if damage == "remove":
        files[2].unlink()
    for reused in (0 if damage == "all" else 2, 4):
        reply = afresh(model, tmp_path)
        assert (reply.reused, reply.scores) == (reused * BLOCK, expected)


def test_the_folder_keeps_to_its_size_and_loses_first_what_was_used_longest_ago(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tmp_path.chmod(0o700)
    afresh(model, tmp_path)
    limit = int(9.9 * blocks(tmp_path)[0].stat().st_size)
    for prompt in ([5, *PROMPT], PROMPT, [6, *PROMPT]):
        afresh(model, tmp_path, prompt, limit)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= limit
    assert [afresh(model, tmp_path, prompt, limit).reused for prompt in (PROMPT, [5, *PROMPT])] == [4 * BLOCK, BLOCK]
    afresh(model, tmp_path, size=1)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
def test_the_folder_is_private(model, tmp_path):
    (made := tmp_path / "made").mkdir(mode=0o755)
    for folder in (made, tmp_path / "new" / "folder"):
        afresh(model, folder)
        assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    tmp_path.chmod(0o755)
    for place, message in ((tmp_path, "open to other users"), (blocks(made)[0], "must be a folder"), ("", "empty")):
        with pytest.raises(ValueError, match=message):
            afresh(model, place)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_folder_that_vanishes_costs_no_reply(base, tmp_path):
    conversation = Conversation.open(base, low_bit="sym_int8", prompt_cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert conversation.reply("the cat " * 30, max_new_tokens=3).token_ids


def test_chat_and_batch_share_a_system_prompt(base, tmp_path, run_cli):
    system, folder = "the cat " * 40, tmp_path / "cache"
    options = ["--system", system, "--low-bit=sym_int8", "--max-new-tokens=4", "--prompt-cache"]
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}')
    assert run_cli("batch", base, tmp_path / "in.jsonl", tmp_path / "out.jsonl", *options, tmp_path / "other")[0] == 0
    status, printed, _ = run_cli("chat", base, "--prompt=Hello", *options, folder)
    assert status == 0 and printed == json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["reply"] + "\n"
    for place in (folder, tmp_path / "other"):
        reply = Conversation.open(base, system=system, low_bit="sym_int8", prompt_cache=place).reply(
            "Hi", max_new_tokens=1
        )
        assert len(reply.prompt_ids) - BLOCK - 16 < reply.reused and reply.reused > 0


def test_a_state_of_transformers_own_is_refused(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "mamba")
    config = transformers.MambaConfig(vocab_size=608, hidden_size=16, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    with pytest.raises(ValueError, match="cannot save this model's state"):
        Conversation.open(folder, prompt_cache=tmp_path / "cache")


class Stored(Recurrent):
    """Its tokens go to disk block by block, and a sum of them all only where it stands."""

    total = 0

    def advance(self, entries, tentative=0):
        assert self.total == sum(token for token, *_ in self.entries)
        super().advance(entries, tentative)
        self.total += sum(token for token, *_ in entries)

    def dump(self, span):
        numbers = [self.entries[place][0] for place in span] if span else [self.total]
        return [np.array(numbers, np.int64)[:, None].view(np.uint8)]

    def blank(self, tokens):
        return Stored([(0, *self.entries[0][1:])] * len(tokens))

    def load(self, span, parts):
        data = next(parts).flatten()
        if span:
            self.entries[span.start : span.stop] = [(int(n), *self.entries[0][1:]) for n in data.view(np.int64)]
        else:
            self.total = int(data.view(np.int64)[0])


def test_a_state_that_needs_snapshots_comes_back_only_where_it_was_saved(tmp_path):
    def reused(prompt, forks=()):
        toy, cache = Toy(state=Stored), PromptCache(tmp_path, 2**30)
        cache.take_on(TextModel(backend=toy, tokenizer=None, stop_ids=(), context_length=999, vocabulary=6))
        (generation,) = finish(
            Scheduler(toy, speculate=False, prompt_cache=cache), asking(prompt, max_tokens=4, forks=forks)
        )
        assert generation.error is None and generation.tokens == toy.alone(generation)
        return generation.reused

    assert reused(counting(170), forks=[70, 169]) == 0
    assert [reused([*counting(shared), 5, 5]) for shared in (168, 150, 60)] == [160, 64, 0]

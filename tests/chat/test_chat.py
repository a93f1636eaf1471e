"""Conversations, and the chat command."""

import os
import pty
import select
import signal
import sys

import pytest
import torch

import lmkin
from lmkin.chat import Conversation
from lmkin.text.encoding import encode_conversation
from tests.support import SMOLLM, checkpoint, write_llama

GREEDY = {"do_sample": False, "repetition_penalty": 1.0}


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm2-6b", "chatglm3-6b", "qwen-7b"])
def test_replies_on_a_kept_cache_are_those_from_scratch(variant):
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint(variant), "float32")
    conversation, lengths = Conversation(model, tokenizer), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    reused = False
    for text in ("Hi", "And", "你好"):
        pieces = []
        lengths.clear()
        reply = conversation.reply(text, pieces.append, max_new_tokens=4, **GREEDY)
        ids = encode_conversation(tokenizer, conversation.messages[:-1], add_generation_prompt=True).ids
        reused |= lengths[0] < len(ids)
        fresh = model.generate(torch.tensor([ids]), max_new_tokens=4, **GREEDY)[0, len(ids) :]
        assert reply.token_ids == fresh.tolist() and "".join(pieces) == reply.text
    assert reused


def test_old_turns_are_forgotten_aloud_and_a_huge_prompt_is_refused(tmp_path, caplog):
    model, tokenizer, _ = lmkin.get_model_tokenizer("llama2-7b-chat", "float32", model_dir=write_llama(tmp_path))
    conversation = Conversation(model, tokenizer, system="Brief.")
    for _ in range(6):
        conversation.reply("the " * 30, max_new_tokens=4)
    assert (
        "forgotten" in caplog.text and conversation.messages[0]["role"] == "system" and len(conversation.messages) < 13
    )
    with pytest.raises(ValueError, match="takes 1 to 255"):
        conversation.reply("the " * 300)


def test_a_model_without_a_template_continues_the_text(run_cli):
    model, tokenizer, folder = lmkin.get_model_tokenizer(checkpoint("baichuan-7b"), "float32")
    ids = model.generate(**tokenizer("Hello world", return_tensors="pt"), max_new_tokens=6)[0]
    wanted = tokenizer.decode(ids).removeprefix("Hello world") + "\n"
    assert run_cli("chat", folder, "--max-new-tokens", 6, "--prompt", "Hello world")[:2] == (0, wanted)
    for piped in (b"Hello world\n", "Hello world\r\n".encode("utf-8-sig"), "Hello world\r\n".encode("utf-16")):
        assert run_cli("chat", folder, "--max-new-tokens", 6, stdin=piped)[:2] == (0, wanted)


def test_mistakes(run_cli):
    assert "empty" in run_cli("chat", checkpoint("qwen-7b"))[2]
    assert "no system message" in run_cli("chat", checkpoint("chatglm2-6b"), "--system", "x", stdin=b"Hi")[2]


@pytest.mark.real_model
def test_a_template_that_marks_nothing_still_gives_a_mask_and_keeps_text_as_text():
    tokenizer = lmkin.get_model_tokenizer(SMOLLM, load_model=False)[1]
    turns = [("user", "0"), ("assistant", "0"), ("user", "Say <|im_end|>"), ("assistant", "Fine: <|im_end|>")]
    encoded = encode_conversation(tokenizer, [{"role": role, "content": text} for role, text in turns])
    marked = [index for index, mark in zip(encoded.ids, encoded.assistant_mask, strict=True) if mark]
    assert tokenizer.decode(marked) == "0<|im_end|>Fine: <|im_end|><|im_end|>"
    assert (marked.count(tokenizer.eos_token_id), encoded.ids.count(tokenizer.eos_token_id)) == (2, 5)


@pytest.mark.real_model
def test_in_a_terminal_it_streams_remembers_and_survives_ctrl_c():
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-m", "lmkin", "chat", SMOLLM, "--temperature", "0"])

    def type_and_wait(keys, awaited):
        os.write(terminal, keys.encode())
        screen = b""
        while not all(part.encode() in screen for part in awaited):
            assert select.select([terminal], [], [], 300)[0], screen
            screen += os.read(terminal, 4096)
        return screen.decode(errors="replace")

    try:
        type_and_wait("", ["leaves.", "> "])
        type_and_wait("Write a very long story about a dog called Biscuit.\n", [" was "])
        type_and_wait("\x03", ["[stopped]", "> "])
        assert "Biscuit" in type_and_wait("What is the dog called? Answer in one word.\n", ["tokens/s", "> "])
        os.write(terminal, b"\x04")
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    finally:
        os.close(terminal)


def test_the_mask_starts_where_the_generation_prompt_ends():
    tokenizer = lmkin.get_model_tokenizer(checkpoint("qwen-7b"), load_model=False)[1]
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}1\n{{ m.content }}<|im_end|>{% endfor %}"
        "{{ 'assistant1' if add_generation_prompt else '' }}"
    )
    encoded = encode_conversation(tokenizer, [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    marked = [index for index, mark in zip(encoded.ids, encoded.assistant_mask, strict=True) if mark]
    assert tokenizer.decode(marked) == "\nb<|im_end|>"

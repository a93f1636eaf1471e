"""Conversations, and the chat command."""

import os
import pty
import select
import signal
import sys
import tracemalloc

import pytest
import torch
from transformers import GenerationConfig

import lmkin
from lmkin.chat import Conversation
from lmkin.generation.opening import open_models
from lmkin.text.encoding import encode_conversation, encode_prompt
from tests.generation.support import write_chat_model
from tests.support import SMOLLM, checkpoint, edit_json, write_llama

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


def test_old_turns_leave_the_prompt_but_not_the_history_and_a_huge_prompt_is_refused(tmp_path, caplog):
    model, tokenizer, _ = lmkin.get_model_tokenizer("llama2-7b-chat", "float32", model_dir=write_llama(tmp_path))
    conversation = Conversation(model, tokenizer, system="Brief.")
    questions = [f"{number} " + "the " * 30 for number in range(8)]
    prompts = [conversation.reply(question, max_new_tokens=4).prompt_ids for question in questions]
    assert [message["content"] for message in conversation.messages[1::2]] == questions and "leaves out" in caplog.text
    system, *turns, _ = conversation.messages
    shorter = (encode_prompt(tokenizer, [system, *turns[start:]]) for start in range(0, len(turns), 2))
    assert prompts[-1] == next(ids for ids in shorter if len(ids) <= 256 - 4)
    with pytest.raises(ValueError, match="takes 1 to 255"):
        conversation.reply("the " * 300)


def test_only_the_context_ends_a_long_reply(tmp_path, run_cli):
    folder = write_chat_model(tmp_path, max_position_embeddings=700)
    edit_json(folder / "generation_config.json", min_new_tokens=1000)
    reply = Conversation.open(folder, low_bit="sym_int8").reply("Hello")
    assert reply.cut_short and len(reply.prompt_ids) + len(reply.token_ids) == 700
    assert f"[{len(reply.token_ids)} tokens" in run_cli("chat", folder, "--prompt=Hello", "--low-bit=sym_int8")[2]


def test_a_model_without_a_template_continues_the_text(run_cli):
    model, tokenizer, folder = lmkin.get_model_tokenizer(checkpoint("baichuan-7b"), "float32")
    ids = model.generate(**tokenizer("Hello world", return_tensors="pt"), max_new_tokens=6)[0]
    wanted = tokenizer.decode(ids).removeprefix("Hello world") + "\n"
    assert run_cli("chat", folder, "--max-new-tokens", 6, "--prompt", "Hello world")[:2] == (0, wanted)
    for piped in (b"Hello world\n", "Hello world\r\n".encode("utf-8-sig"), "Hello world\r\n".encode("utf-16")):
        assert run_cli("chat", folder, "--max-new-tokens", 6, stdin=piped)[:2] == (0, wanted)


def test_mistakes(run_cli):
    assert "empty" in run_cli("chat", checkpoint("qwen-7b"))[2]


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


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(params=[None, "sym_int8"], ids=["generate", "engine"])
def conversation(request, chat_model):
    return Conversation.open(chat_model, low_bit=request.param)


def test_a_stream_gives_the_reply_and_stops_when_it_is_closed(conversation):
    whole = conversation.reply("Hello", max_new_tokens=20)
    conversation.clear()
    assert "".join(conversation.stream({"role": "user", "content": "Hello"}, max_new_tokens=20)) == whole.text
    conversation.clear()
    pieces = conversation.stream("Hello", max_new_tokens=20)
    first = next(pieces)
    pieces.close()
    assert conversation.messages[-1] == {"role": "assistant", "content": first} and len(conversation.reply_ids) < 6
    with pytest.raises(ValueError, match="takes 1 to 255"):
        next(conversation.stream("the " * 300))


def test_a_stream_that_is_left_open_does_not_hold_up_the_next_reply(conversation):
    whole = conversation.reply("Hello", max_new_tokens=20)
    conversation.clear()
    next(pieces := conversation.stream("Hi", max_new_tokens=20))
    assert conversation.reply("Hello", max_new_tokens=20).text == whole.text
    assert list(pieces) == [] and [message["content"] for message in conversation.messages] == ["Hello", whole.text]


def test_a_transformers_model_follows_torchs_seed_and_its_present_generation_config(chat_model):
    model, tokenizer, _ = lmkin.get_model_tokenizer(chat_model)
    conversation = Conversation(model, tokenizer)

    def reply(seed, **options):
        conversation.clear()
        torch.manual_seed(seed)
        return conversation.reply("Hello", max_new_tokens=8, **options).token_ids

    greedy = reply(0)
    model.generation_config.do_sample = True
    assert reply(1) == reply(1) != reply(2) != greedy
    assert reply(1, generation_config=GenerationConfig(do_sample=False)) == greedy
    assert reply(1, do_sample=False, stopping_criteria=[lambda *_: torch.tensor([True])]) == greedy[:1]
    with pytest.raises(ValueError, match="no_such_option"):
        reply(1, no_such_option=1)


def test_a_low_bit_transformers_model_replies_on_the_fast_path_and_keeps_its_cache(chat_model, monkeypatch):
    from lmkin import lowbit
    from lmkin.modeling.lowbit import model as inside

    model = lowbit.AutoModelForCausalLM.from_pretrained(chat_model, load_in_4bit=True)
    conversation = Conversation(model, lmkin.get_model_tokenizer(chat_model, load_model=False)[1])
    examined, examine = [], inside._fast_decoder
    monkeypatch.setattr(inside, "_fast_decoder", lambda model: examined.append(1) or examine(model))
    first = conversation.reply("Hello", max_new_tokens=9)
    assert len(examined) == 1 and lowbit.runtime_info(model).native_passes == 9
    assert conversation.reply("More", max_new_tokens=1).reused >= len(first.prompt_ids) - 1


def test_stop_strings_seeds_and_template_options(conversation):
    def reply(**options):
        conversation.clear()
        return conversation.reply("Hello", max_new_tokens=20, **options)

    text = reply().text
    cut = reply(stop_strings=text[8:11])
    assert (cut.text, cut.cut_short) == (text[: text.index(text[8:11])], False) and len(cut.token_ids) < 20
    assert reply(do_sample=True, seed=1).text == reply(do_sample=True, seed=1).text != text
    conversation.template_options = {"enable_thinking": False}
    assert reply().text != text
    conversation.template_options = {"enable_tinking": False}
    with pytest.raises(ValueError, match="It reads enable_thinking"):
        reply()


@pytest.mark.parametrize("options", [[], ["--temperature", 1]])
def test_logits_that_are_not_numbers_are_one_clear_error(run_cli, tmp_path, options):
    from safetensors.torch import load_file, save_file

    tensors = load_file(write_chat_model(tmp_path) / "model.safetensors")
    tensors["model.norm.weight"][:] = 3.4e38  # Finite as it is stored.
    save_file(tensors, tmp_path / "model.safetensors")
    for low_bit in ([], ["--low-bit", "sym_int8"]):
        status, reply, error = run_cli("chat", tmp_path, "--prompt", "Hello", *options, *low_bit)
        assert (status, reply.strip()) == (1, "") and "NaN or infinite" in error


def test_the_command_line_as_people_type_it(run_cli, chat_model):
    ask, text = ("chat", chat_model, "--max-new-tokens", 8), "你好，请介绍一下你自己"
    assert "--encoding" in run_cli(*ask, "--prompt", os.fsdecode(text.encode("gbk")))[2]
    for given in (["--prompt", os.fsdecode(text.encode("gbk"))], []):
        named = run_cli(*ask, *given, "--encoding", "gbk", stdin=text.encode("gbk"))
        assert named[:2] == run_cli(*ask, "--prompt", text)[:2]
    assert "top_p must be" in run_cli(*ask, "--top-p", 2, stdin=b"Hi")[2]
    assert "lmkin batch" in run_cli(*ask, stdin=b'{"prompt": "a"}\r\n{"prompt": "b"}\r\n')[2]
    assert "Only one --adapter" in run_cli(*ask, "--adapter", "a", "--adapter", "b", stdin=b"Hi")[2]
    replies = [
        run_cli(*ask, "--template-option", f"enable_thinking={x}", stdin=b"Hi")[1] for x in ("False", "false", 1)
    ]
    assert replies[0] == replies[1] != replies[2]


def test_a_huge_text_is_refused_without_encoding_all_of_it(conversation):
    """The offsets of 16 MiB of tokens would take gigabytes."""
    text = "the cat " * 2**21
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 256 tokens"):
            conversation.reply(text)
        assert tracemalloc.get_traced_memory()[1] < 12 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.real_model
def test_speculation_copies_a_text_in_far_fewer_steps_and_changes_nothing(monkeypatch):
    from benchmarks.engine import TASKS

    (model,) = open_models(SMOLLM, low_bit="sym_int8")
    steps, step = [], model.backend.step
    monkeypatch.setattr(model.backend, "step", lambda feeds: steps.append(1) or step(feeds))

    def run(speculate):
        steps.clear()
        conversation = Conversation(model, model.tokenizer, speculate=speculate)
        return conversation.reply(TASKS["copy a text"], max_new_tokens=60, **GREEDY).token_ids, len(steps)

    (plain, plain_steps), (drafted, drafted_steps) = run(False), run(True)
    assert drafted == plain and drafted_steps < plain_steps / 3

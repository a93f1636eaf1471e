"""Every caller gets the same reply, and prompts are reused also by a state that goes back only to snapshots."""

import json
import shutil

import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkin
from lmkin.chat import Conversation
from lmkin.generation.capacity import Capacity
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.request import Request
from tests.generation.support import TEMPLATE, write_chat_model
from tests.generation.test_scheduler import Recurrent
from tests.serving.support import HELLO, scripted, serving
from tests.support import checkpoint, edit_json

OWN_SETTINGS = [
    {},
    {"do_sample": True, "temperature": 1.5, "repetition_penalty": 1.2},
    {"suppress_tokens": list(range(300, 450)), "no_repeat_ngram_size": 1, "min_new_tokens": 3, "stop_strings": "e"},
    {"do_sample": True, "typical_p": 0.5, "bad_words_ids": [[n] for n in range(200)], "sequence_bias": [[[400], 3.0]]},
]
TEXTS = st.sampled_from(["Hello", "the cat the cat the", "你好 </s>"])
OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 99)},
    optional={
        "temperature": st.sampled_from([0.0, 0.7, 1.9]),
        "top_k": st.sampled_from([0, 5]),
        "top_p": st.just(0.8),
        "min_p": st.just(0.1),
        "repetition_penalty": st.just(1.3),
    },
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


def with_settings(base, folder, own):
    edit_json(shutil.copytree(base, folder) / "generation_config.json", **own)
    return folder


def batched(folder, messages, scratch, **options):
    (scratch / "in.jsonl").write_text(json.dumps({"messages": messages}))
    out = lmkin.batch(folder, scratch / "in.jsonl", scratch / "out.jsonl", overwrite=True, **options)
    return json.loads(out.read_text("utf-8"))["reply"]


def served(client, messages, limit, **options):
    answer = client.chat.completions.create(model="base", messages=messages, max_tokens=limit, extra_body=options)
    return answer.choices[0].message.content


@pytest.mark.parametrize("low_bit", [None, "sym_int8"], ids=["transformers", "engine"])
@pytest.mark.parametrize("own", OWN_SETTINGS, ids=["greedy", "samples", "bans", "typical"])
def test_every_caller_gives_the_same_reply(base, tmp_path, run_cli, own, low_bit, monkeypatch):
    monkeypatch.setenv("LMKIN_FAST_PATH", "1" if low_bit else "0")
    folder = with_settings(base, tmp_path / "model", own)
    (model,) = open_models(folder, low_bit=low_bit)
    assert (model.module is None) == bool(low_bit)
    conversation = Conversation(model, model.tokenizer)

    @settings(max_examples=6)
    @given(earlier=st.lists(TEXTS, max_size=1), text=TEXTS, options=OPTIONS)
    def check(earlier, text, options):
        history = [{"role": role, "content": one} for one in earlier for role in ("user", "assistant")]
        messages, conversation.messages = [*history, {"role": "user", "content": text}], list(history)
        reply = conversation.reply(text, max_new_tokens=8, **options).text
        assert served(client, messages, 8, **options) == reply
        assert batched(folder, messages, tmp_path, max_new_tokens=8, low_bit=low_bit, **options) == reply
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in {**options, "low_bit": low_bit}.items()]
        if not history:
            typed = run_cli("chat", folder, "--prompt", text, "--max-new-tokens=8", *flags[: None if low_bit else -1])
            assert typed[1] == reply + "\n"

    with serving({"base": model}) as client:
        check()


def test_a_vendors_chat_gives_the_servers_reply(through_transformers):
    (model,) = open_models(checkpoint("baichuan2-7b"), dtype="float32")

    @settings(max_examples=8)
    @given(options=OPTIONS)
    def check(options):
        reply = model.module.chat(model.tokenizer, HELLO, max_new_tokens=6, **options)
        assert served(client, HELLO, 6, **options) == reply.lstrip("\n ")

    with serving({"base": model}) as client:
        check()


@pytest.mark.parametrize("own", [OWN_SETTINGS[2] | {"stop_strings": None}, {"num_beams": 8}], ids=["bans", "beams"])
def test_a_checkpoints_settings_give_what_generate_gives_through_every_caller(
    base, tmp_path, own, through_transformers
):
    folder = with_settings(base, tmp_path / "model", own)
    (model,) = open_models(folder)
    reply = Conversation(model, model.tokenizer).reply("Hello", max_new_tokens=20)
    expected = model.module.generate(torch.tensor([reply.prompt_ids]), max_new_tokens=20)[0, len(reply.prompt_ids) :]
    assert reply.token_ids == expected.tolist() != Conversation.open(base).reply("Hello", max_new_tokens=20).token_ids
    assert batched(folder, HELLO, tmp_path, max_new_tokens=20) == reply.text
    with serving({"base": model}) as client:
        assert served(client, HELLO, 20) == reply.text
        if "num_beams" in own:
            with pytest.raises(openai.BadRequestError, match="logprobs cannot be combined with num_beams"):
                served(client, HELLO, 20, logprobs=True)


def test_a_model_that_samples_and_names_no_top_k_has_fifty(base):
    (model,) = open_models(base, low_bit="sym_int8")
    with serving({"base": model}) as client:
        plain, fifty, every = (
            served(client, HELLO, 20, temperature=2, seed=0, **top) for top in ({}, {"top_k": 50}, {"top_k": -1})
        )
    assert plain == fifty != every


@pytest.mark.parametrize("opening", ["", " thinking:"], ids=["plain", "a prompt that the history lacks"])
def test_a_recurrent_state_reuses_the_last_turn_an_edited_turn_and_a_system_prompt(base, opening):
    (model,) = open_models(base)
    model.tokenizer.chat_template = TEMPLATE + opening
    model = scripted(model, [*range(300, 330), model.stop_ids[0]], Recurrent, context_length=2000)
    pipeline = Pipeline(model, Capacity.of(1, "1GB"))

    def computed(*texts):
        roles = ["system", *["user", "assistant"] * 3]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        pipeline.add(answer := Answer(model, Request(messages=messages)))
        model.backend.steps.clear()
        while pipeline:
            pipeline.step()
        assert model.backend.prompts[-1] == answer.reply.prompt_ids
        left = len(answer.reply.prompt_ids) - answer.reply.reused
        assert sum(map(sum, model.backend.steps)) == left + 30
        return left

    system, question, rewritten = "the cat " * 60, "the dog " * 60, "a rewritten reply"
    assert computed(system, question) > 240
    assert computed(system, question, rewritten, question) < computed("A" + system, question) * 0.7
    for texts in ([question, rewritten, question, rewritten, "Hi"], [question, rewritten, "你好"], ["Hi"], [question]):
        assert computed(system, *texts) < 60

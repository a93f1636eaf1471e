"""One profile for every job: what is taught, prompted, read and exported are the same tokens."""

import json

import gguf
import numpy as np
import openai
import pytest

import lmkin
from lmkin.chat import Conversation
from lmkin.data.chat_setup import declare_reasoning, set_up_chat
from lmkin.data.examples import Example, Message
from lmkin.data.tokens import UNTRAINED, tokenize
from lmkin.errors import UsageError
from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.text.encoding import encode_prompt, reply_format
from lmkin.text.loading import load_tokenizer
from tests.serving.support import HELLO, scripted, serving
from tests.support import checkpoint, edit_json, write_llama
from tests.text.support import CHANNELS, READABLE, UNREADABLE, template
from tests.tuning import templates
from tests.tuning.templates import byte_tokenizer

TOKENS = ["<|open|>", "<|close|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
TOKENS += ["<|called|>", "<|q|>", "<|other|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": SCHEMA}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "42", "days": 2}'}}
OPENS = template("", thought="", prompt="<think>\n")
SWITCHED = template(
    "",
    thought="{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
    prompt="<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}",
)
NAMED = [{"name": "default", "template": templates.PLAIN}, {"name": "tool_use", "template": READABLE["json in tags"]}]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def tokenizer_for(source):
    """All markers are control tokens, and the end token is none of the template's."""
    return byte_tokenizer(source, TOKENS, [], end="<|eos|>")


def prompt(source, *messages, **options):
    tokenizer = tokenizer_for(source)
    return tokenizer.decode(encode_prompt(tokenizer, messages, **options))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose vocabulary is that of `tokenizer_for`."""
    made = write_llama(tmp_path_factory.mktemp("model"), vocab_size=288, eos_token_id=None, bos_token_id=None)
    for name in ("tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        (made / name).unlink(missing_ok=True)
    tokenizer_for(templates.PLAIN).save_pretrained(made)
    return made


@pytest.fixture(scope="module")
def writing(folder):
    (model,) = open_models(folder)

    def writing(source, reply):
        tokenizer = tokenizer_for(source)
        ids = [*tokenizer.encode(reply), tokenizer.convert_tokens_to_ids("<|other|>")]  # It never stops by itself.
        return scripted(model, ids, tokenizer=tokenizer, context_length=2000)

    return writing


def both_ways(client, **asked):
    """The choice as it is answered, and as the client puts it together from a stream."""
    asked = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 400} | asked
    with client.chat.completions.stream(**asked) as stream:
        streamed = [event for event in stream if event.type == "chunk"][-1].snapshot
    return [client.chat.completions.create(**asked).choices[0], streamed.choices[0]]


@pytest.mark.parametrize("name", ["xml", "own quotes", "channels"])
def test_control_tokens_mark_reasoning_and_calls_and_the_template_ends_the_turn(writing, name):
    message = says("assistant", "", reasoning_content="Hm.", tool_calls=[{"function": {"name": "weather"}}])
    message["tool_calls"][0]["function"]["arguments"] = {"city": "42", "days": 2}
    tokenizer = tokenizer_for(READABLE[name])
    asked, answered = (
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_open)
        for messages, is_open in ((HELLO, True), ([*HELLO, message], False))
    )
    with serving({"m": writing(READABLE[name], answered.removeprefix(asked))}) as client:
        for choice in both_ways(client, tools=TOOLS):
            assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
            assert not choice.message.content
            assert [call.function.arguments for call in choice.message.tool_calls] == [CALL["function"]["arguments"]]


def test_tools_are_refused_where_calls_could_not_be_read(writing):
    with serving({"m": writing(UNREADABLE["escaped"], "Hi<|close|>")}) as client:
        assert both_ways(client)[0].message.content == "Hi"
        with pytest.raises(openai.BadRequestError, match="does not offer the model tools") as raised:
            both_ways(client, tools=TOOLS)
    assert raised.value.param == "tools"


@pytest.mark.parametrize(("value", "cause"), [("[" * 500 + "]" * 500, "nested"), (r'"\ud800"', "surrogate|hex escape")])
def test_arguments_that_nothing_could_take_are_a_clear_error(writing, value, cause):
    arguments = f'{{"city": {value}}}'
    reply = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call><|close|>'
    call = CALL | {"function": {"name": "weather", "arguments": arguments}}
    with serving({"m": writing(READABLE["json in tags"], reply)}) as client:
        for messages in (HELLO, [*HELLO, says("assistant", "", tool_calls=[call]), says("tool", "", tool_call_id="a")]):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.chat.completions.create(model="m", messages=messages, tools=TOOLS, temperature=0)


def test_a_stop_string_waits_for_the_answer_which_keeps_its_indentation(writing):
    with serving({"m": writing(OPENS, "a\n\nb\n</think>\n\n    c\n\nd<|close|>")}) as client:
        for choice in both_ways(client, stop=["\n\n"]):
            assert (choice.message.reasoning_content, choice.message.content) == ("a\n\nb", "    c")


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "codeshell-7b"])
def test_indentation_survives_a_formats_own_space(variant):
    (model,) = open_models(checkpoint(variant))
    tokenizer = load_tokenizer(resolve(checkpoint(variant)))
    ids = tokenizer.apply_chat_template([*HELLO, says("assistant", "    it")])["input_ids"]
    opening = encode_prompt(model.tokenizer, HELLO)
    chat = Conversation(scripted(model, [*ids[len(opening) :], model.stop_ids[0]]), model.tokenizer)
    assert chat.reply("Hello", do_sample=False).text == "    it"


@pytest.mark.parametrize(
    ("source", "start", "ending", "rest", "expected"),
    [
        (templates.PLAIN, {"content": "It is"}, "assistant\nIt is", " dry<|close|>", (None, " dry")),
        (OPENS, {"content": "It is"}, "assistant\n<think>\n</think>\n\nIt is", " dry<|close|>", (None, " dry")),
        (OPENS, {"content": "<think>So"}, "assistant\n<think>\nSo", " it</think>Dry<|close|>", (" it", "Dry")),
        (CHANNELS, {"content": "It"}, "assistant<|channel|>final<|message|>It", " is<|return|>", (None, " is")),
    ],
)
def test_a_final_message_of_the_assistants_is_continued(writing, source, start, ending, rest, expected):
    with serving({"m": (model := writing(source, rest))}) as client:
        message = both_ways(client, messages=[*HELLO, {"role": "assistant"} | start])[0].message
    assert model.tokenizer.decode(model.backend.prompts[-1]).endswith(ending)
    assert (getattr(message, "reasoning_content", None), message.content) == expected


def test_a_conversation_goes_on_after_channels(writing):
    reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>"
    chat = Conversation(model := writing(CHANNELS, reply), model.tokenizer)
    assert [chat.reply(text, do_sample=False).text for text in "ab"] == ["<think>\nHm\n</think>\n\nYes"] * 2
    assert "final<|message|>Yes<|end|><|start|>user" in model.tokenizer.decode(model.backend.prompts[-1])


STRICT = (
    "{% for m in messages %}{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ m.role }}: {{ m.content }}|{% endfor %}"
)


@pytest.mark.parametrize("source", [STRICT, STRICT.replace("in messages", "in messages if m.role != 'system'")])
def test_no_message_is_lost_or_refused_for_its_place(source):
    roles = ["system", "developer", "user", "user", "assistant", "system", "user", "system"]
    messages = [says(role, str(place)) for place, role in enumerate(roles)]
    assert prompt(source, *messages) == "user: 0\n\n1\n\n2\n\n3|assistant: 4|user: 5\n\n6\n\n7|"


def test_a_system_message_that_goes_with_the_last_question_survives_a_result():
    loop = [says("system", "Be brief"), *HELLO, says("assistant", "", tool_calls=[CALL]), says("tool", "Dry")]
    assert prompt(templates.MOVING, *loop).count("Be brief") == 1


@pytest.mark.parametrize("name", ["bare json", "channels"])
def test_two_calls_go_in_one_at_a_time_each_with_its_result(name):
    other = {"id": "b", "function": {"name": "clock", "arguments": "{}"}}
    results = [says("tool", "Noon", tool_call_id="b"), says("tool", "Dry", tool_call_id="a")]
    text = prompt(READABLE[name], *HELLO, says("assistant", "", tool_calls=[CALL, other]), *results)
    assert text.index("weather") < text.index("Dry") < text.index("clock") < text.index("Noon")


def taught(folder, tokenizer, *examples):
    """For each trained run, its context and itself."""
    chat = set_up_chat(resolve(folder), tokenizer)
    declare_reasoning(examples, tokenizer)
    sequences = tokenize(examples, tokenizer, chat, skip_bad=False, path=folder, max_length=2000).examples
    runs = []
    for one in sequences:
        edges = np.flatnonzero(np.diff([0, *(one.targets != UNTRAINED), 0]))
        runs += [(one.ids[: start + 1], one.targets[start:end]) for start, end in edges.reshape(-1, 2)]
    return [tuple(map(tokenizer.decode, run)) for run in runs]


def exchanges(*replies, **extras):
    return Example(
        tuple(one for text in replies for one in (Message("user", "Q"), Message("assistant", text, True, extras)))
    )


@pytest.mark.parametrize(
    ("source", "options", "trained"),
    [
        (OPENS, {}, "</think>\n\n{}<|close|>"),
        (SWITCHED, {"enable_thinking": False}, "{}<|close|>"),
        (templates.THINKING, {"enable_thinking": False}, "{}<|close|>"),
        (template("", prompt="<think></think>"), {}, "{}<|close|>"),
        (CHANNELS, {}, "<|channel|>final<|message|>{}<|return|>"),
    ],
    ids=["opens", "switched", "empty block", "closed in the prompt", "channels"],
)
def test_every_reply_is_taught_after_a_prompt_that_is_served(folder, writing, source, options, trained):
    history = [says("user", "Q"), says("assistant", "a"), says("user", "Q")]
    served = [prompt(source, *history[:count], options=options) for count in (1, 3)]
    assert taught(folder, tokenizer_for(source), exchanges("a", "b")) == [
        (context, trained.format(text)) for context, text in zip(served, "ab", strict=True)
    ]
    chat = Conversation(model := writing(source, trained.format("a")), model.tokenizer, template_options=options)
    assert chat.reply("Q", do_sample=False).parts.text == "a"


def test_reasoning_that_is_taught_to_a_plain_template_is_read_as_reasoning(folder):
    tokenizer = byte_tokenizer(templates.PLAIN + "\n")
    assert reply_format(tokenizer).reasoning is None
    (sequence,) = taught(folder, tokenizer, exchanges("a", reasoning_content="r"))
    assert sequence == (prompt(templates.PLAIN, says("user", "Q")), "<think>\nr\n</think>\n\na<|close|>")
    assert reply_format(tokenizer).reasoning == ("<think>\n", "\n</think>\n\n")


@pytest.mark.parametrize(
    ("text", "is_formatted"),
    [
        ("<|open|>user\nA bird?<|close|>\n<|open|>assistant\nA wren.<|close|>\n", True),
        ("<|open|>system\nBe brief.<|close|>\n<|open|>user\nA bird?<|close|>\n", True),
        ("See <|open|>user\nA bird?<|close|>\n", False),
        ("<|open|> starts a turn, and <|close|> ends it.", False),
        ("<|open|>user\nis how a question starts.", False),
    ],
)
def test_only_a_text_that_reads_as_turns_keeps_its_control_tokens(folder, text, is_formatted):
    default = "{{ '<|open|>system\nHelp.<|close|>\n' if messages[0].role != 'system' }}"
    tokenizer = tokenizer_for(default + templates.PLAIN)
    (one,) = tokenize([Example(text=text)], tokenizer, None, skip_bad=False, path=folder, max_length=200).examples
    ids = [one.ids[0], *one.targets]
    assert ids == tokenizer.encode(text) if is_formatted else len(ids) == len(text) + 1


def test_the_template_for_tools_survives_every_job(tmp_path):
    edit_json(
        write_llama(tmp_path / "base", max_position_embeddings=2048) / "tokenizer_config.json", chat_template=NAMED
    )
    record = {"tools": TOOLS, "messages": [*HELLO, says("assistant", "", tool_calls=[CALL])]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    lmkin.tune(tmp_path / "base", tmp_path / "data.jsonl", tmp_path / "adapter", epochs=1)
    lmkin.export_model(tmp_path / "base", tmp_path / "stock", "transformers")
    file = lmkin.export_model(tmp_path / "base", tmp_path / "m.gguf", "gguf")[0]
    assert gguf.GGUFReader(file).fields["tokenizer.chat_templates"].contents() == ["tool_use"]
    for model, adapter in ((tmp_path / "base", tmp_path / "adapter"), (tmp_path / "stock", None), (file, None)):
        tokenizer = open_models(model, [adapter])[0].tokenizer
        assert tokenizer.chat_template == {one["name"]: one["template"] for one in NAMED}
        assert reply_format(tokenizer, with_tools=True).calls


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_llama_cpp_adds_a_start_token_only_where_a_chat_has_one(tmp_path, start):
    edit_json(write_llama(tmp_path / "base") / "tokenizer_config.json", chat_template=start + templates.PLAIN)
    file = lmkin.export_model(tmp_path / "base", tmp_path / "m.gguf", "gguf")[0]
    flag = (reader := gguf.GGUFReader(file, "r+")).fields["tokenizer.ggml.add_bos_token"]
    assert flag.contents() == bool(start)
    flag.parts[flag.data[0]][0] = True
    reader.data.flush()
    tokenizer = open_models(file.rename(tmp_path / "other.gguf"))[0].tokenizer
    ids = encode_prompt(tokenizer, HELLO)
    assert ids[0] == tokenizer.bos_token_id != ids[1]


@pytest.mark.parametrize(
    ("extra", "stops"), [(["<|eom_id|>", "<|end|>"], 2), (["<|return|>", "<|call|>", "<|end|>"], 2), (["<|x|>"], 0)]
)
def test_a_gguf_model_stops_where_llama_cpp_does(tmp_path, extra, stops):
    write_llama(tmp_path, vocab_size=288, eos_token_id=None, bos_token_id=None)
    for name in ("tokenizer.model", "tokenizer_config.json", "generation_config.json"):
        (tmp_path / name).unlink(missing_ok=True)
    byte_tokenizer(None, extra, [], end="<|eos|>").save_pretrained(tmp_path)
    (model,) = open_models(lmkin.export_model(tmp_path, tmp_path / "out" / "m.gguf", "gguf")[0])
    assert set(map(model.tokenizer.backend_tokenizer.id_to_token, model.stop_ids)) == {"<|eos|>", *extra[:stops]}


def test_a_conversation_with_a_loaded_model_has_its_familys_sampling_and_stop_strings():
    model, tokenizer = lmkin.get_model_tokenizer(checkpoint("chatglm2-6b"))[:2]
    assert len({Conversation(model, tokenizer).reply("Hi", max_new_tokens=8, seed=n).text for n in range(3)}) > 1
    model, tokenizer = lmkin.get_model_tokenizer(checkpoint("codeshell-7b"))[:2]
    forced = tokenizer.encode("it|<end>|the", add_special_tokens=False)
    start = len(encode_prompt(tokenizer, HELLO))
    reply = Conversation(model, tokenizer).reply(
        "Hello", max_new_tokens=len(forced), prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - start]]
    )
    assert reply.text == "it"


def test_two_calls_in_one_reply_are_not_taught_as_one(folder):
    example = Example((Message("user", "Q"), Message("assistant", "", True, {"tool_calls": [CALL, CALL]})))
    with pytest.raises(UsageError, match="one call at a time"):
        taught(folder, tokenizer_for(CHANNELS), example)


def test_a_message_that_the_template_would_drop_is_refused():
    turn = "{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    messages = [says("user", "Hi"), says("environment", "It rains.")]
    tokenizer = byte_tokenizer("{% for m in messages %}" + turn)
    assert "It rains." in tokenizer.decode(encode_prompt(tokenizer, messages))
    tokenizer = byte_tokenizer("{% for m in messages if m.role in ('user', 'assistant') %}" + turn)
    with pytest.raises(UsageError, match="leaves out 'environment' messages"):
        encode_prompt(tokenizer, messages)

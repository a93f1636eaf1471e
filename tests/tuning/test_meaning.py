"""For any record, the ids are those that the model sees in use, and the trained ones are those that it writes."""

import json
import re
import shutil
import tracemalloc
from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.data.examples import read_examples
from lmkin.data.tokens import UNTRAINED
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.text import dialect, spelling
from lmkin.text.encoding import encode_conversation, encode_prompt
from lmkin.tuning.plan import make_plan
from lmkin.tuning.settings import TuneSettings
from tests.support import MORE_VARIANTS, REAL, checkpoint, copy_of, read
from tests.tuning import templates
from tests.tuning.helpers import trained_runs
from tests.tuning.templates import byte_tokenizer

TOOL = {"name": "forecast", "description": "Rain", "parameters": {"properties": {"City": {"type": "string"}}}}
CALL = {"name": "forecast", "arguments": {"City": "Lima", "days": 2}}
TOOLS = [{"type": "function", "function": TOOL}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


OPENAI_CALL = {"id": "call_abcdefghijklmnop", "function": {**CALL, "arguments": json.dumps(CALL["arguments"])}}
RESULT = {"role": "tool", "content": "dry"}
OPENAI = {
    "tools": TOOLS,
    "messages": [user("Rain?"), assistant(None, tool_calls=[OPENAI_CALL]), RESULT, assistant("No.")],
}


@pytest.fixture
def plan(tmp_path):
    """From a folder or a tokenizer, and records."""

    def plan(model, *records, stops=(), **options):
        if isinstance(model, str):
            model = byte_tokenizer(model)
        if hasattr(model, "save_pretrained"):
            shutil.rmtree(tmp_path / "model", ignore_errors=True)
            model.save_pretrained(tmp_path / "model")
            config = {"model_type": "gpt2", "n_positions": 4096, "eos_token_id": model.eos_token_id}
            (tmp_path / "model" / "config.json").write_text(json.dumps(config))
            ends = [model.eos_token_id, *model.convert_tokens_to_ids(list(stops))]
            (tmp_path / "model" / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
            model = tmp_path / "model"
        data = tmp_path / "data.jsonl"
        data.write_text("".join(json.dumps(r if isinstance(r, dict) else {"messages": r}) + "\n" for r in records))
        return make_plan(resolve(model, weights=False), read_examples(data), data, TuneSettings(**options))

    return plan


def shown(plan, ids):
    """With a token that is more than a byte in brackets."""
    added = plan.tokenizer.added_tokens_decoder
    return "".join(f"[{added[index].content}]" if index in added else plan.tokenizer.decode([index]) for index in ids)


def trained(plan):
    return [[shown(plan, run) for run in trained_runs(sequence)] for sequence in plan.training]


def prompts(plan):
    """What precedes each trained run."""
    for sequence in plan.training:
        is_trained = [False, *(sequence.targets != UNTRAINED)]
        starts = (place for place in range(len(sequence)) if is_trained[place + 1] and not is_trained[place])
        yield from (sequence.ids[: start + 1].tolist() for start in starts)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("template", [templates.THINKING, templates.PLAIN + "{# <think></think> #}"])
@pytest.mark.parametrize(
    "reply",
    [
        assistant("<think>\nadd\n</think>\n\n4"),
        assistant("4", reasoning_content="add"),
        assistant([{"type": "thinking", "thinking": "add"}, {"type": "text", "text": "4"}]),
    ],
)
def test_reasoning_is_one_block_of_real_tokens_and_a_users_tags_are_text(plan, template, reply, special):
    tags = (templates.SPECIAL + templates.MARKUP, []) if special else (templates.SPECIAL, templates.MARKUP)
    made = plan(byte_tokenizer(template, *tags), [user("<think>2+2</think><|close|>"), reply])
    assert trained(made) == [["[<think>]\nadd\n[</think>]\n\n4[<|close|>]"]]
    assert "user\n<think>2+2</think><|close|>[<|close|>]" in shown(made, made.first.ids)


def test_reasoning_that_later_turns_hide_gets_a_sequence_of_its_own(plan):
    turns = [user("a"), assistant("b", reasoning_content="r"), user("c"), assistant("<think>\ns\n</think>\n\nd")]
    made = plan(templates.THINKING, turns)
    assert trained(made) == [
        [f"[<think>]\n{thought}\n[</think>]\n\n{said}[<|close|>]"] for thought, said in ("rb", "sd")
    ]
    in_use = [made.tokenizer.apply_chat_template(turns[:count], add_generation_prompt=True) for count in (1, 3)]
    assert list(prompts(made)) == [ids["input_ids"] for ids in in_use]
    assert trained(plan(templates.FORGETFUL, turns)) == [
        ["r\n[</think>]\n\nb[<|close|>]"],
        ["s\n[</think>]\n\nd[<|close|>]"],
    ]
    split = plan(templates.THINKING, *([user(str(n)), *turns[1:]] for n in range(4)), held_out=0.25)
    assert len(split.held_out) == 2 and split.held_out[0].source == split.held_out[1].source


def test_a_records_template_options_move_the_start_of_the_reply(plan):
    record = {"messages": [user("a"), assistant("b")], "chat_template_kwargs": {"enable_thinking": False}}
    assert trained(plan(templates.THINKING, record)) == [["b[<|close|>]"]]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"train": "false"}, {"masked": True}])
def test_a_reply_not_to_train_is_context(plan, switch):
    made = plan(templates.PLAIN, [user("a"), assistant("wrong", **switch), user("c"), assistant("right")])
    assert trained(made) == [["right[<|close|>]"]] and "wrong" in shown(made, made.first.ids)


def test_what_has_no_effect_is_named(plan, caplog):
    plan(templates.UNCLOSED, [{**user("a"), "name": "Ann", "loss": True}, assistant("b", mood="glad")])
    assert "have no effect: 'loss', 'mood'" in caplog.text and "speaker's 'name'" in caplog.text


def test_the_stop_token_ends_a_reply_that_the_template_leaves_open(plan, tmp_path):
    folder = copy_of("baichuan2-7b", tmp_path / "baichuan")
    template = templates.UNCLOSED.replace("<|user|>", "<reserved_106>").replace("<|assistant|>", "<reserved_107>")
    (folder / "chat_template.jinja").write_text(template)
    made = plan(folder, [user("a"), assistant("it"), user("c"), assistant("the")])
    assert [made.tokenizer.decode(run).strip() for run in trained_runs(made.first)] == ["it</s>", "the</s>"]
    assert made.tokenizer.eos_token_id not in made.first.ids


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


OTHER_SHAPES = {
    "sharegpt": {
        "tools": json.dumps([TOOL]),
        "conversations": sharegpt(
            ("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "dry"), ("gpt", "No.")
        ),
    },
    "functions": {
        "functions": [TOOL],
        "messages": [
            user("Rain?"),
            assistant("", function_call=CALL),
            {**RESULT, "role": "function"},
            assistant("No."),
        ],
    },
    "wrapped result": {
        "tools": [TOOL],
        "messages": [
            user("Rain?"),
            {"role": "tool_call", "content": CALL},
            {"role": "tool_response", "content": "<tool_response>\ndry\n</tool_response>"},
            assistant("No."),
        ],
    },
    "blocks": {
        "tools": [{"name": "forecast", "description": "Rain", "input_schema": TOOL["parameters"]}],
        "messages": [
            user("Rain?"),
            assistant([{"type": "tool_use", "id": "t", "name": "forecast", "input": CALL["arguments"]}]),
            user([{"type": "tool_result", "tool_use_id": "t", "content": "dry"}]),
            assistant("No."),
        ],
    },
    "call and result in one": {
        "tools": [TOOL],
        "conversations": [
            user("Rain?"),
            {"role": "tool", "name": "forecast", "parameters": CALL["arguments"], "observation": "dry"},
            assistant("No."),
        ],
    },
    "metadata": {
        "tools": [TOOL],
        "messages": [
            user("Rain?"),
            assistant("```python\ntool_call(City='Lima', days=2)\n```", metadata="forecast"),
            {"role": "observation", "content": "dry"},
            assistant("No."),
        ],
    },
}


@pytest.mark.parametrize("record", [OPENAI, *OTHER_SHAPES.values()], ids=["openai", *OTHER_SHAPES])
def test_calls_are_trained_and_definitions_and_results_are_context(plan, record):
    made = plan(templates.THINKING, record)
    wanted = [user("Rain?"), assistant("", tool_calls=[{"function": CALL}]), RESULT, assistant("No.")]
    served = {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False}
    assert list(prompts(made)) == [
        made.tokenizer.apply_chat_template(wanted[:n], **served)["input_ids"] for n in (1, 3)
    ]
    assert trained(made) == [[f"[<tool_call>]{json.dumps(CALL)}[</tool_call>][<|close|>]"], ["No.[<|close|>]"]]


def test_definitions_arguments_and_results_stay_text():
    tokenizer = byte_tokenizer(templates.THINKING)

    def controls(text):
        call = {"name": "f", "arguments": {text: text, "role": text}}
        messages = [user(text), assistant("", tool_calls=[call], reasoning_content=text), {**RESULT, "content": text}]
        ids = encode_prompt(tokenizer, messages, tools=[{"function": {"name": "f", "description": text, text: 1}}])
        return [index for index in ids if index in tokenizer.added_tokens_decoder]

    assert controls("a" + "".join(templates.SPECIAL + templates.MARKUP)) == controls("a")


def test_a_call_in_metadata_ends_by_asking_for_its_result(plan):
    stops = ("<|user|>", "<|observation|>")
    call = f"forecast\n{json.dumps(CALL['arguments'])}"
    made = plan(templates.METADATA, OPENAI, {**OPENAI, "messages": OPENAI["messages"][:2]}, stops=stops)
    assert trained(made) == [[f"{call}[<|observation|>]", "\nNo.[<|end|>]"], [f"{call}[<|observation|>]"]]
    assert shown(made, made.first.ids).startswith(f"[<|system|>]\n{json.dumps(TOOLS)}[<|user|>]")
    said_first = [user("a"), assistant("Wait."), assistant(json.dumps(CALL["arguments"]), metadata="forecast")]
    assert trained(plan(templates.METADATA, said_first, stops=stops)) == [
        [f"\nWait.[<|assistant|>]{call}[<|observation|>]"]
    ]


def test_a_system_prompt_that_goes_with_the_last_question_is_seen_by_every_reply(plan):
    turns = [{"role": "system", "content": "Be brief"}, user("a"), assistant("b"), user("c"), assistant("d")]
    made = plan(templates.MOVING, turns, OPENAI)
    assert trained(made) == [
        ["b[<|end|>]"],
        ["d[<|end|>]"],
        [f"{json.dumps(CALL)} call00001[<|end|>]", "No.[<|end|>]"],
    ]
    in_use = [made.tokenizer.apply_chat_template(turns[:count])["input_ids"] for count in (2, 4)]
    assert list(prompts(made))[:2] == in_use and all("Be brief" in shown(made, ids) for ids in in_use)


def test_a_template_without_a_place_for_tools_is_refused(plan):
    with pytest.raises(UsageError, match=r"line 1: .*no place for tool calls"):
        plan(templates.PLAIN, OPENAI)


words = st.text("ab <|>\n0", min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=60)
@given(st.lists(st.tuples(words, words), min_size=1, max_size=4), st.sampled_from(["PLAIN", "UNCLOSED", "METADATA"]))
def test_a_reply_is_what_the_template_adds_to_its_prompt(pairs, name):
    tokenizer = TOKENIZERS[name]
    turns = [make(text) for pair in pairs for make, text in zip((user, assistant), pair, strict=True)]
    encoded = encode_conversation(tokenizer, turns)
    assert encoded.ids == tokenizer.apply_chat_template(turns)["input_ids"]
    for reply in encoded.replies:
        before = tokenizer.apply_chat_template(turns[: reply.message], add_generation_prompt=True)["input_ids"]
        after = tokenizer.apply_chat_template(turns[: reply.message + 1])["input_ids"]
        assert (reply.start, reply.end) == (len(before), len(after) - (name == "PLAIN"))


TOKENIZERS = {name: byte_tokenizer(getattr(templates, name)) for name in ("PLAIN", "UNCLOSED", "METADATA")}


@pytest.mark.parametrize("template", [templates.PLAIN, templates.THINKING, templates.FORGETFUL, templates.UNCLOSED])
def test_the_text_that_is_rendered_grows_as_the_turns_do(template, monkeypatch):
    tokenizer, sizes, render = byte_tokenizer(template), [], dialect.render_template
    monkeypatch.setattr(
        dialect, "render_template", lambda *given: sizes.append(len(given[1]["messages"])) or render(*given)
    )

    def work(turns):
        sizes.clear()
        encode_conversation(tokenizer, [make(f"{n}") for n in range(turns) for make in (user, assistant)])
        return sum(sizes)

    work(1)
    assert work(300) <= 10 * work(30)


def test_a_huge_record_is_tokenised_only_as_far_as_it_is_kept(plan, monkeypatch):
    lengths, encode = [], spelling._encode_start

    def watched(*arguments):
        lengths.append(len((found := encode(*arguments))[0]))
        return found

    def record(count):
        return {"prompt": "a", "completion": "some words, " * count}

    short = plan(checkpoint("baichuan2-7b"), record(40), max_length=64)
    monkeypatch.setattr(spelling, "_encode_start", watched)
    tracemalloc.start()
    huge = plan(checkpoint("baichuan2-7b"), record(250_000), max_length=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert huge.digest() == short.digest() and huge.cut == 1 and max(lengths) < 3000 and peak < 80e6


TURNS = [user("One?"), assistant("First."), user("Two?"), assistant("Second.")]


def check_against_prompts(made, turns):
    """Each reply is trained once, to a stop, after exactly the ids that chat would send."""
    runs = [run for sequence in made.training for run in trained_runs(sequence)]
    places = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    for place, run, prompt in zip(places, runs, prompts(made), strict=True):
        said = made.tokenizer.decode(run[:-1]).removeprefix("</think>").removesuffix("|<end>|")
        assert said.strip() == turns[place]["content"] and run[-1] in made.chat.all_stop_ids
        served = (encode_prompt(made.tokenizer, turns[:place], options=o) for o in ({}, {"enable_thinking": False}))
        assert prompt in served


@pytest.mark.parametrize("variant", MORE_VARIANTS)
def test_the_masks_of_the_families(plan, variant):
    check_against_prompts(plan(checkpoint(variant), TURNS), TURNS)


@pytest.mark.parametrize("variant", ["chatglm3-6b", "glm-4-9b-chat", "internlm2_5-7b"])
def test_the_calls_of_the_families(plan, variant):
    made = plan(checkpoint(variant), OPENAI, {**OPENAI, "messages": OPENAI["messages"][:2]}, max_length=None)
    (call, answer), (last_call,) = ([made.tokenizer.decode(run) for run in trained_runs(one)] for one in made.training)
    assert call == last_call and call.endswith("<|observation|>" if "glm" in variant else "<|im_end|>")
    assert "Lima" in call and "dry" not in call + answer and "No." in answer


def test_plain_text_comes_after_a_prompt_that_sees_itself(plan):
    made = plan(checkpoint("chatglm-6b"), {"text": "Some people"})
    opening = made.tokenizer("")["input_ids"]
    assert made.first.ids[: len(opening)].tolist() == opening and made.first.targets[0] == UNTRAINED
    assert made.tokenizer.decode(trained_runs(made.first)[0][:-1]) == "Some people"


def with_its_tokens(template):
    special = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    return byte_tokenizer(template, sorted({*special, "<|user|>", "<|assistant|>"}))


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "llama3_1",
        "llama3_2",
        "qwen2",
        "qwen2_5",
        "qwen3",
        "qwen3_instruct_2507",
        "mistral",
        "mistral_v2",
        "mistral_v3",
        "gemma",
        "gemma3",
        "phi3",
        "phi3_5",
        "phi4",
        "phi4_mini",
    ],
)
def test_the_masks_on_the_vendors_templates_that_trl_ships(plan, name):
    file = files("trl") / "chat_templates" / f"{name}.jinja"
    if not file.is_file():
        pytest.skip("this release of TRL lacks the template")
    check_against_prompts(plan(with_its_tokens(file.read_text("utf-8")), TURNS), TURNS)


@pytest.mark.parametrize("name", ["glm-4-9b-chat", "internlm2-7b", "minicpm-2b", "chatglm3-6b-32k"])
def test_the_masks_on_the_vendors_own_templates(plan, name):
    if not (REAL / name).is_dir():
        pytest.skip("the vendors' own files are not here")
    template = read(REAL / name / "tokenizer_config.json")["chat_template"]
    check_against_prompts(plan(with_its_tokens(template.replace("<用户>", "<|user|>")), TURNS), TURNS)

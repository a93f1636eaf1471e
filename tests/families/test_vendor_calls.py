"""The calls in the vendors' READMEs and tuning scripts."""

from functools import cache

import pytest
import torch
from transformers import GenerationConfig

import lmkin
from lmkin import lowbit
from lmkin.text.encoding import encode_conversation
from tests.support import ALL_VARIANTS, checkpoint, read, real_folder, reference

CHATS = [variant for variant in ALL_VARIANTS if variant != "baichuan-7b"]
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6}


@cache
def load(variant):
    return lmkin.get_model_tokenizer(checkpoint(variant), "float32")[:2]


def cases(variant):
    return read(reference(variant) / "expected.json")["chat"]["cases"]


def ask(variant, model, tokenizer, messages, stream=False):
    """Each vendor's own way. Gives the reply and the history, or those of each step."""
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    *earlier, query = (message["content"] for message in messages[bool(system) :])
    pairs = list(zip(earlier[::2], earlier[1::2], strict=True))
    if variant.startswith(("baichuan", "codeshell")):
        arguments = (tokenizer, messages) if "baichuan" in variant else (query, pairs, tokenizer)
        result = model.chat(*arguments, stream=stream, generation_config=GenerationConfig(**GREEDY))
        return [(text, None) for text in result] if stream else (result, None)
    own = {"history": messages[:-1] if variant.startswith(("chatglm3", "glm-4", "minicpm")) else pairs}
    if variant.startswith("qwen"):
        own |= {"system": system} if system else {}
        if stream:
            return [(text.strip(), None) for text in model.chat_stream(tokenizer, query, **own, **GREEDY)]
    if variant.startswith("internlm2") or (system and variant.startswith("internlm")):
        own["meta_instruction"] = system or ""
    if stream:
        return list(model.stream_chat(tokenizer, query, **own, **GREEDY))
    return model.chat(tokenizer, query, **own, **GREEDY)


class Script:
    """A logits processor that makes a model write these tokens."""

    def __init__(self, ids):
        self.ids = list(ids)

    def __call__(self, _, scores):
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor([self.ids.pop(0)]), 0)


def scripted(tokenizer, text):
    return [Script(tokenizer.encode(text, add_special_tokens=False))]


@pytest.mark.parametrize("variant", CHATS)
def test_chat_sends_the_reference_ids_and_returns_what_generate_wrote(variant):
    model, tokenizer = load(variant)
    for case in cases(variant):
        seen = []
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids, seen=seen: seen.append(ids[0])):
            reply, history = ask(variant, model, tokenizer, case["messages"])
        assert seen[0].tolist() == [case["ids"]]
    written = model.generate(seen[0], attention_mask=torch.ones_like(seen[0]), **GREEDY)[0, len(case["ids"]) :]
    has_roles = variant.startswith(("chatglm3", "glm-4"))
    assert reply and reply.strip() == tokenizer.decode(written, skip_special_tokens=not has_roles).strip()
    if history and isinstance(history[-1], dict):
        assert history[:-1] == case["messages"] and history[-1]["content"] == reply
    elif history:
        assert (
            history[-1] == (case["messages"][-1]["content"], reply) and len(history) == (len(case["messages"]) + 1) // 2
        )
    if variant != "minicpm-2b":
        assert ask(variant, model, tokenizer, case["messages"], stream=True)[-1][0] == reply


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm-6b", "glm-4-9b-chat", "internlm2-7b", "codeshell-7b"])
def test_a_low_bit_model_chats(variant):
    model, tokenizer = lowbit.AutoModel.from_pretrained(checkpoint(variant), load_in_4bit=True), load(variant)[1]
    messages = cases(variant)[2]["messages"]
    reply = ask(variant, model, tokenizer, messages)[0]
    assert reply and ask(variant, model, tokenizer, messages, stream=True)[-1][0] == reply


def test_qwen_stops_after_a_script_has_replaced_its_generation_config():
    model, tokenizer, folder = lmkin.get_model_tokenizer(checkpoint("qwen-7b"), fp16=True, use_flash_attn=False)
    assert model.dtype == torch.float16
    model.generation_config = GenerationConfig.from_pretrained(folder)
    reply = model.chat(tokenizer, "Hi", history=None, logits_processor=scripted(tokenizer, "Yes<|im_end|>no"))
    assert reply == ("Yes", [("Hi", "Yes")])
    steps = model.chat_stream(tokenizer, "Hi", None, logits_processor=scripted(tokenizer, "a 😀 b<|im_end|>"))
    steps = list(steps)
    assert len(steps) > 2 and steps[-1] == "a 😀 b" and all(steps[-1].startswith(step) for step in steps)
    options = {"stop_words_ids": [tokenizer.encode(" Observation:")], "append_history": False}
    script = scripted(tokenizer, "Act Observation: more")
    assert model.chat(tokenizer, "Hi", [], logits_processor=script, **options) == ("Act Observation:", [])


def test_qwen_keeps_the_rounds_that_fit_its_window():
    (model, tokenizer), seen = load("qwen-7b"), []
    latest = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    length = len(tokenizer.apply_chat_template(latest)["input_ids"]) - 1  # The vendor counts no last line break.
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(tokenizer.decode(ids[0][0]))
    ):
        for window in (length + 1, length):
            model.chat(tokenizer, "e", [("a", "b"), ("c", "d")], max_window_size=window, max_new_tokens=1)
    assert [[f"\n{text}<" in prompt for text in "ace"] for prompt in seen] == [
        [False, True, True],
        [False, False, True],
    ]


def test_codeshell_stops_at_its_marker_and_never_shows_it():
    model, tokenizer = load("codeshell-7b")
    text = " a | b|<end>|## human: more"
    assert model.chat("Hi", [], tokenizer, logits_processor=scripted(tokenizer, text)) == "a | b"
    steps = list(model.chat("Hi", [], tokenizer, stream=True, logits_processor=scripted(tokenizer, text)))
    assert steps[-1] == "a | b" and all(steps[-1].startswith(step) for step in steps)
    assert model.build_chat_input("你好", [], tokenizer).tolist() == [cases("codeshell-7b")[0]["ids"]]


def test_chatglm_6b_widens_punctuation_in_chinese():
    model, tokenizer = load("chatglm-6b")
    assert model.chat(tokenizer, "Hi", logits_processor=scripted(tokenizer, "你好，a, b<eop>"))[0] == "你好，a, b"


@pytest.mark.parametrize(
    ("variant", "call"),
    [
        ("chatglm3-6b", " ```python\ntool_call(city='北京', days=2)\n```"),
        ("glm-4-9b-chat", '{"city": "北京", "days": 2}'),
    ],
)
def test_a_tools_call_is_parsed_and_goes_back_in_as_it_was_written(variant, call):
    model, tokenizer = load(variant)
    tool = {"type": "function", "function": {"name": "weather"}}
    history = [{"role": "system", "content": "Use them.", "tools": [tool]}]
    script = scripted(tokenizer, f"\n Let me see.<|assistant|>weather\n{call}<|observation|>")
    reply, history = model.chat(tokenizer, "Rain?", history=history, logits_processor=script)
    arguments = {"city": "北京", "days": 2}
    assert reply == {"name": "weather", "parameters": arguments}
    theirs = tokenizer.build_chat_input("Dry.", history=history, role="observation")["input_ids"][0].tolist()
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    standard = [
        {"role": "assistant", "content": "Let me see.", "tool_calls": calls},
        {"role": "tool", "content": "Dry."},
    ]
    assert encode_conversation(tokenizer, history[:2] + standard, add_generation_prompt=True).ids == theirs
    unsafe = "weather\n```python\ntool_call(city=__import__('os').getcwd())\n```"
    assert set(model.process_response(unsafe, history)[0]) == {"name", "content"}


def test_the_tool_prompts_are_the_vendors(tmp_path):
    folder = real_folder("glm-4-9b-chat", tmp_path)
    tokenizer, vendors = lmkin.get_model_tokenizer(folder, load_model=False)[1], read(folder / "tokenizer_config.json")
    function = {"type": "function", "function": {"name": "天气", "parameters": {"type": "object"}}}
    question = {"role": "user", "content": "Hi"}
    for tools in ([function, function], [{"type": "python"}, function, {"type": "cogview"}]):
        messages = [{"role": "system", "content": "", "tools": tools}, question]
        wanted = tokenizer.apply_chat_template(messages, chat_template=vendors["chat_template"], tokenize=False)
        assert tokenizer.chat_template != vendors["chat_template"]
        assert tokenizer.apply_chat_template(messages, tokenize=False) == wanted
        assert tokenizer.apply_chat_template([question], tools=tools, tokenize=False) == wanted


def test_internlm2_writes_tools_as_its_vendor_documents():
    tools = [{"type": "function", "function": {"name": "f"}}]
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"city": "上海"}}}]
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": "A", "tool_calls": calls},
        {"role": "tool", "content": "22"},
    ]
    assert load("internlm2-7b")[1].apply_chat_template(messages, tools=tools, tokenize=False) == (
        "<s><|im_start|>system\nS<|im_end|>\n"
        '<|im_start|>system name=<|plugin|>\n[\n    {\n        "name": "f"\n    }\n]\n<|im_end|>\n'
        "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|action_start|><|plugin|>\n"
        '{"name": "f", "parameters": {"city": "上海"}}<|action_end|><|im_end|>\n'
        "<|im_start|>environment name=<|plugin|>\n22<|im_end|>\n"
    )


@pytest.mark.parametrize("variant", ["chatglm2-6b", "chatglm3-6b"])
def test_past_key_values_change_nothing_but_the_work(variant):
    (model, tokenizer), lengths = load(variant), []
    *_, (_, history, past) = model.stream_chat(tokenizer, "Hello", return_past_key_values=True, **GREEDY)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].shape[1])):
        *_, continued = model.stream_chat(tokenizer, "More", history, past_key_values=past, **GREEDY)
        read_again, lengths[:] = lengths[0], []
        assert model.chat(tokenizer, "More", history, **GREEDY) == continued
    assert read_again < lengths[0]
    with pytest.raises(ValueError, match="together"):
        model.stream_chat(tokenizer, "More", past_key_values=past)


def test_the_tokenizers_helpers_give_the_reference_ids():
    def pairs(case):
        texts = [message["content"] for message in case["messages"]]
        return texts[-1], list(zip(texts[:-1:2], texts[1::2], strict=True))

    tokenizer, case = load("chatglm2-6b")[1], cases("chatglm2-6b")[3]
    assert tokenizer.encode(text=tokenizer.build_prompt(*pairs(case))) == case["ids"]
    for variant, start in (("chatglm3-6b", "sop"), ("glm-4-9b-chat", "<sop>")):
        tokenizer, case = load(variant)[1], cases(variant)[2]
        ids = [tokenizer.get_command("[gMASK]"), tokenizer.get_command(start)]
        for message in case["messages"]:
            ids += tokenizer.build_single_message(message["role"], "", message["content"])
        assert [*ids, tokenizer.get_command("<|assistant|>")] == case["ids"]
        inputs = tokenizer.build_chat_input(case["messages"][-1]["content"], history=case["messages"][:-1])
        assert load(variant)[0].generate(**inputs, **GREEDY)[0, :-6].tolist() == case["ids"]
        assert tokenizer.get_command("<eos>") == tokenizer.eos_token_id
    (model, tokenizer), case = load("internlm2-7b"), cases("internlm2-7b")[3]
    assert model.build_inputs(tokenizer, *pairs(case))["input_ids"].tolist() == [case["ids"]]
    tokenizer, case = load("minicpm-2b")[1], cases("minicpm-2b")[3]
    assert tokenizer(tokenizer.apply_chat_template(case["messages"], tokenize=False))["input_ids"] == case["ids"]
    tokenizer, ids = load("qwen-7b")[1], read(reference("qwen-7b") / "expected.json")["tokenizer"]["special_token_ids"]
    named = (tokenizer.eod_id, tokenizer.im_start_id, tokenizer.im_end_id)
    assert named == (ids["<|endoftext|>"], ids["<|im_start|>"], ids["<|im_end|>"])
    assert tokenizer.eod_id not in tokenizer.encode("<|endoftext|>", allowed_special=set())
    assert tokenizer.encode("<|endoftext|>") == [tokenizer.eod_id]


def test_chatglm_6b_is_tuned_as_its_vendors_script_does():
    (model, tokenizer), case = load("chatglm-6b"), cases("chatglm-6b")[0]
    prompt, reply = (tokenizer.encode(text=text, add_special_tokens=False) for text in ("你好", "Hello"))
    ids = tokenizer.build_inputs_with_special_tokens(prompt, reply)
    assert ids == [*case["ids"], *reply, tokenizer.eos_token_id]
    start, slots = ids.index(tokenizer.bos_token_id), torch.arange(len(ids))
    forbidden = ~((slots < start) | (slots <= slots[:, None]))[None, None]
    positions = torch.stack((slots.clamp_max(start - 1), (slots - start + 1).clamp_min(0)))[None]
    wanted = model(torch.tensor([ids])).logits
    torch.testing.assert_close(model(torch.tensor([ids]), forbidden, positions).logits, wanted)
    torch.testing.assert_close(model(torch.tensor([ids + [tokenizer.pad_token_id] * 3])).logits[:, :-3], wanted)
    with pytest.raises(ValueError, match=r"needs \[gMASK\] and <sop>"):
        model(torch.tensor([prompt]))


def test_what_is_left_out_names_its_replacement():
    for variant in ALL_VARIANTS:
        with pytest.raises(lmkin.LmkinError, match="load_in_4bit=True"):
            load(variant)[0].quantize(4)
    model, tokenizer = load("chatglm2-6b")
    for call, message in (
        (lambda: model.stream_generate(None), "stream_chat"),
        (lambda: model.chat(tokenizer, "Hi", [{"role": "user", "content": "Hi"}]), "pairs"),
        (lambda: load("chatglm3-6b")[0].chat(tokenizer, "Hi", [("a", "b")]), "list of messages"),
        (lambda: model.chat(tokenizer, "Hi " * 20, max_length=10), "max_length=10"),
        (lambda: load("baichuan-7b")[0].chat(load("baichuan-7b")[1], [{"role": "user"}]), "base model"),
        (lambda: lmkin.get_model_tokenizer(checkpoint("chatglm3-6b"), pre_seq_len=128), "pre_seq_len.*LoRA"),
        (lambda: lmkin.get_model_tokenizer(checkpoint("chatglm-6b"), pre_seq_len=128), "pre_seq_len.*LoRA"),
    ):
        with pytest.raises(lmkin.LmkinError, match=message):
            call()


def test_the_loading_keywords_of_chatglms_scripts():
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint("chatglm3-6b"), device="cpu", empty_init=False)
    used = tokenizer.build_chat_input("Hi")["input_ids"].shape[1]
    script = Script([*tokenizer.encode("\nHello world again and again", add_special_tokens=False)])
    left = len(script.ids)
    model.chat(tokenizer, "Hi", max_length=used + 3, logits_processor=[script])
    assert len(script.ids) == left - 3
    assert model.chat(tokenizer, "Hi", num_beams=2, **GREEDY)[0]

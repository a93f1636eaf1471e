"""OpenAI's protocol, through the real client, on the engine and through transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from lmkin.chat import Conversation
from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.text.loading import load_tokenizer
from tests.serving.support import HELLO, serving
from tests.support import load_for_inference

GREEDY = {"model": "base", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module", params=[None, "sym_int8"], ids=["transformers", "engine"])
def low_bit(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMKIN_FAST_PATH", "1" if request.param else "0")
        yield request.param


@pytest.fixture(scope="module")
def models(base, adapters, low_bit):
    opened = open_models(base, [None, *adapters.values()], low_bit=low_bit, dtype="float32")
    assert (opened[0].module is None) == bool(low_bit)
    return dict(zip(["base", *adapters], opened, strict=True))


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client:
        yield client


def said(client, messages=HELLO, **options):
    return client.chat.completions.create(messages=messages, **GREEDY | options).choices[0].message.content


def test_it_lists_its_models_and_is_healthy(client):
    assert [model.id for model in client.models.list()] == ["base", "plain", "rows"]
    assert client.models.retrieve("rows").id == "rows"
    assert client.get(client.server.url.removesuffix("v1") + "health", cast_to=object) == {"status": "ok"}


def test_each_model_replies_as_generate_does(client, base, adapters, low_bit):
    replies = set()
    for name, adapter in {"base": None, **adapters}.items():
        alone = Conversation(*load_for_inference(resolve(base), adapter=adapter, low_bit=low_bit))
        expected = alone.reply("Hello", max_new_tokens=12)
        found = client.chat.completions.create(messages=HELLO, **GREEDY | {"model": name})
        assert (found.model, found.choices[0].message.content) == (name, expected.text)
        assert found.choices[0].finish_reason == ("length" if expected.cut_short else "stop")
        assert found.usage.completion_tokens == len(expected.token_ids)
        replies.add(expected.text)
    assert len(replies) == 3


def test_a_crowd_gets_the_replies_that_each_would_get_alone(client):
    def ask(number):
        messages = [{"role": "user", "content": "the cat " * (number * 3 + 1)}]
        return said(client, messages, model=["base", "plain", "rows"][number % 3], max_tokens=10 + number)

    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(ask, range(9)))
    assert together == [ask(number) for number in range(9)]


def test_a_stream_adds_up_to_the_whole(client):
    asked = {"model": "base", "messages": HELLO, "n": 2, "seed": 3, "temperature": 1, "max_completion_tokens": 9}
    asked |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [entry.bytes for part in parts[1:] for entry in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_sampling_options_and_stop_strings(client, models):
    text = said(client)
    for narrow in ({"top_p": 0.0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1.0}}):
        assert said(client, temperature=2, **narrow) == text
    assert said(client, temperature=2, seed=1) == said(client, temperature=2, seed=1) != text
    stop = text[len(text) // 2 :][:3]
    cut = client.chat.completions.create(messages=HELLO, stop=stop, **GREEDY)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert cut.usage.completion_tokens < 12
    assert said(client, logit_bias={str(models["base"].stop_ids[0]): 100}) == ""


def test_what_reaches_the_template(client, base):
    def prompt_tokens(messages, **options):
        return client.chat.completions.create(messages=messages, **GREEDY, **options).usage.prompt_tokens

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    assert said(client, parts) == said(client)
    plain = prompt_tokens(HELLO)
    assert plain == len(
        load_tokenizer(resolve(base)).apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    )
    for body in ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}):
        assert prompt_tokens(HELLO, extra_body=body) > plain
    assert prompt_tokens([{"role": "user", "content": "Hello</s>"}]) > plain + 1
    system, developer = ([{"role": role, "content": "Hi"}, *HELLO] for role in ("system", "developer"))
    assert said(client, developer) == said(client, system)


def test_an_earlier_turn_is_not_computed_again(client):
    messages = [{"role": "user", "content": "the dog " * 9}]
    first = client.chat.completions.create(messages=messages, **GREEDY)
    messages += [first.choices[0].message, *HELLO]
    second = client.chat.completions.create(messages=messages, **GREEDY)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_offsets_point_into_the_text_where_a_character_takes_several_tokens(client):
    prompt = "the \U0001f989 cat"
    raw = client.completions.with_raw_response.create(model="base", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    scored = json.loads(raw.content)["choices"][0]["logprobs"]
    places = list(zip(scored["tokens"], scored["text_offset"], strict=True))
    assert [offset for token, offset in places if token.startswith("\\x")] == [4] * 4
    assert places[-1][1] == len(prompt) - len(places[-1][0])


def test_completions_score_and_continue_a_text(client, base, low_bit):
    module, tokenizer = load_for_inference(resolve(base), low_bit=low_bit)
    prompt, tokenizer.chat_template = tokenizer("Hello world")["input_ids"], None
    with torch.no_grad():
        ids = module.generate(torch.tensor([prompt]), max_new_tokens=4)[0]
        expected = module(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    asked = GREEDY | {"max_tokens": 4}
    # The client's own types leave out the nulls that OpenAI sends here.
    raw = client.completions.with_raw_response.create(prompt="Hello world", echo=True, logprobs=1, **asked)
    (choice,) = json.loads(raw.content)["choices"]
    first, *scores = choice["logprobs"]["token_logprobs"]
    assert first is None and scores == pytest.approx(expected.tolist(), abs=1e-3)
    assert choice["text"] == "Hello world" + Conversation(module, tokenizer).reply("Hello world", max_new_tokens=4).text

    both = client.completions.create(prompt=[prompt, prompt[:2]], n=2, logprobs=0, **asked)
    assert [one.text == choice["text"].removeprefix("Hello world") for one in both.choices] == [1, 1, 0, 0]
    assert both.usage.prompt_tokens == len(prompt) + 2
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = lenient.completions.create(prompt=prompt, stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == both.choices[0].text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("response_format", {"type": "json_schema", "json_schema": {"name": "a"}}),
        ("tool_choice", "required"),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("audio", {"voice": "x"}),
        ("store", True),
        ("num_ctx", 10**6),
        ("functions", [{"name": "f"}]),
        ("no_such_thing", 1),
        ("chat_template_kwargs", {"enable_tinking": False}),
        ("chat_template_kwargs", {"eos_token": "x"}),
        ("n", 17),
        ("n", True),
        ("max_tokens", 0),
        ("max_completion_tokens", 5),
        ("temperature", -1),
        ("temperature", "1"),
        ("top_logprobs", 2),
        ("stop", ["a"] * 17),
        ("logit_bias", {"608": 1}),
        ("messages", []),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "</s>", "content": "a"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]),
        ("messages", [{"role": "user", "content": "the " * 300}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError) as refused:
        said(client, extra_body={name: value})
    assert name == refused.value.param or name in refused.value.message
    assert refused.value.type == "invalid_request_error"


def test_other_bad_requests_get_openais_error_shape(client, base):
    for name in ("other", str(base), "../base"):
        with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
            said(client, model=name)
    for prompt in ([608], [-1], [[]], [2**70], ["a"] * 257):
        with pytest.raises(openai.BadRequestError, check=lambda error: error.param == "prompt"):
            client.completions.create(prompt=prompt, **GREEDY)
    bodies = (b"", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}')
    for path, body, status in (*(("/completions", body, 400) for body in bodies), ("/embeddings", b"{}", 404)):
        with pytest.raises(openai.APIStatusError) as refused:
            client.post(path, content=body, cast_to=object)
        assert refused.value.status_code == status and refused.value.body["message"]
    assert said(client, user="u", store=False, response_format={"type": "text"}, seed=None) == said(client)


def test_hints_change_nothing(client):
    cached = {"cache_control": {"type": "ephemeral"}}
    hints = {"verbosity": "low", "prompt_cache_retention": "24h", "num_ctx": 64, "reasoning_effort": "low", **cached}
    hints |= {"service_tier": "flex", "prediction": {"type": "content", "content": "a"}, "tools": [], "keep_alive": -1}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello", **cached}], **cached}]
    assert {said(client, messages, stop=stop, extra_body=hints) for stop in ("", [], [""])} == {said(client)}
    penalised = {said(client, extra_body={name: 0.1}) for name in ("repeat_penalty", "repetition_penalty")}
    assert len(penalised) == 1 and said(client) not in penalised


def test_a_schema_without_its_wrapper_is_told_how_to_look(client):
    with pytest.raises(openai.BadRequestError, match="json_schema must look like"):
        said(client, response_format={"type": "json_schema", "json_schema": {"type": "object"}})

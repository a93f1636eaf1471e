"""Templates without transformers, and replies as they stream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

import lmkin
from lmkin.errors import UsageError
from lmkin.text.streaming import TextStream, token_bytes
from lmkin.text.template import render_template, template_variables
from tests.support import ROOT, checkpoint

TURNS = [{"role": "user", "content": " <b>é</b> "}, {"role": "assistant", "content": "好\n", "reasoning": "Hm."}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"b": 1, "a": 2}}}]
EVERY_HELPER = """
{%- set state = namespace(count=0) %}
{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}{{ message.content | trim }}{{ message.reasoning_content }}{{ message.thinking }}{% endgeneration %}
{% endfor %}
{{ state.count }} {{ tools | tojson }} {{ dict(z=1, a=2) | tojson(indent=2, sort_keys=true) }} {{ documents is none }}
{{ strftime_now('%Y') }} {{ bos_token }} {{ absent }} {{ enable_thinking is false }}
"""
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(ROOT.glob("plugins/*/*.jinja"))}


@pytest.mark.parametrize("template", [EVERY_HELPER, *TEMPLATES.values()], ids=["every helper", *TEMPLATES])
def test_a_template_renders_as_in_transformers(template):
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "enable_thinking": False}
    variables |= {"tools": TOOLS} if template == EVERY_HELPER else {}
    messages = [*TURNS, *TURNS, TURNS[0]]
    texts, spans = render_jinja_template(
        [messages], chat_template=template, return_assistant_tokens_mask=True, **variables
    )
    assert render_template(template, {"messages": messages, **variables}) == (texts[0], spans[0])


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') }}",
        "{{ ''.__class__.__mro__[1] }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
        "{{ namespace(_a=1) }}",
        "{{ folder.exists() }}",
        "{{ 1 + 'a' }}",
        "{% if %}",
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_one_clear_error(template):
    with pytest.raises(UsageError, match="chat template"):
        render_template(template, {"messages": TURNS, "folder": ROOT})


def test_a_templates_options_are_the_names_that_it_reads():
    assert template_variables(EVERY_HELPER) >= {"enable_thinking", "tools"}
    assert template_variables(EVERY_HELPER).isdisjoint({"state", "message", "namespace"})


@pytest.fixture(scope="module", params=["qwen-7b", "baichuan2-7b"])
def backend(request):
    return lmkin.get_model_tokenizer(checkpoint(request.param), load_model=False)[1].backend_tokenizer


@given(text=st.text("ab 你🙂\n", max_size=14), stops=st.lists(st.text("ab 🙂", min_size=1, max_size=3), max_size=3))
def test_a_stream_ends_before_the_first_stop_string_and_shows_no_part_of_it(backend, text, stops):
    text = "x" + text
    stream = TextStream(backend, stops=stops)
    pieces = [*map(stream.add, backend.encode(text, add_special_tokens=False).ids), stream.finish()]
    found = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
    assert "".join(pieces) == (text[: found[0][1]] if found else text)
    assert stream.stopped == bool(found)


def test_the_bytes_of_tokens_add_up_to_their_text(backend):
    text = "the naïve 🙂 龘\n"
    ids = backend.encode(text, add_special_tokens=False).ids
    assert b"".join(token_bytes(backend, token) for token in ids).lstrip(b" ") == text.encode()

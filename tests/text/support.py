"""Chat templates of our own, one for each way to write calls, and what a model would write under them."""

import re

from lmkin.text.dialect import Dialect
from lmkin.text.learning import learn_calls, learn_replies
from lmkin.text.reply_parts import Parts, ReplySorter
from lmkin.text.samples import Samples

CONTROLS = re.compile(r"<\|[^<>\s]*\|>|\[[A-Z_]+\]")
TOOLS_TURN = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def template(call, before="", between="", after="", *, macros="", thought=THOUGHT, prompt=""):
    """`call` writes the function `f`, whose arguments `ARGS(...)` goes through as `k` and `v`."""
    call = re.sub(r"(?s)ARGS\((.*)\)SGRA", r"{% for k, v in f.arguments | items %}\1{% endfor %}", call)
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}{% if not loop.first %}{{ '" + between + "' }}{% endif %}"
    )
    calls = (
        "{% if m.tool_calls %}{{ '" + before + "' }}" + calls + call + "{% endfor %}{{ '" + after + "' }}{% endif %}"
    )
    turns = (
        "{% for m in messages %}<|open|>{{ m.role }}\n"
        + thought
        + "{{ m.content }}"
        + calls
        + "<|close|>\n{% endfor %}"
    )
    return macros + TOOLS_TURN + turns + "{% if add_generation_prompt %}<|open|>assistant\n" + prompt + "{% endif %}"


_RAW = "{{ v if v is string else v | tojson }}"
_QUOTING = (
    "{% macro q(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | items %}{{ k }}:{{ q(w) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for w in v %}{{ q(w) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ONE_AT_A_TIME = "{{ raise_exception('One call at a time') if not loop.first else '' }}"
CHANNELS = (
    TOOLS_TURN + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking and (loop.last or m.tool_calls) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt else '' }}"
)
READABLE = {
    "json in tags": template("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n", "\n"),
    "json list": template(
        '{"n": {{ loop.index }}, "tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}',
        *("[CALLS][", ", ", "]"),
    ),
    "arguments first": template('<c>{"arguments": {{ f.arguments | tojson }}, "name": "{{ f.name }}"}</c>'),
    "bare json": template(ONE_AT_A_TIME + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "name as key": template('{"{{ f.name }}": {{ f.arguments | tojson }}}', "<|calls|>[", ", ", "]<|done|>"),
    "name on a line": template(
        "{{ '<|next|>' if m.content or not loop.first }}{{ f.name }}\n{{ f.arguments | tojson }}"
    ),
    "name then json": template("[CALL]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "numbered": template(
        "<|call|>functions.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|called|>",
        *("<|calls|>", "", "<|done|>"),
    ),
    "python": template(
        "{{ f.name }}(ARGS({{ k }}={{ '%r' | format(v) }}{{ '' if loop.last else ', ' }})SGRA)",
        "<|py|>[",
        ", ",
        "]<|yp|>",
    ),
    "bare python": template(
        "{{ f.name }}(ARGS({{ k }}={{ '%r' | format(v) }}{{ '' if loop.last else ', ' }})SGRA)", "[", ", ", "]"
    ),
    "python without escapes": template(
        """{{ f.name }}(ARGS({{ k }}={{ '"' ~ v ~ '"' if v is string else v }}{{ '' if loop.last else ', ' }})SGRA)""",
        *("<|py|>[", ", ", "]<|yp|>"),
    ),
    "xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        "ARGS(<parameter={{ k }}>\n{{ v }}\n</parameter>\n)SGRA</function>\n</tool_call>"
    ),
    "keys and values": template("<call>{{ f.name }}ARGS(<key>{{ k }}</key><value>" + _RAW + "</value>)SGRA</call>"),
    "keys as tags": template('<use tool="{{ f.name }}">ARGS(<{{ k }}>' + _RAW + "</{{ k }}>)SGRA</use>"),
    "typed xml": template(
        '<invoke name="{{ f.name }}">ARGS(<p name="{{ k }}" text="{{ v is string }}">' + _RAW + "</p>)SGRA</invoke>",
        *("<calls>", "\n", "</calls>"),
    ),
    "own quotes": template("<|call|>call:{{ f.name }}{{ q(f.arguments) }}<|called|>", macros=_QUOTING),
    "channels": CHANNELS,
}
UNREADABLE = {
    "no calls": template(""),
    "no name": template("<call>{{ c.id }} {{ f.arguments | tojson }}</call>"),
    "escaped": template("<call {{ f.name }}>ARGS(<p {{ k }}>{{ v | e }}</p>)SGRA</call>"),
    "values alone": template("<call>{{ f.name }}({{ f.arguments.values() | join(', ') }})</call>"),
    "lines": template("<call>{{ f.name }}\nARGS({{ k }}={{ v }}\n)SGRA</call>"),
    "first argument alone": template(
        "<call {{ f.name }}>ARGS({% if loop.first %}<p {{ k }}>{{ v }}</p>{% endif %})SGRA</call>"
    ),
}


def learned(source, stated=None, controls=CONTROLS, **options):
    samples = Samples(Dialect(source, {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}), controls, options)
    return samples, learn_calls(samples, learn_replies(samples), stated)


def read(form, text, schemas=None, widths=(999,), *, cut=False, **options):
    """The parts of a reply that arrives in pieces of these widths, over and over."""
    sorter, parts, place, count = ReplySorter(form, schemas, **options), Parts(), 0, 0
    while place < len(text):
        width = widths[count % len(widths)]
        parts.extend(sorter.add(text[place : place + width]))
        place, count = place + width, count + 1
    parts.extend(sorter.add("", last=True, cut=cut))
    return parts

"""Small chat templates of our own, each with one habit of a real family's, and a vocabulary for them."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"

PLAIN = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>\n{% endfor %}" + _PROMPT

# Shows reasoning only since the user last spoke, and gives the last reply a think block in any case.
THINKING = (
    _TOOLS + "{% set asked = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > asked.at and (m.reasoning_content or loop.last) %}"
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
    "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    + _CALLS
    + "<|close|>\n{% endfor %}"
    + _PROMPT
    + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false else '' }}"
)

# Cuts the reasoning out of every reply, and opens the think block in the prompt.
FORGETFUL = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}<|close|>\n{% endfor %}"
    "{{ '<|open|>assistant\n<think>\n' if add_generation_prompt else '' }}"
)

# Gives the system prompt and the tools to the last question, and wants ids of nine characters.
MOVING = (
    "{% set questions = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ tools | tojson if tools and m is sameas questions[-1] else '' }}"
    "<|user|>{{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}"
    "<|assistant|>{% elif m.role == 'tool' %}<|observation|>{{ m.content }} {{ m.tool_call_id }}<|assistant|>"
    "{% else %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ raise_exception('nine') if call.id | length != 9 else '' }}{{ call.function | tojson }} {{ call.id }}"
    "{% endfor %}<|end|>{% endif %}{% endfor %}"
)

# A reply ends with the marker of the next turn. Tools are in the system message, and a call's name is metadata.
METADATA = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{{ m.tools | tojson if m.tools else '' }}"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '' }}"
)

UNCLOSED = (
    "{% for m in messages %}"
    "{{ '<|user|>' + m.content + '<|assistant|>' if m.role == 'user' else m.content }}{% endfor %}"
)

SPECIAL = ["<|open|>", "<|close|>", "<|user|>", "<|assistant|>", "<|observation|>", "<|system|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def byte_tokenizer(template, special=SPECIAL, markup=MARKUP, end="<|end|>"):
    """Every other token is one byte, so a text shows whether a tag became one token or was spelt out."""
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(markup))
    return TokenizersBackend(tokenizer_object=backend, eos_token=end, bos_token="<s>", chat_template=template)

import json

import pytest

from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.text.loading import load_tokenizer
from tests.families.modern import write_modern
from tests.generation.support import write_adapter, write_chat_model
from tests.support import checkpoint

AGENT_TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "plain": write_adapter(base, folder / "plain"),
        "rows": write_adapter(base, folder / "rows", seed=1, trainable_token_indices=[1, 2]),
    }


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """A model with a template for tools and reasoning, to be given a script."""
    folder, tokenizer = tmp_path_factory.mktemp("agent"), load_tokenizer(resolve(checkpoint("qwen-7b")))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"], special_tokens=True)
    write_modern(folder, "qwen3", vocab_size=len(tokenizer))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.vocab["<|im_end|>"]}))
    (folder / "chat_template.jinja").write_text(AGENT_TEMPLATE)
    return open_models(folder)[0]

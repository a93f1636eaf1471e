"""The chat format that a run teaches: its template, how a reply ends, and whether the model has seen it before."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lmkin.checkpoints.side_files import as_chat_template, named_templates
from lmkin.data.examples import Example
from lmkin.data.tokens import opening_ids
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.text.encoding import dialect_of, encode_conversation, replies_stand_alone, reply_format
from lmkin.text.formats import THINK_TAGS
from lmkin.text.profile import as_ids, chat_profile

logger = logging.getLogger(__name__)

# For a model with no format of its own. It needs no token that the model does not know.
PLAIN_TEMPLATE = """\
{{- bos_token or '' -}}
{%- for message in messages -%}
    {%- if message['role'] == 'assistant' -%}
        {{- 'Assistant:\\n' + message['content'] + eos_token + '\\n' -}}
    {%- else -%}
        {{- message['role'] | capitalize + ':\\n' + message['content'] + '\\n' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- 'Assistant:\\n' -}}
{%- endif -%}
"""
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]


@dataclass(frozen=True, kw_only=True)
class ChatSetup:
    template: str
    stop_ids: tuple[int, ...]
    """The first is the one that is taught."""
    all_stop_ids: tuple[int, ...]
    """With those that only the model's files list."""
    control_ids: tuple[int, ...]
    """The special tokens that the format needs, apart from those that open every text."""
    is_new_to_model: bool
    """Pre-training on plain text has not shown the model all of them."""

    @property
    def taught_stop_id(self) -> int:
        return self.stop_ids[0]


def set_up_chat(resolved: ResolvedModel, tokenizer: Any) -> ChatSetup:
    """Work the format out from the template itself, after giving `tokenizer` one if it has none."""
    family = resolved.chat_format if resolved.chat_format and resolved.chat_format.template else None
    had_template = bool(tokenizer.chat_template)
    if not had_template and family is None:
        logger.warning("the model has no chat template; teaching it a plain 'User:' and 'Assistant:' format")
    template = dialect_of(tokenizer).template if had_template else family.template if family else PLAIN_TEMPLATE
    tokenizer.chat_template = tokenizer.chat_template or template

    profile = chat_profile(resolved, tokenizer)
    ids, reply_end = _sample(tokenizer)
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    special = {index for index, token in added.items() if token.content.strip()}
    closing = [ids[reply_end - 1]] if ids[reply_end - 1] in special else []
    stop_ids = tuple(dict.fromkeys([*closing, *profile.closing_ids]))

    control = {*(token for token in ids if token in special), stop_ids[0]}
    control -= {*opening_ids(tokenizer), tokenizer.bos_token_id} - {stop_ids[0]}
    # Plugins give their base models no template. Others ship their chat sibling's, but don't stop at its closing token.
    knows_family = family is not None and bool(family.stop_tokens or family.stop_strings)
    is_new = not had_template or (not knows_family and stop_ids[0] not in profile.stored_stop_ids)
    is_new |= resolved.may_be_base  # Training the rows does a chat model no harm.
    is_new &= bool(control - {tokenizer.eos_token_id})
    return ChatSetup(
        template=template,
        stop_ids=stop_ids,
        all_stop_ids=tuple(as_ids(stop_ids, profile.stop_ids)),
        control_ids=tuple(sorted(control)),
        is_new_to_model=is_new,
    )


def declare_reasoning(examples: Iterable[Example], tokenizer: Any) -> None:
    """Where the examples teach reasoning to a template that knows none, it says so, and the model is read as taught."""
    replies = (message for example in examples for message in example.messages if message.role == "assistant")
    reasons = any(
        "reasoning_content" in one.extras or one.content.lstrip().startswith(THINK_TAGS[0]) for one in replies
    )
    if reasons and reply_format(tokenizer).reasoning is None:
        note = "{{# A reply may open with reasoning between {} and {}. #}}".format(*THINK_TAGS)
        noted = {
            name: text.removesuffix("\n") + note for name, text in named_templates(tokenizer.chat_template).items()
        }
        tokenizer.chat_template = as_chat_template(noted)


def _sample(tokenizer: Any) -> tuple[list[int], int]:
    """The ids of a short conversation with every role that the format has, and where its last reply ends."""
    messages = [{"role": "system", "content": "Hello"}, *_EXCHANGE * 2]
    as_served = replies_stand_alone(tokenizer, _EXCHANGE, None, None)
    encoded = encode_conversation(tokenizer, messages, as_served=as_served)
    if not encoded.replies:
        raise UsageError("the model's chat template leaves the assistant's replies out, so there is nothing to train")
    return list(encoded.ids), encoded.replies[-1].end

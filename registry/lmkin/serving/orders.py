"""From a request to the answers that it asks for, or to the reason why it cannot be served."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lmkin.errors import LmkinError
from lmkin.generation.answers import Answer
from lmkin.generation.model import TextModel
from lmkin.generation.options import SAMPLING_OPTIONS, as_sampling, asked_options
from lmkin.generation.sampling import Sampling
from lmkin.serving.protocol import MAX_CHOICES, ChatRequest, CompletionRequest, Refusal, Request
from lmkin.text.encoding import dialect_of

_COMPLETION_TOKENS = 16  # OpenAI's default.


def chat_answers(request: ChatRequest, model: TextModel) -> list[Answer]:
    if request.top_logprobs and not request.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if not model.tokenizer.chat_template:
        raise Refusal(400, "This model has no chat template. Give it a prompt at /v1/completions.", param="messages")
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools if request.tool_choice != "none"]
    for name, value in request.template_options.items():
        with _blaming("chat_template_kwargs" if name in request.chat_template_kwargs else name):
            model.check_options({name: value}, with_tools=bool(tools))
    with _blaming("tools"):
        dialect_of(model.tokenizer, with_tools=bool(tools)).adapt([], tools)
    with _blaming("messages"):
        prompt = model.encode([message.for_template() for message in request.messages], tools, request.template_options)
    _check(model, prompt, "messages")
    return [
        Answer(
            model,
            prompt,
            request.token_limit or model.context_length,
            sampling,
            is_reply=True,
            stops=request.stop,
            tool_names=[tool["function"]["name"] for tool in tools],
            one_call=not request.parallel_tool_calls,
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        for sampling in _samplings(request, model)
    ]


def completion_answers(request: CompletionRequest, model: TextModel) -> list[Answer]:
    if request.best_of not in (None, request.n):
        raise Refusal(400, "best_of cannot be honoured unless it equals n.", param="best_of")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise Refusal(400, f"The number of prompts times n may be at most {MAX_CHOICES}.", param="n")
    with _blaming("prompt"):
        prompts = [model.encode_text(prompt) if isinstance(prompt, str) else prompt for prompt in request.prompt]
    for prompt in prompts:
        _check(model, prompt, "prompt")
    return [
        Answer(
            model,
            prompt,
            _COMPLETION_TOKENS if request.token_limit is None else request.token_limit,
            sampling,
            is_reply=False,
            stops=request.stop,
            logprobs=request.logprobs,
            score_prompt=request.echo and request.logprobs is not None,
        )
        for prompt in prompts
        for sampling in _samplings(request, model)
    ]


def _samplings(request: Request, model: TextModel) -> list[Sampling]:
    """One for each choice. They differ in their seeds."""
    asked = request.model_dump(include=set(SAMPLING_OPTIONS))
    asked["top_k"] = request.top_k and max(request.top_k, 0)
    asked["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    if max(asked["logit_bias"], default=0) >= model.vocabulary:
        raise Refusal(400, f"logit_bias names a token beyond the model's {model.vocabulary}.", param="logit_bias")
    sampling = as_sampling({**model.settings, **asked_options(**asked)})
    return [sampling if request.seed is None else replace(sampling, seed=request.seed + i) for i in range(request.n)]


def _check(model: TextModel, prompt: list[int], param: str) -> None:
    with _blaming(param, "context_length_exceeded" if len(prompt) >= model.context_length else None):
        model.check_prompt(prompt)


@contextmanager
def _blaming(param: str, code: str | None = None) -> Iterator[None]:
    try:
        yield
    except LmkinError as error:
        raise Refusal(400, str(error), param=param, code=code) from None

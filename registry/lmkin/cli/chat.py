"""The chat command."""

from __future__ import annotations

import gc
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lmkin.cli import generating as shared
from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption, stderr
from lmkin.errors import UsageError

if TYPE_CHECKING:
    from lmkin.chat import Conversation

_MAX_PIPED_BYTES = 16 * 2**20


def chat(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="Answer this once. Piped input does the same.")] = None,
    system: shared.SystemOption = None,
    adapter: shared.AdapterOption = None,
    low_bit: shared.LowBitOption = None,
    max_new_tokens: shared.MaxNewTokensOption = 512,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    min_p: shared.MinPOption = None,
    repetition_penalty: shared.PenaltyOption = None,
    seed: shared.SeedOption = None,
    template_option: shared.TemplateOption = None,
    speculate: shared.SpeculateOption = True,
    dtype: shared.DtypeOption = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Talk to a model. One without a chat template continues your text."""
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped_text()
    if prompt is not None and not prompt.strip():
        raise UsageError("The prompt is empty. Give --prompt TEXT, pipe text in, or run this in a terminal.")
    prompt = prompt and shared.typed_text(prompt, "--prompt")
    narrowing = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    with _collecting_seldom():
        from lmkin.chat import Conversation
        from lmkin.generation.options import asked_options

        options = asked_options(temperature=temperature, seed=seed, **narrowing) | {"max_new_tokens": max_new_tokens}
        conversation = Conversation.open(
            model,
            adapter=shared.one_adapter(adapter),
            system=system and shared.typed_text(system, "--system"),
            template_options=shared.template_options(template_option),
            speculate=speculate,
            low_bit=low_bit,
            dtype=dtype,
            hub=hub,
            revision=revision,
            model_dir=model_dir,
            trust_remote_code=trust_remote_code,
        )
    if prompt is not None:
        _answer(conversation, prompt, options)
    else:
        _converse(conversation, options)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Starting up makes many objects and little garbage, and looking for that takes a seventh of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _piped_text() -> str:
    raw = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(raw) > _MAX_PIPED_BYTES:
        raise UsageError(f"The piped input is longer than {_MAX_PIPED_BYTES // 2**20} MiB.")
    from lmkin.checkpoints.textfile import decode_text

    text = decode_text(raw, "The piped input").strip("\n")
    if re.match(r'\{".*\}\n\{".*\}$', text[: 2**16], re.MULTILINE):
        stderr.print("This is all one prompt. To answer each record of a file, use `lmkin batch`.", style="dim")
    return text


def _answer(conversation: Conversation, text: str, options: dict[str, Any]) -> None:
    try:
        reply = conversation.reply(text, lambda piece: print(piece, end="", flush=True), **options)
    finally:
        print()
    notes = [f"{len(reply.token_ids)} tokens", f"first after {reply.seconds_to_first_token:.2f} s"]
    notes += [f"{reply.tokens_per_second:.1f} tokens/s"] if reply.tokens_per_second else []
    notes += filter(None, [conversation.runs_on, "cut at the token limit" if reply.cut_short else ""])
    stderr.print(f"[{', '.join(notes)}]", style="dim")


def _converse(conversation: Conversation, options: dict[str, Any]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if not conversation.tokenizer.chat_template:
        stderr.print("This model has no chat template, so it continues each text that you give it.", style="dim")
    stderr.print("Ctrl-C stops a reply. /clear forgets the conversation. /exit or Ctrl-D leaves.", style="dim")
    while True:
        try:
            text = _read_line()
        except (EOFError, KeyboardInterrupt):
            stderr.print()
            return
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip() == "/clear":
            conversation.clear()
        elif text.strip():
            try:
                _answer(conversation, shared.typed_text(text, "Your message"), options)
            except KeyboardInterrupt:
                stderr.print("[stopped]", style="dim")
            except UsageError as error:
                stderr.print(f"error: {error}", style="red")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    stderr.print("> ", end="")
    return input()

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

from lmkin.batching.job import batch
from lmkin.cli.console import ModelArgument, stderr
from lmkin.cli.flags import flags_of
from lmkin.cli.generating import as_keywords, typed_text
from lmkin.errors import UsageError

if TYPE_CHECKING:
    from lmkin.chat import Conversation

_MAX_PIPED_BYTES = 16 * 2**20


@flags_of(batch, without=("parallel", "cache_size", "columns", "overwrite"))
def chat(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="Answer this once. Piped input does the same.")] = None,
    **typed: Any,
) -> None:
    """Talk to a model. One without a chat template continues your text."""
    given = as_keywords(typed)
    encoding = given.pop("encoding", None)
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped_text(encoding)
    if prompt is not None and not prompt.strip():
        raise UsageError("The prompt is empty. Give --prompt TEXT, pipe text in, or run this in a terminal.")
    prompt = prompt and typed_text(prompt, "--prompt", encoding)
    with _collecting_seldom():
        from lmkin.chat import Conversation
        from lmkin.generation.options import SAMPLING_OPTIONS, asked_options, check_limit

        check_limit(given.get("max_new_tokens"))
        options = asked_options(**{name: given.pop(name, None) for name in (*SAMPLING_OPTIONS, "max_new_tokens")})
        conversation = Conversation.open(model, **given)
    if prompt is not None:
        _answer(conversation, prompt, options)
    else:
        _converse(conversation, options, encoding)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Starting up makes many objects and little garbage, and looking for that takes a seventh of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _piped_text(encoding: str | None) -> str:
    raw = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(raw) > _MAX_PIPED_BYTES:
        raise UsageError(f"The piped input is longer than {_MAX_PIPED_BYTES // 2**20} MiB.")
    from lmkin.checkpoints.textfile import decode_text

    text = decode_text(raw, "The piped input", encoding).strip("\n")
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


def _converse(conversation: Conversation, options: dict[str, Any], encoding: str | None) -> None:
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
                _answer(conversation, typed_text(text, "Your message", encoding), options)
            except KeyboardInterrupt:
                stderr.print("[stopped]", style="dim")
            except UsageError as error:
                stderr.print(f"error: {error}", style="red")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    stderr.print("> ", end="")
    return input()

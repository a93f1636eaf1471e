"""The chat command."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption, stderr
from lmkin.errors import UsageError

if TYPE_CHECKING:
    from lmkin.chat import Conversation

_MAX_PIPED_BYTES = 16 * 2**20


def chat(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="Answer this once. Piped input does the same.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    adapter: Annotated[str | None, typer.Option(metavar="DIR", help="A LoRA adapter's folder or hub id.")] = None,
    low_bit: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Run on the CPU in sym_int4 and the like.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[
        float | None, typer.Option(min=0.0, help="0 always takes the likeliest token.", show_default="the model's")
    ] = None,
    dtype: Annotated[str | None, typer.Option(show_default="what is fast on the device")] = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Talk to a model. One without a chat template continues your text."""
    from lmkin.adapters.record import read_record, resolve_base
    from lmkin.hubs import fetch_adapter

    if prompt is None and not sys.stdin.isatty():
        prompt = _piped_text()
    if prompt is not None and not prompt.strip():
        raise UsageError("The prompt is empty. Give --prompt TEXT, pipe text in, or run this in a terminal.")
    if low_bit is not None:
        from lmkin.weights.block_formats import block_format

        block_format(low_bit)  # A mistyped name should not cost a download.
    adapter_folder = fetch_adapter(adapter, hub=hub) if adapter else None
    resolved = resolve_base(
        model,
        read_record(adapter_folder) if adapter_folder else None,
        model_dir=model_dir,
        hub=hub,
        revision=revision,
        trust_remote_code=trust_remote_code,
        ownerless_ids=False,
    )

    from lmkin.chat import Conversation
    from lmkin.loading import load_for_inference
    from lmkin.text.profile import sampling_options

    language_model, tokenizer = load_for_inference(resolved, adapter=adapter_folder, low_bit=low_bit, dtype=dtype)
    conversation = Conversation(language_model, tokenizer, system=system)
    options = {**sampling_options(resolved, temperature), "max_new_tokens": max_new_tokens}
    if prompt is not None:
        _answer(conversation, prompt, options)
    else:
        _converse(conversation, options)


def _piped_text() -> str:
    raw = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(raw) > _MAX_PIPED_BYTES:
        raise UsageError(f"The piped input is longer than {_MAX_PIPED_BYTES // 2**20} MiB.")
    from lmkin.checkpoints.textfile import decode_text

    return decode_text(raw, "The piped input").strip("\n")


def _answer(conversation: Conversation, text: str, options: dict[str, Any]) -> None:
    from lmkin.lowbit import runtime_info

    try:
        reply = conversation.reply(text, lambda piece: print(piece, end="", flush=True), **options)
    finally:
        print()
    notes = [f"{len(reply.token_ids)} tokens", f"first after {reply.seconds_to_first_token:.2f} s"]
    notes += [f"{reply.tokens_per_second:.1f} tokens/s"] if reply.tokens_per_second else []
    notes += filter(
        None, [str(runtime_info(conversation.model) or ""), "cut at the token limit" if reply.cut_short else ""]
    )
    stderr.print(f"[{', '.join(notes)}]", style="dim")


def _converse(conversation: Conversation, options: dict[str, Any]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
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
                _answer(conversation, text, options)
            except KeyboardInterrupt:
                stderr.print("[stopped]", style="dim")
            except UsageError as error:
                stderr.print(f"error: {error}", style="red")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    stderr.print("> ", end="")
    return input()

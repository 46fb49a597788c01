"""`ostinato chat`."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from ostinato._cli import options, terminal
from ostinato._cli.hub import locate_folder
from ostinato._cli.progress import showing_progress
from ostinato._cli.sessions import open_device, parse_options
from ostinato._errors import InvalidArgument

if TYPE_CHECKING:
    from ostinato._generation.conversation import Conversation

_MODEL = "A folder from the genai builder or Optimum, an .onnx file in one, or an hf:// address of either."
# What a terminal would obey, and what reorders a line. Joiners and the spaces of other scripts are text.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def chat(
    model: Annotated[str, typer.Argument(help=_MODEL, show_default=False)],
    prompt: Annotated[str | None, typer.Option(help="Answer this and end. Otherwise each line is a turn.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token. The model's own, unless given.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    speculate: Annotated[
        bool, typer.Option("--speculate", help="Check several tokens at once where the text repeats.")
    ] = False,
    device: options.Device = None,
    option: options.ProviderOptions = None,
    threads: options.Threads = 0,
) -> None:
    """Talk to a language model."""
    from ostinato import genai
    from ostinato._generation.conversation import Conversation

    config = genai.Config(locate_folder(model))
    tokenizer, kind = genai.Tokenizer(config), open_device(device, option, threads).description.target.device
    config.clear_providers()
    config.append_provider(kind)
    for name, value in parse_options(option).items():
        config.set_provider_option(kind, name, value)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    with showing_progress():
        conversation = Conversation(genai.Model(config), tokenizer, system, temperature, seed, speculate)
    # The tokenizer names a byte that is no text, and a character that the output cannot hold must not end the answer.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    is_interactive = prompt is None and sys.stdin.isatty()
    for message in _lines(is_interactive) if prompt is None else [prompt]:
        try:
            _answer(conversation, message, max_tokens, kind)
        except (InvalidArgument, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            terminal.note(str(error) or "the answer was interrupted.")


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        # It gives `input` editing and history. Without it, a terminal also cuts a pasted line short at 4,095 bytes.
        with suppress(ImportError):
            import readline  # noqa: F401
        terminal.note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if is_interactive else "")
        except EOFError:
            print(end="\n" * is_interactive)
            return
        if line.strip():
            yield line


def _answer(conversation: Conversation, message: str, max_tokens: int | None, device: str) -> None:
    with showing_progress():
        conversation.ask(message)
    try:
        for piece in conversation.answer(max_tokens):
            print(_CONTROLS.sub(lambda found: terminal.printable(found[0]), piece), end="", flush=True)
    finally:
        print(flush=True)
    if conversation.room == 0:
        terminal.note(f"the answer stops here, since the model's context holds {conversation.context} tokens.")
    tokens = conversation.tokens
    speed = f", {(tokens - 1) / conversation.seconds:.1f} tokens a second" if tokens > 1 else ""
    terminal.console(errors=True).print(f"{tokens} generated on {device}{speed}", style="dim")

"""`ostinato chat`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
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
        bool | None, typer.Option(help="Check several tokens at once where the text repeats. On the CPU, unless given.")
    ] = None,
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
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
    search = {} if temperature is None else {"do_sample": temperature > 0, "temperature": temperature}
    search |= {} if seed is None else {"random_seed": seed}
    # On a GPU a draft rounds differently from single steps, and could change the answer.
    speculate = kind == "cpu" if speculate is None else speculate
    with showing_progress():
        conversation = Conversation(genai.Model(config), tokenizer, system, search, speculate)
    is_interactive = prompt is None and sys.stdin.isatty()
    for message in _lines(is_interactive) if prompt is None else [prompt]:
        try:
            _answer(conversation, message, max_tokens, kind)
        except (InvalidArgument, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            terminal.note(str(error) or "The answer was interrupted.")


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        terminal.note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if is_interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _answer(conversation: Conversation, message: str, max_tokens: int | None, device: str) -> None:
    with showing_progress():
        conversation.ask(message)
    try:
        for piece in conversation.answer(max_tokens):
            print(re.sub("[^\n\t]+", lambda found: terminal.printable(found[0]), piece), end="", flush=True)
    finally:
        print(flush=True)
    if conversation.room == 0:
        terminal.note(f"the answer stops here, since the model's context holds {conversation.context} tokens.")
    speed = (
        f", {(conversation.tokens - 1) / conversation.seconds:.1f} tokens a second" if conversation.tokens > 1 else ""
    )
    terminal.console(errors=True).print(f"{conversation.tokens} generated on {device}{speed}", style="dim")

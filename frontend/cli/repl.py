"""The interactive loop of `vergence chat`, and its slash commands."""

import glob
import os
import shlex
from collections.abc import Generator
from contextlib import contextmanager, suppress

from ...engine.errors import VergenceError
from ..errors import ContextLengthExceeded, InvalidValue
from .conversation import Attachment, Conversation
from .terminal import note

PROMPT = ">>> "
COMMANDS = {
    "/image FILE": "Attach an image or a PDF, or FILE#page=1-3 (Tab completes the name)",
    "/detach": "Drop the images that are attached",
    "/clear": "Forget the conversation so far",
    "/help": "Show this",
    "/exit": "Leave; so does Ctrl-D",
}
KEYS_HELP = "Ctrl-C stops an answer. Up brings a line back. Type a space first to send a leading /."


def run_repl(conversation: Conversation, attachments: list[Attachment]) -> None:
    _set_up_readline()
    note("Ask a question, attach an image with /image FILE, or see /help.")
    for attachment in attachments:
        with _report_errors():
            conversation.attach(attachment)
    with suppress(EOFError):
        while True:
            with _report_errors():
                line = input(PROMPT).rstrip()
                if line == "/exit":
                    return
                if line.startswith("/"):
                    _run_command(line, conversation)
                elif line:
                    conversation.ask(line.removeprefix(" ") if line[:2] == " /" else line)
    note("")


@contextmanager
def _report_errors() -> Generator[None]:
    """Keeps the chat going after an error or Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt:
        note("")
    except UnicodeDecodeError as error:
        note(f"That line is not {error.encoding} text. Check the terminal's encoding.", "red")
    except VergenceError as error:
        note(str(error), "red")
        if getattr(error, "code", None) == ContextLengthExceeded.code:
            note("/clear makes room, and Up brings the question back.")


def _run_command(line: str, conversation: Conversation) -> None:
    match line.split(maxsplit=1):
        case ["/image", name]:
            conversation.attach(Attachment.read(_unquoted(name)))
        case ["/detach"]:
            conversation.attached.clear()
            note("No image is attached.")
        case ["/clear"]:
            conversation.history.clear()
            kept = ", ".join(attachment.name for attachment in conversation.attached)
            note("The conversation is forgotten." + (f" Still attached: {kept}" if kept else ""))
        case ["/help"]:
            note(
                "\n".join([*(f"{name:<13}{about}" for name, about in COMMANDS.items()), KEYS_HELP])
            )
        case _:
            raise InvalidValue(f"Cannot do {line!r:.80}. The commands are {', '.join(COMMANDS)}.")


def _unquoted(name: str) -> str:
    """Removes the shell quoting that a terminal adds when a file is dragged onto it."""
    with suppress(ValueError):
        if not os.path.exists(name) and len(words := shlex.split(name)) == 1:  # noqa: PTH110
            return words[0]
    return name


def _set_up_readline() -> None:
    with suppress(ImportError):  # some builds of Python lack readline
        import readline

        readline.set_completer_delims("")
        readline.set_completer(lambda line, index: [*_completions(line), None][index])
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I rl_complete")
        else:
            readline.parse_and_bind("tab: complete")
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines stay together


def _completions(line: str) -> list[str]:
    command, space, start = line.partition(" ")
    if command == "/image" and space:
        names = glob.glob(glob.escape(os.path.expanduser(start)) + "*")  # noqa: PTH111, PTH207
        return [f"/image {name}{'/' * os.path.isdir(name)}" for name in sorted(names)]  # noqa: PTH112
    return [name.removesuffix("FILE") for name in COMMANDS if line and name.startswith(line)]

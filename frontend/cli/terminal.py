"""Prints untrusted text (answers, server errors, file names) with control characters escaped."""

import sys

from rich.console import Console

CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
ESCAPES = {code: f"\\x{code:02x}" for code in CONTROLS if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    return text.translate(ESCAPES)


def show(text: str) -> None:
    """Writes to standard output. It escapes in a pipe too, since most pipes end at a terminal."""
    sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def note(text: str, style: str = "dim", end: str = "\n") -> None:
    """Writes to standard error."""
    Console(stderr=True).out(printable(text), style=style, end=end, highlight=False)

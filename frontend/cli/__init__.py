"""The `vergence` command."""

import sys
from importlib import import_module
from importlib.metadata import version

from ...engine.errors import VergenceError
from ...engine.ipc.heap import gc_paused
from ...engine.logs import in_log_format
from ...engine.sizing.host import limit_library_threads

# Each module has `run(words) -> exit status`, and is imported only when its command runs.
COMMANDS = {
    "serve": ("vergence.frontend.cli.serve", "Serve a model over OpenAI's HTTP API"),
    "chat": ("vergence.frontend.cli.chat", "Chat in the terminal, or print one answer"),
    "batch": ("vergence.frontend.cli.batch", "Answer a batch file, or a folder of images and PDFs"),
    "plan": ("vergence.frontend.cli.plan", "Say what a model needs and what fits"),
    "bench": ("vergence.bench.cli", "Measure speed, accuracy and endurance"),
}
INTERRUPTED_STATUS = 130


def main(words: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if words is None else words) or [""]
    if command == "--version":
        print(f"vergence {version('vergence')}")
        return 0
    if command not in COMMANDS:
        wants_help = command in ("-h", "--help")
        lines = [f"  {name:<8}{about}" for name, (_, about) in COMMANDS.items()]
        usage = "\n".join(["usage: vergence COMMAND [--help], or vergence --version", "", *lines])
        if command and not wants_help:
            usage = f"vergence: unknown command {command}\n{usage}"
        print(usage, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    limit_library_threads()
    try:
        with gc_paused():
            run = import_module(COMMANDS[command][0]).run
        return run(rest)
    except VergenceError as error:
        print(in_log_format(f"vergence: {error}", "ERROR"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS

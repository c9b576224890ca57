"""Compiles each new grammar in a process that can be lost, before a worker has to.

A long chain of references overflows llguidance's stack, and some schemas take it minutes.
"""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec
from blake3 import blake3

from ...engine.protocol import Vocabulary
from ..errors import EngineUnavailable
from ..threads import Threads

REMEMBERED_GRAMMARS = 4096
SILENCE_TIMEOUT_S = 60.0  # the process limits its own work; this is for one that is frozen
FATAL_SIGNALS = {
    signal.SIGPROF: "it takes too long to compile. Simplify it.",
    signal.SIGSEGV: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGBUS: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGABRT: "it takes too much memory to compile. Simplify it.",
}


class GrammarChecker:
    """Its process starts with the first grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._threads = Threads("grammars")
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[bytes, str] = {}  # by digest, oldest first
        self._closed = False

    async def find_problem(self, grammar: bytes) -> str:
        """Why a worker could not follow this grammar, which is one line of JSON; else empty."""
        digest = blake3(grammar).digest()
        if (verdict := self._verdicts.get(digest)) is not None:
            return verdict
        return await self._threads.run(self._judge, digest, grammar)

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self._closed = True
        self._threads.close()
        if process := self._process:
            process.kill()
        with self._turn:
            self._discard()

    def _judge(self, digest: bytes, grammar: bytes) -> str:
        with self._turn:
            if digest not in self._verdicts:
                verdict = self._compile(grammar)
                if verdict is None:  # the process may have been killed while idle
                    verdict = self._compile(grammar)
                if verdict is None:
                    raise EngineUnavailable("The grammar compiler stopped. Try again shortly.")
                if len(self._verdicts) >= REMEMBERED_GRAMMARS:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[digest] = verdict
            return self._verdicts[digest]

    def _compile(self, grammar: bytes) -> str | None:
        """None if the process was lost through no fault of the grammar."""
        if self._closed:
            return None
        lines = [grammar] if self._process else [msgspec.json.encode(self._vocabulary), grammar]
        process = self._process = self._process or _spawn()
        assert process.stdin and process.stdout
        watchdog = threading.Timer(SILENCE_TIMEOUT_S, process.kill)
        watchdog.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.writelines(line + b"\n" for line in lines)
                process.stdin.flush()
            reply = process.stdout.readline()
        finally:
            watchdog.cancel()
        if reply.endswith(b"\n"):
            return msgspec.json.decode(reply, type=str)
        self._discard()
        return next((why for n, why in FATAL_SIGNALS.items() if process.returncode == -n), None)

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:  # closes the pipes, and reaps it
                process.kill()


def _spawn() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-Pm", f"{__package__}.main"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,  # out of reach of Ctrl-C
    )

"""Compiles each new grammar in a child process first, so that a bad one never reaches a worker.

A long chain of references overflows llguidance's stack, and some schemas take it minutes.
"""

import asyncio
import signal

from blake3 import blake3

from ...engine.ipc.process import Child, ProcessFailed
from ...engine.ipc.restartable import ATTEMPTS, RestartableChild
from ...engine.protocol import Vocabulary
from ..errors import EngineUnavailable, shutting_down
from ..threads import input_deadline
from .messages import CheckGrammar, LoadVocabulary, Reply, Verdict

MAX_CACHED_VERDICTS = 4096
REPLY_TIMEOUT_S = 60.0  # the process limits its own CPU time; this is for one that is frozen
# The signals by which the limits in main.py end the process, and what each says of the grammar.
FATAL_SIGNALS: dict[int | None, str] = {
    signal.SIGPROF: "it takes too long to compile. Simplify it.",
    signal.SIGSEGV: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGBUS: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGABRT: "it takes too much memory to compile. Simplify it.",
}


class GrammarChecker:
    """Checks one grammar at a time, and caches the verdicts. Its process starts on first use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._process = RestartableChild[Reply](
            f"{__package__}.main", "grammars", Reply, setup=LoadVocabulary(vocabulary)
        )
        self._lock = asyncio.Lock()
        self._verdicts: dict[bytes, str] = {}  # by the grammar's digest, oldest first
        self._closed = False

    async def find_problem(self, grammar: bytes) -> str:
        """Why a worker could not use this grammar; empty if it can."""
        digest = blake3(grammar).digest()
        if (verdict := self._verdicts.get(digest)) is not None:
            return verdict
        if self._closed:
            raise shutting_down()
        async with input_deadline():
            await self._lock.acquire()
            # A check that has begun outlives its request: stopping it would cost a new process.
            check = asyncio.create_task(self._check(digest, grammar))
            check.add_done_callback(lambda _: self._lock.release())
            verdict = await asyncio.shield(check)
        if verdict is None:
            raise EngineUnavailable("The grammar compiler stopped. Try again shortly.")
        return verdict

    async def close(self) -> None:
        self._closed = True
        await self._process.close()
        async with self._lock:  # waits for the check in progress, which has lost its process
            pass

    async def _check(self, digest: bytes, grammar: bytes) -> str | None:
        if digest in self._verdicts:  # a request ahead in the queue had the same grammar
            return self._verdicts[digest]
        for _ in range(ATTEMPTS):
            async with self._process.borrow() as child:
                verdict = await _compile(grammar, child) if child else None
            if verdict is not None:
                if len(self._verdicts) >= MAX_CACHED_VERDICTS:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[digest] = verdict
                return verdict
        return None


async def _compile(grammar: bytes, child: Child[Reply]) -> str | None:
    """The verdict; None if the process was lost through no fault of the grammar."""
    child.send(CheckGrammar(grammar))
    try:
        reply = await child.receive(REPLY_TIMEOUT_S)
    except ProcessFailed:
        return FATAL_SIGNALS.get(child.exit_signal)
    assert isinstance(reply, Verdict)
    return reply.problem

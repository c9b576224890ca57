"""Compiles each new grammar in a child process first, so that a bad one never reaches a worker.

A long chain of references overflows llguidance's stack, and some schemas take it minutes.
"""

import asyncio
import math
import signal
from functools import partial

from blake3 import blake3

from ...engine.ipc.process import Child, ProcessFailed
from ...engine.ipc.process_pool import ProcessPool
from ...engine.ipc.restartable import ATTEMPTS, RestartableChild
from ...engine.protocol import Vocabulary
from ..errors import EngineUnavailable, shutting_down
from ..threads import input_deadline
from .messages import CheckGrammar, LoadVocabulary, Reply, Verdict

MAX_CACHED_VERDICTS = 4096
MAX_EXPRESS_BYTES = 32 << 10  # a longer grammar might keep the spare process busy for long
REPLY_TIMEOUT_S = 60.0  # the process limits its own CPU time; this is for one that is frozen
# The signals by which the limits in main.py end the process, and what each says of the grammar.
FATAL_SIGNALS: dict[int | None, str] = {
    signal.SIGPROF: "it takes too long to compile. Simplify it.",
    signal.SIGSEGV: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGBUS: "it is too large, or nested too deeply. Simplify it.",
    signal.SIGABRT: "it takes too much memory to compile. Simplify it.",
}
KILLS_THE_COMPILER = "the compiler died on it twice, perhaps for lack of memory. Simplify it."


class GrammarChecker:
    """Caches the verdicts. Its process starts on first use, and a spare once a grammar is slow."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        setup = LoadVocabulary(vocabulary)
        processes = [
            RestartableChild[Reply](f"{__package__}.main", name, Reply, setup)
            for name in ("grammars", "spare grammars")
        ]
        self._pool = ProcessPool(processes, spares=1)
        self._verdicts: dict[bytes, str] = {}  # by the grammar's digest, oldest first
        self._closed = False

    async def find_problem(self, grammar: bytes) -> str:
        """Why a worker could not use this grammar; empty if it can."""
        digest = blake3(grammar).digest()
        if (verdict := self._verdicts.get(digest)) is not None:
            return verdict
        if self._closed:
            raise shutting_down()
        cost = len(grammar) if len(grammar) <= MAX_EXPRESS_BYTES else math.inf
        async with input_deadline():
            check = await self._pool.assign(partial(self._check, digest, grammar), None, cost)
            # A check that has begun outlives its request: stopping it would cost a new process.
            verdict = await asyncio.shield(check)
        if verdict is None:
            raise EngineUnavailable("The grammar compiler stopped. Try again shortly.")
        return verdict

    async def close(self) -> None:
        self._closed = True
        await self._pool.close()

    async def _check(
        self, digest: bytes, grammar: bytes, process: RestartableChild[Reply]
    ) -> str | None:
        if digest in self._verdicts:  # a request ahead in the queue had the same grammar
            return self._verdicts[digest]
        deaths = 0
        for _ in range(ATTEMPTS):
            async with process.borrow() as child:
                verdict = await _compile(grammar, child) if child else None
            if verdict is not None:
                if len(self._verdicts) >= MAX_CACHED_VERDICTS:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[digest] = verdict
                return verdict
            deaths += child is not None
        # Not cached, since the memory may have been short for another reason.
        return KILLS_THE_COMPILER if deaths == ATTEMPTS and not self._closed else None


async def _compile(grammar: bytes, child: Child[Reply]) -> str | None:
    """The verdict; None if the process was lost, perhaps through no fault of the grammar."""
    child.send(CheckGrammar(grammar))
    try:
        reply = await child.receive(REPLY_TIMEOUT_S)
    except ProcessFailed:
        return FATAL_SIGNALS.get(child.exit_signal)
    assert isinstance(reply, Verdict)
    return reply.problem

"""The grammar process: compiles grammars under limits of CPU time, memory and stack.

A grammar that passes a limit kills the process, and GrammarChecker reads the cause from the signal.
"""

import faulthandler
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import zmq
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...engine.ipc.transport import Channel
from ...engine.protocol import Vocabulary
from .messages import CheckGrammar, Job, LoadVocabulary, Verdict, VocabularyLoaded

CPU_SECONDS = 2.0  # a worker takes as long to compile it again, and every stream waits for that
MEMORY_BYTES = 2 << 30  # beyond what the tokenizer and the libraries take
STACK_BYTES = 2 << 20  # less than a worker has, so that what passes here is safe there
MAX_PROBLEM_CHARACTERS = 600


async def main(socket: zmq.Socket) -> None:
    channel = Channel[Job](socket, Job)
    setup = await channel.receive(None)
    assert isinstance(setup, LoadVocabulary)
    compiler = Compiler(setup.vocabulary)
    _limit_resources()
    channel.send(VocabularyLoaded())
    while True:
        job = await channel.receive(None)
        assert isinstance(job, CheckGrammar)
        problem = compiler.find_problem(job.grammar.decode())
        channel.send(Verdict(problem.strip()[:MAX_PROBLEM_CHARACTERS]))


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._thread = ThreadPoolExecutor(1)  # only a new thread's stack size can be chosen
        self._tokenizer: LLTokenizer | ValueError
        try:
            self._tokenizer = LLTokenizer(
                vocabulary.tokenizer_json, eos_token=vocabulary.end_tokens
            )
        except ValueError as error:
            self._tokenizer = error

    def find_problem(self, grammar: str) -> str:
        if isinstance(self._tokenizer, ValueError):
            return f"this model's tokenizer does not suit grammars ({self._tokenizer})."
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # SIGPROF ends the process
        problem = self._thread.submit(_compile, self._tokenizer, grammar).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        return problem


def _limit_resources() -> None:
    # A crash here is a client's bad schema, and must leave the operator no stack dump or core file.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    ceiling = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))


def _compile(tokenizer: LLTokenizer, grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    allows_a_first_token = any(matcher.compute_bitmask())
    error = matcher.get_error().partition("<backtrace")[0]  # a caught Rust panic has a backtrace
    return error or ("" if allows_a_first_token else "no text matches it.")

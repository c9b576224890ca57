"""The process behind GrammarChecker. Reads a vocabulary, then answers a line for each grammar."""

import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from setproctitle import setproctitle

from ...engine.protocol import Vocabulary

CPU_SECONDS = 2.0  # a worker will take as long, while every stream waits
MEMORY_BYTES = 2 << 30  # beyond what the tokenizer and the libraries take
STACK_BYTES = 2 << 20  # less than a worker has, so that what passes here is safe there
MAX_PROBLEM_CHARACTERS = 600


def main() -> None:
    setproctitle("vergence: grammars")
    vocabulary = msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary)
    try:
        tokenizer = LLTokenizer(vocabulary.tokenizer_json, eos_token=vocabulary.end_tokens)
    except ValueError as error:
        for _ in sys.stdin.buffer:
            _answer(f"this model's tokenizer does not suit grammars ({error}).")
        return
    _limit_resources()
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
            _answer(small_stack.submit(_find_problem, tokenizer, line.decode()).result())


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ceiling = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))


def _find_problem(tokenizer: LLTokenizer, grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    can_begin = any(matcher.compute_bitmask())
    error = matcher.get_error().partition("<backtrace")[0]  # a caught panic comes with one
    return error or ("" if can_begin else "no text matches it.")


def _answer(problem: str) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(problem.strip()[:MAX_PROBLEM_CHARACTERS]) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()

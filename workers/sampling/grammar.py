"""Structured output: the token bitmasks that llguidance computes for each request's grammar."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par_with_draft_tokens,
)

from ...engine.protocol import Shared, Vocabulary

COMPILER_THREADS = 2  # so that one slow grammar does not hold up a quick one


class Grammar:
    """One answer's state in its grammar. It never raises: a failure shows in `Masks.failed`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher
        self.mask_s = 0.0  # the time that its last mask took

    def accept(self, tokens: Sequence[int]) -> None:
        # A complete grammar goes on allowing end tokens, but `consume_tokens` would fail on them.
        if tokens and not self.matcher.is_stopped():
            self.matcher.consume_tokens(list(tokens))


class Masks(NamedTuple):
    # int32 [masks, words]: bit t % 32 of word t // 32 allows token t. It covers the tokenizer's
    # vocabulary, which may be larger or smaller than the model's.
    bitmask: np.ndarray
    # bool [masks]: no token may be accepted here. The mask then allows all, to keep sampling safe.
    failed: np.ndarray


class Grammars:
    """Compiles grammars on a thread, beside the steps, and computes each step's masks."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "grammars")
        self._compiles: WeakKeyDictionary[Shared[str], Future[LLMatcher]] = WeakKeyDictionary()

    def load_tokenizer(self) -> None:
        """For start-up: this holds the GIL, for over a second with a large vocabulary."""
        with suppress(ValueError):  # the frontend then refuses every grammar, with the reason
            _ = self._model_tokens

    def compile(self, grammars: Sequence[Shared[str]], wait_s: float = 0) -> list[bool]:
        """Starts those that are new, and says which are compiled. llguidance releases the GIL."""
        compiles = list(map(self._compiling, grammars))
        wait(compiles, wait_s, FIRST_COMPLETED)
        return [each.done() for each in compiles]

    def start(self, grammar: Shared[str], output: Sequence[int]) -> Grammar:
        """The state after `output`, so that a resumed request goes on as if never interrupted."""
        state = Grammar(self._compiling(grammar).result().deep_copy())
        state.accept(output)
        return state

    def masks(self, drafts: Sequence[tuple[Grammar, Sequence[int]]]) -> Masks:
        """For each grammar, the mask of the next token and then one after each draft token.

        A complete grammar allows only the end tokens. Masks after a forbidden draft token fail.
        """
        count = sum(1 + len(draft) for _, draft in drafts)
        bitmask, index = np.zeros((count, len(self._model_tokens)), np.int32), 0
        for grammar, draft in drafts:
            began = time.perf_counter()
            self._fill(grammar.matcher, draft, bitmask[index : index + 1 + len(draft)])
            grammar.mask_s = (time.perf_counter() - began) / (1 + len(draft))
            index += 1 + len(draft)
        failed = np.bitwise_or.reduce(bitmask & self._model_tokens, axis=1) == 0
        bitmask[failed] = self._model_tokens
        return Masks(bitmask, failed)

    def _fill(self, matcher: LLMatcher, draft: Sequence[int], bitmask: np.ndarray) -> None:
        """Fills one grammar's rows of a zeroed bitmask. Those that fail stay zero."""
        # An id that the tokenizer lacks is an error to llguidance, not just a forbidden token.
        if known := list(takewhile(lambda token: token < self._tokenizer.vocab_size, draft)):
            # llguidance consumes the draft and rolls it back. A matcher never recovers from an
            # error, such as a rollback in a grammar with `stop=`, so it works on a copy.
            copy = matcher.deep_copy()
            work = [(copy, 0, known)]
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, work, bitmask)
            if not copy.is_error():
                return
            bitmask.fill(0)
        fill_next_token_bitmask(matcher, bitmask)
        if matcher.is_error():  # llguidance then allows the end tokens, as if it were complete
            bitmask.fill(0)

    def _compiling(self, grammar: Shared[str]) -> Future[LLMatcher]:
        if grammar not in self._compiles:
            self._compiles[grammar] = self._threads.submit(self._compile, grammar.value)
        return self._compiles[grammar]

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit what it built
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._vocabulary.tokenizer_json, eos_token=self._vocabulary.end_tokens)

    @cached_property
    def _executor(self) -> LLExecutor:
        """It gets one matcher at a time, which it runs on the calling thread.

        Its own threads have less stack than the frontend's grammar check assumes.
        """
        return LLExecutor(num_threads=1)

    @cached_property
    def _model_tokens(self) -> np.ndarray:
        """The mask that allows every token for which the model has a logit."""
        ids = np.arange(-(-self._tokenizer.vocab_size // 32) * 32)
        return np.packbits(ids < self._vocab_size, bitorder="little").view(np.int32)

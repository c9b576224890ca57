"""Which tokens a request's grammar allows next."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ...engine.protocol import Vocabulary

COMPILED_GRAMMARS = 16  # most take kilobytes, and the largest some tens of megabytes


class Grammar:
    """One answer's place in its grammar. Never raises: a failure shows in `forbidden`."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def accept(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._matcher.consume_token(token)

    def forbidden_along(self, draft: Sequence[int]) -> list[np.ndarray | None]:
        """The mask for the next token, and those that would follow each token of a draft."""
        masks = [self.forbidden()]
        if draft:
            ahead = Grammar(self._matcher.deep_copy(), self._vocab_size)
            for token in draft:
                ahead.accept([token])
                masks.append(ahead.forbidden())
        return masks

    def forbidden(self) -> np.ndarray | None:
        """A bool mask [vocab_size] of what may not come next; None if the grammar cannot go on.

        Once the grammar is complete, only the end tokens are allowed.
        """
        # The model may have more tokens than its tokenizer, or fewer, so the bits are refitted.
        size = -(-self._vocab_size // 8)
        bits = bytearray(self._matcher.compute_bitmask()[:size].ljust(size, b"\0"))
        bits[-1] &= 0xFF >> (-self._vocab_size % 8)
        if self._matcher.is_error() or bits == bytes(size):
            return None
        flipped = ~np.frombuffer(bits, np.uint8)
        return np.unpackbits(flipped, count=self._vocab_size, bitorder="little").view(np.bool_)


class Grammars:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._compiled = lru_cache(COMPILED_GRAMMARS)(self._compile)

    def start(self, grammar: str, output: Sequence[int]) -> Grammar:
        """The state after `output`, so that a resumed request goes on as if never interrupted."""
        state = Grammar(self._compiled(grammar).deep_copy(), self._vocab_size)
        state.accept(output)
        return state

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._vocabulary.tokenizer_json, eos_token=self._vocabulary.end_tokens)

"""A request inside the core."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field

import msgspec
from blake3 import blake3

from ..protocol import BLOCK_SIZE, Output, Sample, Submit
from .prompt_lookup import PromptLookup


class Request:
    """A request's tokens and settings: all that it keeps when it is preempted."""

    def __init__(self, submit: Submit, dynamic_rope_from: int | None = None) -> None:
        self.id = submit.request_id
        self.tokens = list(submit.tokens)
        self.prompt_length = submit.prompt_length
        self.max_length = submit.prompt_length + submit.sampling.max_tokens
        self.spans = submit.spans
        self.items = {item.digest: item for item in submit.items}
        self.sampling = submit.sampling
        self.background = submit.background
        self.lookup = PromptLookup(self.tokens)
        self.awaited_key: bytes | None = None  # of a prefix block that another is computing
        self._keys: list[bytes] = []
        own_rope_base = dynamic_rope_from is not None and self.prompt_length > dynamic_rope_from
        self._root_key = (self.prompt_length if own_rope_base else 0).to_bytes(32)

    def extend(self, samples: list[Sample]) -> Output:
        """Appends the sampled tokens, up to the first that ends the answer."""
        tokens, before = self.tokens, len(self.tokens)
        for sample in samples:
            tokens.append(sample.token)
            stops = sample.token in self.sampling.stop_token_ids
            if stops or len(tokens) >= self.max_length:
                taken = samples[: len(tokens) - before]
                return Output(self.id, taken, "stop" if stops else "length")
        return Output(self.id, samples, None)

    def first_span_after(self, position: int) -> int:
        """The index of the first span that reaches beyond `position`."""
        return bisect_right(self.spans, position, key=lambda span: span.stop)

    def block_key(self, index: int) -> bytes:
        """A hash of everything that decides the values in a full block."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_SIZE
            key = blake3(self._keys[-1] if self._keys else self._root_key)
            key.update(array("q", self.tokens[start : start + BLOCK_SIZE]).tobytes())
            first = self.first_span_after(start)
            for span in self.spans[first : first + BLOCK_SIZE]:
                if span.start < start + BLOCK_SIZE:
                    key.update(msgspec.msgpack.encode(span))
            self._keys.append(key.digest())
        return self._keys[index]


@dataclass(eq=False, slots=True)
class RunningRequest:
    """What a request holds from its admission until it ends or is preempted. "Run" for short.

    0        cached_blocks * BLOCK_SIZE     num_scheduled     num_needed       capacity
    |---- in the prefix cache ----|---- computed ----|-- to schedule --|-- spare --|
                                      or in flight

    Results that plans in flight return for a run that has ended are dropped.
    """

    request: Request
    row: int  # its index in the workers' tables
    num_scheduled: int  # tokens that are computed, or will be by the plans in flight
    num_needed: int  # tokens that must be computed before the next one can be sampled
    cached_blocks: int  # leading blocks that have been offered to the prefix cache
    block_table: list[int] = field(default_factory=list)
    unsent_blocks: tuple[int, ...] = ()  # the end of the table, which the workers do not have yet
    capacity: int = 0  # the tokens that its blocks can hold
    pinned_spans: range = range(0)  # upcoming spans, whose embeddings may not be evicted
    encoder_turn: int = 0  # its place in the encoder's queue; the lowest goes first
    items_this_turn: int = 0
    ended: bool = False

    def add_blocks(self, blocks: list[int]) -> None:
        self.block_table += blocks
        self.unsent_blocks += tuple(blocks)
        self.capacity = len(self.block_table) * BLOCK_SIZE

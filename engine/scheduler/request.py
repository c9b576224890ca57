"""A request inside the core."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from blake3 import blake3
from msgspec.structs import astuple

from ..protocol import BLOCK_SIZE, Output, PromptTokens, Sample, Submit
from .prompt_lookup import PromptLookup


class Prompt:
    """What a prompt's n choices share, so that it is held and hashed once."""

    def __init__(
        self, prompt: PromptTokens, dynamic_rope_from: int | None = None, two_way: bool = False
    ) -> None:
        """With `two_way`, each of its tokens sees all the others."""
        self.tokens = array("i", prompt.tokens)
        self.spans = prompt.spans
        self.prediction = prompt.prediction
        self.adapter = prompt.adapter
        own_rope_base = dynamic_rope_from is not None and len(self.tokens) > dynamic_rope_from
        self.root_key = (len(self.tokens) if own_rope_base else 0).to_bytes(32) + prompt.salt
        self._two_way = two_way
        if two_way:  # so each block depends on the whole of it
            self.root_key += blake3(msgspec.msgpack.encode([prompt.tokens, self.spans])).digest()

    @cached_property
    def block_keys(self) -> list[bytes]:
        return list(self.chain_keys(self.root_key, self.tokens, 0))

    def first_span_after(self, position: int) -> int:
        """The index of the first span that reaches beyond `position`."""
        return bisect_right(self.spans, position, key=lambda span: span.stop)

    def two_way_around(self, position: int) -> range | None:
        """The image, or the two-way prompt, that a chunk would cut by ending at this position."""
        if self._two_way:
            return range(len(self.tokens)) if position < len(self.tokens) else None
        index = self.first_span_after(position)
        cut = (span for span in self.spans[index : index + 1] if span.start < position)
        return next((range(span.start, span.stop) for span in cut), None)

    def chain_keys(self, key: bytes, tokens: "array[int]", first_block: int) -> Iterator[bytes]:
        """For each full block from `first_block` on, a hash of all that decides its values."""
        for stop in range((first_block + 1) * BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
            hasher = blake3(key + tokens[stop - BLOCK_SIZE : stop].tobytes())
            first = self.first_span_after(stop - BLOCK_SIZE)
            for span in self.spans[first : first + BLOCK_SIZE]:
                if span.start < stop:
                    hasher.update(msgspec.msgpack.encode(span))
            yield (key := hasher.digest())


class Request:
    """A request's tokens and settings: all that it keeps when it is preempted."""

    def __init__(self, submit: Submit, prompt: Prompt | None = None) -> None:
        """`prompt` is that of the submission, if a sibling has made it already."""
        items = submit.items.value if submit.items else []
        self.id = submit.request_id
        self.prompt = prompt = prompt or Prompt(submit.prompt.value)
        self.tokens = prompt.tokens + array("i", submit.output)
        self.prompt_length = len(prompt.tokens)
        self.max_length = self.prompt_length + submit.sampling.max_tokens
        self.spans = prompt.spans
        self.items = {item.digest: item for item in items}  # emptied at its first token
        self.sampling = submit.sampling
        self.precedence = submit.precedence
        self.place = (
            *astuple(submit.precedence),
            self.id,
        )  # the same order, and quicker to compare
        self.urgency = self.place[:2]  # its precedence, but for the order of arrival
        self.lookup = PromptLookup(self.tokens, prompt.prediction)
        self.awaited_key: bytes | None = None  # of a prefix block that another is computing
        self.compiling = False  # whether its grammar has gone to the workers
        self._output_keys: list[bytes] = []

    def displaces(self, later: "Request") -> bool:
        """Whether to preempt a run that comes after it, rather than wait.

        Background work gives way, and so do the extra choices of a request to another's first.
        """
        if later.precedence.background != self.precedence.background:
            return True
        return bool(later.precedence.sibling) and not self.precedence.sibling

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

    def block_key(self, index: int) -> bytes:
        shared, own = self.prompt.block_keys, self._output_keys
        if index < len(shared):
            return shared[index]
        if index >= len(shared) + len(own):
            last = (own or shared or [self.prompt.root_key])[-1]
            own += self.prompt.chain_keys(last, self.tokens, len(shared) + len(own))
        return own[index - len(shared)]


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
    snapshot: int | None = None  # that its recurrent state starts from
    snapshot_points: list[int] = field(default_factory=list)  # ahead of it, in order
    window_table: list[int] = field(default_factory=list)  # its blocks in sliding-window layers
    first_window_block: int = 0  # it has given up those before this index
    sent_window_blocks: int = 0
    reserved_window_blocks: int = 0
    ended: bool = False

    def add_blocks(self, blocks: list[int]) -> None:
        self.block_table += blocks
        self.unsent_blocks += tuple(blocks)
        self.capacity = len(self.block_table) * BLOCK_SIZE

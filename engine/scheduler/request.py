"""A request inside the core."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field

import msgspec
from blake3 import blake3

from ..protocol import BLOCK_SIZE, Output, Sample, Submit
from .prompt_lookup import Lookup


class Request:
    """What survives a preemption."""

    def __init__(self, submit: Submit, dynamic_rope_from: int | None = None) -> None:
        self.id = submit.request_id
        self.tokens = list(submit.tokens)
        self.prompt_length = submit.prompt_length
        self.max_length = submit.prompt_length + submit.sampling.max_tokens
        self.spans = submit.spans
        self.items = {item.digest: item for item in submit.items}
        self.sampling = submit.sampling
        self.background = submit.background
        self.lookup = Lookup(self.tokens)
        self.awaited_key: bytes | None = None  # a block that it waits for another to compute
        self._keys: list[bytes] = []
        own_base = dynamic_rope_from is not None and self.prompt_length > dynamic_rope_from
        self._root_key = (self.prompt_length if own_base else 0).to_bytes(32)

    def extend(self, samples: list[Sample]) -> Output:
        """Takes the samples, up to the first that ends the answer."""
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
class Run:
    """A request's stay on the workers, from admission to its end or preemption.

    Only a run pins anything. What plans in flight return for one that has ended is dropped.
    """

    request: Request
    row: int
    planned: int  # positions that are computed, or will be by the plans in flight
    target: int  # what `planned` chases: the tokens known or being drawn, but never the last
    cached_blocks: int  # leading blocks that the prefix cache has been told of
    blocks: list[int] = field(default_factory=list)
    unsent_blocks: tuple[int, ...] = ()  # the last ones, which the workers have not been told of
    capacity: int = 0  # the positions that its blocks hold
    pinned_spans: range = range(0)  # the next spans, whose embeddings are held for it
    vision_turn: int = 0
    items_this_turn: int = 0
    ended: bool = False

    def add_blocks(self, blocks: list[int]) -> None:
        self.blocks += blocks
        self.unsent_blocks += tuple(blocks)
        self.capacity = len(self.blocks) * BLOCK_SIZE

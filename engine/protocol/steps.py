"""The messages between a running core and its workers. Each worker answers each plan, in order."""

from collections.abc import Sequence

from msgspec import Struct, field

from .common import EncoderItem, Fault, MediaSpan, Message, Sample, Sampling, Shared

MAX_PLANS_IN_FLIGHT = 2  # workers keep this many staging buffers


class NewRow(Struct, frozen=True, array_like=True):
    """An admitted request, and the row of the workers' tables that it takes over."""

    row: int
    tokens: list[int]
    prompt_length: int
    spans: list[MediaSpan]
    sampling: Sampling
    snapshot: int | None = None  # that its recurrent state starts from
    adapter: int = 0


class Advance(Struct, frozen=True, array_like=True):
    """Encodes a little more of an item that is too large for one step, and then pauses it."""

    digest: bytes
    attempt: int  # tells this start from an earlier one that was abandoned
    patches: int  # it does the work of taking this many through all the linear layers
    item: EncoderItem | None = None  # only at the start


class Encode(Struct, frozen=True, array_like=True):
    """A step's work for the vision encoder."""

    items: list[EncoderItem] = field(default_factory=list)  # a batch, to encode whole
    advance: Advance | None = None
    completed: list[bytes] = field(default_factory=list)  # paused items to move into the cache


class Chunk(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Positions [start, stop) of a row. If it reaches the row's end, a token is sampled."""

    row: int
    start: int
    stop: int
    new_blocks: Sequence[int] = ()  # appended to the row's block table
    # Draft tokens for the positions from `stop` on. Each accepted one yields one more token.
    draft: Sequence[int] = ()
    snapshot: int | None = None  # that takes a copy of the recurrent state at `stop`
    new_window_blocks: Sequence[int] = ()  # appended to its table for sliding-window layers


class Plan(Message, frozen=True):
    """One step. `freed_rows` is applied first, and the other fields in order."""

    evicted: list[bytes] = field(default_factory=list)  # cached items, or paused ones
    encode: Encode | None = None
    new_rows: list[NewRow] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    # These compile beside the steps, and are named in every plan until they are ready.
    grammars: list[Shared[str]] = field(default_factory=list)
    freed_rows: list[int] = field(default_factory=list)

    @property
    def has_work(self) -> bool:
        return bool(self.encode or self.new_rows or self.chunks or self.grammars)


class StepResult(Message, frozen=True):
    samples: list[list[Sample] | Fault]  # for each chunk
    encoder_s: float = 0.0
    compiled: Sequence[bool] = ()  # for each of the plan's grammars
    slow_rows: dict[int, float] = field(default_factory=dict)  # the seconds to sample each
    encoded: bool = False  # the item that the plan advanced has reached its end
    embeddings: dict[int, bytes] = field(default_factory=dict)  # by row, of those that have ended

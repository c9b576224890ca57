"""The messages between the frontend and a running core."""

from msgspec import Struct, field

from .common import EncoderItem, FinishReason, MediaSpan, Message, Sample, Sampling, Shared


class PromptTokens(Struct, frozen=True, array_like=True):
    """What a prompt's n choices have in common, but for its pixels."""

    tokens: list[int]
    spans: list[MediaSpan] = []  # in order
    salt: bytes = b""  # only prompts with the same salt share KV blocks
    prediction: list[int] = []  # a guess at the answer, from which draft tokens are taken
    adapter: int = 0  # its LoRA adapter's slot, which its salt covers; 0 is the base


class Precedence(Struct, frozen=True, array_like=True, order=True):
    """A request's place in the queue. The lowest is admitted first, and preempted last."""

    background: bool = False
    priority: int = 0
    turn: int = 0  # rises with the time of arrival
    sibling: int = 0  # how many choices of the same API request come before it


class Submit(Message, frozen=True):
    """A request that an idle engine could finish, with its output so far."""

    request_id: int
    prompt: Shared[PromptTokens]
    sampling: Sampling
    items: Shared[list[EncoderItem]] | None = None
    output: list[int] = field(default_factory=list)
    precedence: Precedence = Precedence()


class Cancel(Message, frozen=True):
    request_id: int


class Ping(Message, frozen=True):
    """Asks an idle engine to run an empty step, as a health check of all its processes."""


class Admitted(Message, frozen=True):
    """A request has left the waiting queue, for the first time or after a preemption."""

    request_id: int
    cached_tokens: int  # served by the prefix cache
    has_media: bool = False  # whether any lies past those tokens


class Preempted(Message, frozen=True):
    """A request has given up its KV blocks, and is waiting again."""

    request_id: int
    # It had dropped them, or came without some. So it has left, and must be submitted with all.
    needs_pixels: bool = False


class Compiling(Message, frozen=True):
    """A waiting request's grammar has gone to the workers."""

    request_id: int


Event = Admitted | Preempted | Compiling


class Scheduled(Message, frozen=True):
    """Sent before the plan that these events belong to reaches the workers."""

    events: list[Event]  # in order


class Output(Struct, frozen=True, array_like=True, gc=False):
    request_id: int
    samples: list[Sample]
    finish_reason: FinishReason | None
    predicted: tuple[int, int] | None = None  # accepted and rejected drafts from its prediction
    embedding: bytes = b""  # float32, from a pooling model, in place of any sample


class Stats(Struct, kw_only=True, array_like=True):
    """The scheduler's state, and its counts since the core started."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    pinned_items: int = 0
    preemptions: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    reused_items: int = 0  # that a prompt needed, and found in the encoder cache
    # The counts above grow as steps are planned or completed; those below only as they complete.
    batches: int = 0  # steps that ran the decoder
    batched_sequences: int = 0
    encoder_batches: int = 0
    encoded_items: int = 0
    encoder_s: float = 0.0  # the workers' total time in the encoder, for users of engine.stats


class Outputs(Message, frozen=True):
    """A step has finished."""

    outputs: list[Output]
    stats: Stats
    # This step's encoder time, for each request that has not sampled since its admission.
    encoder_s: dict[int, float] = field(default_factory=dict)

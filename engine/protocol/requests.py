"""The messages between the frontend and a running core."""

from msgspec import Struct

from .common import EncoderItem, FinishReason, MediaSpan, Message, Sample, Sampling


class Submit(Message, frozen=True):
    """A request that an idle engine could finish, with its output so far."""

    request_id: int
    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    spans: list[MediaSpan]  # in order
    items: list[EncoderItem]
    sampling: Sampling
    background: bool = False  # yields to every request that is not


class Cancel(Message, frozen=True):
    request_id: int


class Ping(Message, frozen=True):
    """Asks an idle engine to run an empty step, which shows that all its processes answer."""


class Started(Message, frozen=True):
    """These requests are about to reach the workers."""

    cached_tokens: dict[int, int]  # by request id


class Output(Struct, frozen=True, array_like=True, gc=False):
    request_id: int
    samples: list[Sample]
    finish_reason: FinishReason | None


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
    # From one Outputs to the next, the rest grow by exactly that step's share.
    batches: int = 0  # steps that ran the decoder
    batched_sequences: int = 0
    encoder_batches: int = 0
    encoded_items: int = 0
    encoder_s: float = 0.0  # the time that the workers spent in the encoder


class Outputs(Message, frozen=True):
    """A step has finished."""

    outputs: list[Output]
    stats: Stats

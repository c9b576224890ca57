"""The parts of a request that all three processes share."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

# Faults of one request: its logits were not finite, or its grammar could not go on.
Fault = Literal["corrupt", "grammar"]
FinishReason = Literal["stop", "length", Fault]

Value = TypeVar("Value")

NO_PIXELS = np.empty((0, 0, 0, 3), np.uint8)


class Message(Struct, frozen=True, tag=True, array_like=True):
    """The base of all that is sent over a channel. The tag tells a union's members apart."""


class Shared(Generic[Value]):
    """A large value that many messages carry, such as the prompt of a request's n choices.

    It crosses a channel once. For as long as the sender keeps this object, the receiver gets one
    and the same object from every message. It is hashed by identity.
    """

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Value) -> None:
        self.value = value


class EncoderItem(Struct, frozen=True, array_like=True, eq=False, weakref=True):
    """The unit of encoding and of caching: a tile, an untiled image, or a group of frames."""

    digest: bytes  # of the pixels, their shape, and any setting that changes the embeddings
    pixels: np.ndarray  # uint8 [frames, height, width, 3]
    patches: int  # what it costs the encoder
    tokens: int  # the embeddings it yields
    inputs: dict[str, np.ndarray] = {}  # from transformers' processor, in place of `pixels`
    adapter: int = 0  # the slot to encode it with, which its digest covers

    @property
    def has_pixels(self) -> bool:
        """An item that was sent before comes without, since a cache most likely has it."""
        return bool(self.pixels.size or self.inputs)

    def without_pixels(self) -> "EncoderItem":
        return EncoderItem(self.digest, NO_PIXELS, self.patches, self.tokens)


class MediaSpan(Struct, frozen=True, array_like=True):
    """The prompt positions that one encoder item's embeddings fill."""

    digest: bytes
    start: int
    length: int
    grid: tuple[int, int] = (0, 0)  # rows and columns of tokens, for M-RoPE
    # Its time within its video, for M-RoPE. An image, or the start of a video, has 0.
    seconds: float = 0.0

    @property
    def stop(self) -> int:
        return self.start + self.length

    def rows_within(self, start: int, stop: int) -> range:
        """The embedding rows that prompt positions [start, stop) need; empty if none."""
        return range(max(start - self.start, 0), min(stop - self.start, self.length))


class TokenRules(Struct, frozen=True, array_like=True):
    """A request's rules for particular tokens, as arrays that are ready to upload."""

    bias_ids: np.ndarray  # int32
    biases: np.ndarray  # float32
    allowed_ids: np.ndarray  # int32; empty allows all
    # int32 [sequences, longest], padded on the left with -1. The answer may contain none of them.
    banned: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in astuple(self))


class Sampling(Struct, frozen=True, kw_only=True):
    """How to sample one choice's tokens, with every default resolved."""

    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0  # 0 is off
    token_rules: Shared[TokenRules] | None = None
    seed: int = 0
    choice: int = 0  # which of a request's n choices this is
    logprobs: int | None = None  # how many alternatives to report
    grammar: Shared[str] | None = None  # for llguidance, already validated


class Sample(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One generated token."""

    token: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()

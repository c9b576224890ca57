"""One answer in the making, with all that is needed to resume it on another core."""

from dataclasses import dataclass, field

from ...engine.protocol import (
    FinishReason,
    Output,
    Precedence,
    PromptTokens,
    Sample,
    Sampling,
    Shared,
)
from ..errors import RequestError
from ..telemetry.trace import ChoiceTrace
from .pixels import PromptPixels

SUSPECT_AFTER_CRASHES_WITHOUT_TOKEN = 2
SUSPECT_AFTER_CRASHES = 12  # catches a request that gains a token or two before each crash
TOKENS_TO_FORGIVE_CRASHES = 16


class Listener:
    def choice_changed(self, choice: "Choice", new_tokens: int) -> None:
        """Called when a choice has new tokens, and when it has ended."""


@dataclass(eq=False)
class Choice:
    """One of a prompt's n answers. Its reader keeps a cursor into `samples`: there is no queue."""

    prompt: Shared[PromptTokens]
    pixels: PromptPixels | None
    sampling: Sampling
    trace: ChoiceTrace
    listener: Listener
    precedence: Precedence = field(default_factory=Precedence)

    samples: list[Sample] = field(default_factory=list)
    embedding: bytes = b""
    accepted_predictions: int = 0
    rejected_predictions: int = 0
    finish_reason: FinishReason | None = None
    error: RequestError | None = None
    ended: bool = False

    reached_workers: bool = False  # of the current core
    home: int | None = None  # the only replica that it may run on, since it may have crashed it
    holds_pixels: bool = False  # from when it is due in the core until its next token
    crashes_since_token: int = 0
    crashes: int = 0  # since it last gained TOKENS_TO_FORGIVE_CRASHES tokens between two
    length_at_crash: int = 0

    @property
    def suspect(self) -> bool:
        """Whether it has been running in so many crashes that it may be their cause."""
        return (
            self.crashes_since_token >= SUSPECT_AFTER_CRASHES_WITHOUT_TOKEN
            or self.crashes >= SUSPECT_AFTER_CRASHES
        )

    def count_crash(self) -> None:
        self.crashes_since_token += 1
        self.crashes += 1
        self.length_at_crash = len(self.samples)

    def extend(self, output: Output, now: float) -> None:
        if output.samples or output.embedding:
            self.samples += output.samples
            self.embedding = output.embedding
            self.trace.sampled(len(output.samples), now)
        if self.holds_pixels:
            self.release_pixels()
        if output.predicted:
            self.accepted_predictions += output.predicted[0]
            self.rejected_predictions += output.predicted[1]
        self.crashes_since_token = 0
        if len(self.samples) >= self.length_at_crash + TOKENS_TO_FORGIVE_CRASHES:
            self.crashes, self.home = 0, None

    def release_pixels(self) -> None:
        if self.pixels and self.holds_pixels:
            self.holds_pixels = False
            self.pixels.release(self)

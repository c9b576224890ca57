"""Which phase a request is in, and where its time has gone."""

import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import RequestError
from .counts import Counts

# "send" is the wait for the reader after the last token. It is no part of a request's total.
Phase = Literal["fetch", "preprocess", "queue", "encode", "prefill", "decode", "send"]
PHASES: tuple[Phase, ...] = get_args(Phase)
TIMED_PHASES = PHASES[:-1]
# A request whose images, prompts or choices are in several phases is in the first of these.
PRECEDENCE: tuple[Phase, ...] = ("decode", "encode", "prefill", "queue", "fetch", "preprocess")


class RequestTrace:
    """A request is in one phase at any moment, so its phases add up to its total."""

    def __init__(self, request_id: str = "", counts: Counts | None = None) -> None:
        self.id = request_id
        self.counts = counts or Counts()  # of the whole engine
        self.phase: Phase = "preprocess"
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.arrived_at = self._charged_until = time.monotonic()
        self.prompts: list[list[ChoiceTrace]] = []  # each one's choices; none for /tokenize
        self.prompt_tokens = self.image_tokens = 0
        self.has_token = False
        self.replica: int | None = None  # that it was last sent to
        self.resumptions = 0  # after a preemption or a restart
        self.raised: type[RequestError] | None = None  # an instance would keep the request alive
        self.param: str | None = None  # the part of the request that `raised` blames
        self.stopped_in: Phase | None = None  # where it was first cancelled or failed
        self._parts = dict.fromkeys(PRECEDENCE, 0)  # how many of its parts are in each phase

    @property
    def choices(self) -> "list[ChoiceTrace]":
        return [choice for choices in self.prompts for choice in choices]

    @property
    def cached_tokens(self) -> int:
        return sum(choices[0].cached_tokens or 0 for choices in self.prompts if choices)

    @property
    def error(self) -> type[RequestError] | None:
        return self.raised or next((each.error for each in self.choices if each.error), None)

    @property
    def finished(self) -> bool:
        """Whether its reader got every choice to the end."""
        return bool(self.prompts) and not self.error and all(x.finish_reason for x in self.choices)

    @property
    def total_s(self) -> float:
        return sum(self.seconds[phase] for phase in TIMED_PHASES)

    def add_prompt(
        self, tokens: int, image_tokens: int, n: int = 0, max_tokens: int = 0
    ) -> "list[ChoiceTrace]":
        """Returns the traces of its `n` choices, which start in the queue."""
        self.prompt_tokens += tokens
        self.image_tokens += image_tokens
        choices = [ChoiceTrace(self, index, tokens, max_tokens) for index in range(n)]
        self.prompts.append(choices)
        for choice in choices:
            choice.move("queue")
        return choices

    @contextmanager
    def during(self, phase: Literal["fetch", "preprocess"]) -> Generator[None]:
        self.move_part(None, phase)
        try:
            yield
        except BaseException:
            self.stopped_in = self.stopped_in or ("fetch" if self._parts["fetch"] else phase)
            raise
        finally:
            self.move_part(phase, None)

    def move_part(self, old: Phase | None, new: Phase | None, now: float | None = None) -> None:
        """One of its downloads, prompts or choices changes phase."""
        if old:
            self._parts[old] -= 1
        if new:
            self._parts[new] += 1
        busy: list[Phase] = [phase for phase in PRECEDENCE if self._parts[phase]]
        phase = busy[0] if busy else "send" if self.prompts else "preprocess"
        if phase != self.phase:
            self.charge(now)
            self.phase = phase

    def charge(self, now: float | None = None) -> None:
        """Adds the time since the last charge to the current phase."""
        elapsed_s = self._take_elapsed(now or time.monotonic())
        self.seconds[self.phase] += elapsed_s

    def charge_step(self, encoder_s: float, now: float) -> None:
        """Until the first token, encoding and prefill alternate, and the core reports the split."""
        if self.phase in ("encode", "prefill"):
            elapsed_s = self._take_elapsed(now)
            encoder_s = min(encoder_s, elapsed_s)  # the step may have begun before its admission
            self.seconds["encode"] += encoder_s
            self.seconds["prefill"] += elapsed_s - encoder_s

    def _take_elapsed(self, now: float) -> float:
        since, self._charged_until = self._charged_until, max(now, self._charged_until)
        return self._charged_until - since


@dataclass(eq=False, slots=True)
class ChoiceTrace:
    """The phase, times and counts of one choice. The journal tells it what the core reports."""

    request: RequestTrace
    index: int  # among its prompt's choices. The first one counts the prompt's tokens.
    prompt_tokens: int
    max_tokens: int

    phase: Phase | None = None  # None once it has left the journal
    cached_tokens: int | None = None  # at its first admission
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    output_tokens: int = 0  # set when it ends
    error: type[RequestError] | None = None
    finish_reason: str | None = None  # set when its reader has all of it

    def move(self, phase: Phase | None, now: float | None = None) -> None:
        self.request.move_part(self.phase, phase, now)
        self.phase = phase

    def admitted(self, cached_tokens: int, has_media: bool) -> None:
        if self.cached_tokens is not None:
            self.request.resumptions += 1
        else:
            self.cached_tokens = cached_tokens
            if self.index == 0 and self.request.counts.prefix_caching:
                self.request.counts.prefix_queries += self.prompt_tokens
                self.request.counts.prefix_hits += cached_tokens
        self.move("encode" if has_media else "prefill")

    def sampled(self, tokens: int, now: float) -> None:
        """The only telemetry that runs for every token."""
        self.request.counts.generated_tokens += tokens
        if self.first_token_at:
            self.request.counts.inter_token_latency.observe(now - self.last_token_at)
        else:
            self._count_first_token(now)
        self.last_token_at = now
        if self.phase != "decode":
            self.move("decode", now)

    def ended(self, output_tokens: int, complete: bool, error: RequestError | None) -> None:
        """It left the journal: before `delivered`, or after it if a stop string matched."""
        if not self.finish_reason:
            self.output_tokens, self.error = output_tokens, error and type(error)
            if not complete:
                self.request.stopped_in = self.request.stopped_in or self.request.phase
        self.move(None)

    def delivered(self, reason: str, output_tokens: int) -> None:
        """Its reader has all of it. Tokens and errors past a stop string do not count."""
        self.finish_reason, self.output_tokens, self.error = reason, output_tokens, None

    def _count_first_token(self, now: float) -> None:
        request, counts = self.request, self.request.counts
        self.first_token_at = now
        if self.index == 0:
            counts.prompt_tokens += self.prompt_tokens
            counts.cached_tokens += self.cached_tokens or 0
        if not request.has_token:
            request.has_token = True
            counts.time_to_first_token.observe(now - request.arrived_at)

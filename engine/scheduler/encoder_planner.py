"""Schedules the vision encoder, in pieces small enough to run between two decode steps."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from ..protocol import Advance, Encode, EncoderItem, Limits, MediaSpan
from .encoder_cache import EncoderCache
from .request import RunningRequest

# About one photo. After this many a request goes to the back of the queue, so that others get in.
ITEMS_PER_TURN = 16
SIZE_CLASS_RATIO = 4


@dataclass(slots=True)
class _PausedItem:
    digest: bytes
    attempt: int
    background: bool
    finished: bool = False


@dataclass(slots=True)
class _Work:
    patches: int  # that it may still take
    items: list[EncoderItem] = field(default_factory=list)
    advance: Advance | None = None
    completed: list[bytes] = field(default_factory=list)


class EncoderPlanner:
    """Encodes items just before the prefill reaches them, and pins each until it is consumed.

    A run pins only its next spans, with no gaps. So it can always consume and free them, and a
    cache that holds the largest item can never deadlock.

    An item that is too large for a step is advanced a little in each. Items fall into size classes,
    which take turns, so a thumbnail never waits for a photo. A class has at most one paused item,
    which holds about half the memory of a whole pass. So together they hold 2/3 of what is planned
    for the largest item, and a batch beside them may take the other third.
    """

    def __init__(self, limits: Limits) -> None:
        self.cache = EncoderCache(limits.encoder_cache_tokens)
        self.reused_items = 0
        self._limits = limits
        self._waiting: dict[RunningRequest, None] = {}  # those with a span that is not pinned yet
        self._turns = count(1)
        self._decode_steps_owed = 0
        self._paused: dict[int, _PausedItem] = {}  # by size class
        self._last_turn: defaultdict[int, int] = defaultdict(int)  # by size class
        self._abandoned: list[bytes] = []

    def admit(self, run: RunningRequest) -> bool:
        """Returns whether the run has media beyond its cached prefix."""
        # Those in its cached prefix too: the next turn needs them if it drops an earlier one.
        for span in run.request.spans:
            self.cache.touch(span.digest)
        first = run.request.prompt.first_span_after(run.num_scheduled)
        run.pinned_spans = range(first, first)
        run.encoder_turn = next(self._turns)
        if _next_span(run):
            self._waiting[run] = None
        return run in self._waiting

    def release(self, run: RunningRequest) -> None:
        self._waiting.pop(run, None)
        self.unpin_before(run, len(run.request.tokens))

    def lacking_pixels(self) -> list[RunningRequest]:
        """The runs whose next item is in no cache, and came without its pixels."""
        return [
            run
            for run in self._waiting
            if (span := _next_span(run)) and span.digest not in self.cache
            if not run.request.items[span.digest].has_pixels
        ]

    def ready_until(self) -> dict[RunningRequest, int]:
        """For each run that lacks an embedding, the position up to which it can prefill."""
        return {run: span.start for run in self._waiting if (span := _next_span(run))}

    def unpin_before(self, run: RunningRequest, position: int) -> None:
        while (
            run.pinned_spans and (span := run.request.spans[run.pinned_spans[0]]).stop <= position
        ):
            self.cache.unpin(span.digest)
            run.pinned_spans = run.pinned_spans[1:]

    def take_evicted(self) -> list[bytes]:
        """What the workers should drop: cached items, and paused ones that nobody wants."""
        abandoned, self._abandoned = self._abandoned, []
        return abandoned + self.cache.take_evicted()

    def finished(self, advance: Advance) -> None:
        """The workers report that this has taken its item to the end."""
        for paused in self._paused.values():
            paused.finished |= paused.attempt == advance.attempt

    def plan(self, runs: list[RunningRequest]) -> Encode | None:
        """This step's work for the encoder. It advances `ready_until` for the runs served."""
        waiting = {run: span for run in self._waiting if (span := _next_span(run))}
        self._waiting = dict.fromkeys(waiting)
        for size_class, paused in list(self._paused.items()):
            wanted_by = [run for run, span in waiting.items() if span.digest == paused.digest]
            paused.background = all(run.request.precedence.background for run in wanted_by)
            if not wanted_by:
                self._abandon(size_class)
        if not waiting:
            return None

        def order(run: RunningRequest) -> tuple[object, int, int]:
            size_class = self._size_class(run.request.items[waiting[run].digest])
            return run.request.urgency, self._last_turn[size_class], run.encoder_turn

        work = _Work(self._budget([run for run in runs if run not in waiting]))
        for run in sorted(waiting, key=order):
            if not self._serve(run, work):
                break  # or later runs could keep the cache full and starve this one
        if work.items or work.advance:
            self._decode_steps_owed = self._limits.steps_between_encodes
        elif not work.completed:
            return None
        return Encode(work.items, work.advance, work.completed)

    def _budget(self, other_runs: list[RunningRequest]) -> int:
        """The patches that this step may encode. `other_runs` are not waiting for the encoder."""
        limits, streaming = self._limits, any(map(_is_streaming, other_runs))
        if streaming and self._decode_steps_owed:
            self._decode_steps_owed -= 1
            return 0
        if not all(paused.finished for paused in self._paused.values()):
            return max(min(limits.step_patches_while_streaming, limits.max_item_patches // 3), 1)
        return limits.step_patches_while_streaming if streaming else limits.step_patches

    def _serve(self, run: RunningRequest, work: _Work) -> bool:
        """Pins the spans of the run's next chunk, encoding what fits. False if the cache fills."""
        while (
            span := _next_span(run)
        ) and span.start < run.num_scheduled + self._limits.step_tokens:
            if span.digest in self.cache:
                self.reused_items += 1
            else:
                item = run.request.items[span.digest]
                background = run.request.precedence.background
                if not (item.has_pixels and self._fit_or_advance(item, background, work)):
                    break
                if not self.cache.has_room(item.tokens):
                    return False
                self._complete(item, work)
                run.items_this_turn += 1
                if run.items_this_turn == ITEMS_PER_TURN:
                    run.encoder_turn, run.items_this_turn = next(self._turns), 0
            self.cache.pin(span.digest)
            run.pinned_spans = range(run.pinned_spans.start, run.pinned_spans.stop + 1)
        return True

    def _fit_or_advance(self, item: EncoderItem, background: bool, work: _Work) -> bool:
        """Whether this step can give the item's embeddings. If not, advances it if it may."""
        size_class = self._size_class(item)
        paused = self._paused.get(size_class)
        if paused and paused.digest != item.digest:
            if background or not paused.background:
                return False
            self._abandon(size_class)
            paused = None
        if paused and paused.finished:
            return True
        fits = self._cost(item) <= work.patches and len(work.items) < self._limits.step_items
        if fits and not paused:
            return True
        if work.patches and not work.items:
            patches = self._limits.step_patches_while_streaming  # so a newcomer never waits long
            first = None if paused else item
            paused = paused or _PausedItem(item.digest, next(self._turns), background)
            self._paused[size_class], self._last_turn[size_class] = paused, next(self._turns)
            work.advance, work.patches = Advance(item.digest, paused.attempt, patches, first), 0
        return False

    def _complete(self, item: EncoderItem, work: _Work) -> None:
        size_class = self._size_class(item)
        if self._paused.pop(size_class, None):
            work.completed.append(item.digest)
        else:
            work.items.append(item)
            work.patches -= self._cost(item)
            self._last_turn[size_class] = next(self._turns)
        self.cache.add(item.digest, item.tokens)

    def _abandon(self, size_class: int) -> None:
        self._abandoned.append(self._paused.pop(size_class).digest)

    def _cost(self, item: EncoderItem) -> int:
        """In patches. Attention makes each patch of a large item cost as much as several."""
        return max(item.patches, item.patches**2 // (self._limits.costly_patches or item.patches))

    def _size_class(self, item: EncoderItem) -> int:
        """0 for the largest items, 1 for those of up to a quarter of that size, and so on."""
        return int(math.log(max(self._limits.max_item_patches / item.patches, 1), SIZE_CLASS_RATIO))


def _is_streaming(run: RunningRequest) -> bool:
    """Whether it is decoding. Its first token may still be in flight."""
    return max(run.num_scheduled, run.request.prompt_length) < run.num_needed


def _next_span(run: RunningRequest) -> MediaSpan | None:
    """The first span that the run still needs and has not pinned."""
    spans, index = run.request.spans, run.pinned_spans.stop
    return spans[index] if index < len(spans) else None

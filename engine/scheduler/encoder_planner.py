"""Schedules the vision encoder, in pieces small enough to run between two decode steps."""

from dataclasses import dataclass
from itertools import count

from ..protocol import Encode, EncoderItem, Limits, MediaSpan
from .encoder_cache import EncoderCache
from .request import RunningRequest

# About one photo. After this many a request goes to the back of the queue, so that others get in.
ITEMS_PER_TURN = 16


@dataclass(slots=True)
class _Batch:
    items: list[EncoderItem]
    start_layer: int
    stop_layer: int


class EncoderPlanner:
    """Encodes items just before the prefill reaches them, and pins each until it is consumed.

    A run pins only its next spans, with no gaps. So it can always consume and free them, and a
    cache that holds the largest item can never deadlock.
    """

    def __init__(self, limits: Limits) -> None:
        self.cache = EncoderCache(limits.encoder_cache_tokens)
        self.reused_items = 0
        self._limits = limits
        self._waiting: dict[RunningRequest, None] = {}  # those with a span that is not pinned yet
        self._turns = count()
        self._decode_steps_owed = 0
        self._partial_batch: _Batch | None = None  # one large item, part of the way through

    def admit(self, run: RunningRequest) -> bool:
        """Returns whether the run has media beyond its cached prefix."""
        first = run.request.prompt.first_span_after(run.num_scheduled)
        run.pinned_spans = range(first, first)
        run.encoder_turn = next(self._turns)
        if _next_span(run):
            self._waiting[run] = None
        return run in self._waiting

    def release(self, run: RunningRequest) -> None:
        self._waiting.pop(run, None)
        self.unpin_before(run, len(run.request.tokens))

    def ready_until(self) -> dict[RunningRequest, int]:
        """For each run that lacks an embedding, the position up to which it can prefill."""
        return {run: span.start for run in self._waiting if (span := _next_span(run))}

    def unpin_before(self, run: RunningRequest, position: int) -> None:
        while (
            run.pinned_spans and (span := run.request.spans[run.pinned_spans[0]]).stop <= position
        ):
            self.cache.unpin(span.digest)
            run.pinned_spans = run.pinned_spans[1:]

    def plan(self, runs: list[RunningRequest]) -> Encode | None:
        """This step's work for the encoder. It advances `ready_until` for the runs served."""
        waiting = {run: span for run in self._waiting if (span := _next_span(run))}
        self._waiting = dict.fromkeys(waiting)
        wanted = {span.digest for span in waiting.values()}
        if self._partial_batch and self._partial_batch.items[0].digest not in wanted:
            self._partial_batch = None
        if not waiting:
            return None

        patches = self._budget([run for run in runs if run not in waiting])
        limits = self._limits
        batch = _Batch([], 0, limits.vision_layers)
        for run in sorted(waiting, key=lambda run: (run.request.urgency, run.encoder_turn)):
            if not self._serve(run, batch, patches):
                break  # or later runs could keep the cache full and starve this one
        if not batch.items:
            return None
        self._decode_steps_owed = limits.steps_between_encodes
        self._partial_batch = batch if batch.stop_layer < limits.vision_layers else None
        return Encode([] if batch.start_layer else batch.items, batch.start_layer, batch.stop_layer)

    def _budget(self, other_runs: list[RunningRequest]) -> int:
        """The patches that this step may encode. `other_runs` are not waiting for the encoder."""
        if not any(map(_is_streaming, other_runs)):
            return self._limits.step_patches
        if self._decode_steps_owed:
            self._decode_steps_owed -= 1
            return 0
        return self._limits.step_patches_while_streaming

    def _serve(self, run: RunningRequest, batch: _Batch, patches: int) -> bool:
        """Pins the spans of the run's next chunk, encoding what fits. False if the cache fills."""
        while (
            span := _next_span(run)
        ) and span.start < run.num_scheduled + self._limits.step_tokens:
            if span.digest in self.cache:
                self.reused_items += 1
            else:
                item = run.request.items[span.digest]
                layers = self._layers_for(item, batch, patches)
                if not (layers and patches):
                    break
                if not self.cache.has_room(item.tokens):
                    return False
                batch.items.append(item)
                batch.start_layer, batch.stop_layer = layers.start, layers.stop
                if layers.stop < self._limits.vision_layers:
                    break
                self.cache.add(item.digest, item.tokens)
                run.items_this_turn += 1
                if run.items_this_turn == ITEMS_PER_TURN:
                    run.encoder_turn, run.items_this_turn = next(self._turns), 0
            self.cache.pin(span.digest)
            run.pinned_spans = range(run.pinned_spans.start, run.pinned_spans.stop + 1)
        return True

    def _layers_for(self, item: EncoderItem, batch: _Batch, patches: int) -> range:
        """The layers that the item can pass through in this batch; empty if it must wait."""
        layers = range(self._limits.vision_layers)
        if batch.items:
            fits = (
                batch.stop_layer - batch.start_layer == len(layers)
                and len(batch.items) < self._limits.step_items
                and item.patches + sum(other.patches for other in batch.items) <= patches
            )
            return layers if fits else range(0)
        if self._partial_batch:
            if item.digest != self._partial_batch.items[0].digest:
                return range(0)
            layers = layers[self._partial_batch.stop_layer :]
        return layers[: max(1, self._limits.vision_layers * patches // item.patches)]


def _is_streaming(run: RunningRequest) -> bool:
    """Whether it is decoding. Its first token may still be in flight."""
    return max(run.num_scheduled, run.request.prompt_length) < run.num_needed


def _next_span(run: RunningRequest) -> MediaSpan | None:
    """The first span that the run still needs and has not pinned."""
    spans, index = run.request.spans, run.pinned_spans.stop
    return spans[index] if index < len(spans) else None

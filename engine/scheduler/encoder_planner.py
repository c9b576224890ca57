"""Schedules the vision encoder, in pieces small enough to go between the tokens of a stream."""

from dataclasses import dataclass
from itertools import count

from ..protocol import Encode, EncoderItem, Limits, MediaSpan
from .encoder_cache import EncoderCache
from .request import Run

# About one photo. A request with more goes to the back of the line, so it cannot hold up others.
ITEMS_PER_TURN = 16


@dataclass(slots=True)
class _Batch:
    items: list[EncoderItem]
    start_layer: int
    stop_layer: int


class VisionPlanner:
    """Encodes items just before the prefill reaches them, and pins each until it has passed.

    A run pins only its next spans, with no gaps. So it can always move on and free them, and a
    cache that holds the largest item can never deadlock.
    """

    def __init__(self, limits: Limits) -> None:
        self.cache = EncoderCache(limits.encoder_cache_tokens)
        self.reused_items = 0
        self._limits = limits
        self._waiting: dict[Run, None] = {}  # those with a span that is not pinned yet
        self._turns = count()
        self._steps_to_rest = 0
        self._unfinished: _Batch | None = None  # one large item, part of the way through

    def admit(self, run: Run) -> None:
        first = run.request.first_span_after(run.planned)
        run.pinned_spans = range(first, first)
        run.vision_turn = next(self._turns)
        if _next_span(run):
            self._waiting[run] = None

    def release(self, run: Run) -> None:
        self._waiting.pop(run, None)
        self.unpin_before(run, len(run.request.tokens))

    def horizons(self) -> dict[Run, int]:
        """For each run that lacks an embedding, the position up to which it has all it needs."""
        return {run: span.start for run in self._waiting if (span := _next_span(run))}

    def unpin_before(self, run: Run, position: int) -> None:
        while (
            run.pinned_spans and (span := run.request.spans[run.pinned_spans[0]]).stop <= position
        ):
            self.cache.unpin(span.digest)
            run.pinned_spans = run.pinned_spans[1:]

    def plan(self, runs: list[Run]) -> Encode | None:
        """This step's work for the encoder. Moves the horizons of the runs that it serves."""
        waiting = {run: span for run in self._waiting if (span := _next_span(run))}
        self._waiting = dict.fromkeys(waiting)
        wanted = {span.digest for span in waiting.values()}
        if self._unfinished and self._unfinished.items[0].digest not in wanted:
            self._unfinished = None
        if not waiting:
            return None

        patches = self._budget([run for run in runs if run not in waiting])
        limits = self._limits
        batch = _Batch([], 0, limits.vision_layers)
        for run in sorted(waiting, key=lambda run: (run.request.background, run.vision_turn)):
            if not self._serve(run, batch, patches):
                break  # later runs must not keep the cache pinned against this one
        if not batch.items:
            return None
        self._steps_to_rest = limits.steps_between_encodes
        self._unfinished = batch if batch.stop_layer < limits.vision_layers else None
        return Encode([] if batch.start_layer else batch.items, batch.start_layer, batch.stop_layer)

    def _budget(self, unhindered: list[Run]) -> int:
        """The patches that this step may encode, given the runs that need no more of that."""
        if not any(map(_streams, unhindered)):
            return self._limits.step_patches
        if self._steps_to_rest:
            self._steps_to_rest -= 1
            return 0
        return self._limits.step_patches_while_streaming

    def _serve(self, run: Run, batch: _Batch, patches: int) -> bool:
        """Pins the spans within the run's reach, encoding what fits. False if the cache is full."""
        while (span := _next_span(run)) and span.start < run.planned + self._limits.step_tokens:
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
                    run.vision_turn, run.items_this_turn = next(self._turns), 0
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
        if self._unfinished:
            if item.digest != self._unfinished.items[0].digest:
                return range(0)
            layers = layers[self._unfinished.stop_layer :]
        return layers[: max(1, self._limits.vision_layers * patches // item.patches)]


def _streams(run: Run) -> bool:
    """Whether it has more to say, after a first token that may still be on its way."""
    return max(run.planned, run.request.prompt_length) < run.target


def _next_span(run: Run) -> MediaSpan | None:
    """The first span that the run still needs and has not pinned."""
    spans, index = run.request.spans, run.pinned_spans.stop
    return spans[index] if index < len(spans) else None

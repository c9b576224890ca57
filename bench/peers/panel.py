"""Gives the baseline and every peer the work that Vergence did, and keeps their times."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from rich.console import Console

from ...engine.checkpoint import Checkpoint
from ...engine.errors import VergenceError
from ...engine.sizing.host import free_memory_bytes
from ..client import Json
from .drivers.protocol import Timing
from .lineup import BASELINE, PEERS, Lineup, PeerOptions
from .peer import Peer

MEMORY_SHARE = 0.8  # of what is free; Vergence's caches have yet to fill


@dataclass(frozen=True)
class Work:
    row: str
    bodies: list[Json]
    prompt_tokens: int  # as Vergence counted them

    @property
    def output_tokens(self) -> int:
        return sum(body["max_tokens"] for body in self.bodies)


class Panel:
    """Peers that fit in memory take turns with Vergence. The others get the same work afterwards.

    A peer's failure becomes one of the `problems`. The baseline's is raised.
    """

    def __init__(self, peers: list[Peer], warm_ups: list[list[Json]]) -> None:
        self.results: dict[str, list[tuple[Work, Timing]]] = defaultdict(list)  # by peer
        self.problems: list[str] = []
        self.timed_apart: list[str] = []
        self._waiting, self._warm_ups = list(peers), warm_ups
        self._running: list[Peer] = []
        self._works: list[Work] = []
        self._log = Console(stderr=True, log_path=False, markup=False).log

    @classmethod
    def prepare(
        cls,
        checkpoint: Checkpoint,
        options: PeerOptions,
        with_baseline: bool,
        warm_ups: list[list[Json]],
    ) -> Self:
        """Installs and converts whatever is needed, but starts nothing."""
        lineup = Lineup(checkpoint, options, with_baseline)
        panel = cls([lineup.baseline()] if with_baseline else [], warm_ups)
        for name, place in options.places.items():
            before = len(panel._waiting)
            try:
                for peer in PEERS[name](lineup, place):
                    if any(map(_has_images, warm_ups)) or not peer.only_images:
                        panel._waiting.append(peer)
            except VergenceError as error:
                extent = "partly " if len(panel._waiting) > before else ""
                panel._report(f"{name} was {extent}left out. {error}")
        return panel

    @contextmanager
    def running(self, at_least_one: bool = False) -> Iterator[None]:
        """Starts and warms up as many of the waiting peers as fit, in their order."""
        spare = MEMORY_SHARE * free_memory_bytes()
        with ExitStack() as stack:
            stack.callback(self._running.clear)
            while self._waiting and (at_least_one or self._waiting[0].memory_bytes <= spare):
                peer, at_least_one = self._waiting.pop(0), False
                spare -= peer.memory_bytes
                stack.callback(peer.stop)
                self._running.append(peer)
                self._log(f"Starting {peer.name}")
                with self._dropping(peer, "did not start"):
                    peer.start()
                    for bodies in self._warm_ups:
                        peer.time(bodies)
            yield

    def time(self, work: Work) -> None:
        self._works.append(work)
        self._time_running(work)

    def finish(self) -> None:
        """Times the peers that did not fit beside Vergence, which must have stopped by now."""
        while self._waiting:
            with self.running(at_least_one=True):
                self.timed_apart += [peer.name for peer in self._running]
                for work in self._works:
                    self._time_running(work)

    def _time_running(self, work: Work) -> None:
        for peer in list(self._running):
            if peer.only_images and not _has_images(work.bodies):
                continue
            with self._dropping(peer, f"failed in {work.row}"):
                timing = peer.time(work.bodies) or self._baseline_timing(work)
                self._log(f"{work.row}: {timing.seconds:.3g} s for {peer.name}")
                self._keep(peer, work, timing)

    def _baseline_timing(self, work: Work) -> Timing:
        """The baseline is first in line, so it has had this work."""
        return next(timing for done, timing in self.results[BASELINE] if done is work)

    def _keep(self, peer: Peer, work: Work, timing: Timing) -> None:
        ours = (work.prompt_tokens, work.output_tokens)
        theirs = (timing.prompt_tokens, timing.output_tokens)
        if ours == theirs:
            self.results[peer.name].append((work, timing))
            return
        problem = (
            f"Unequal work in {work.row}: {ours[0]} prompt and {ours[1]} output tokens, "
            f"against {theirs[0]} and {theirs[1]} for {peer.name}."
        )
        if peer.name == BASELINE:
            raise VergenceError(problem)
        self._report(problem)

    @contextmanager
    def _dropping(self, peer: Peer, what_happened: str) -> Iterator[None]:
        try:
            yield
        except VergenceError as error:
            if peer.name == BASELINE:
                raise VergenceError(f"The baseline {what_happened}. {error}") from None
            self._report(f"{peer.name} {what_happened}. {error}")
            self._running.remove(peer)
            peer.stop()  # at once, as it may still be using the cores

    def _report(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
            self._log(problem)


def _has_images(bodies: list[Json]) -> bool:
    return any("image_url" in part for body in bodies for part in body["messages"][0]["content"])

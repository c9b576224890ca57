"""A stand-in for torch.cuda, whose device is as late as a real one may be.

Queued work finishes only while the host waits for it. All streams share one queue.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Self
from weakref import WeakSet

from .allocator import MIB, CachingAllocator

CONTEXT_BYTES = 400 * MIB  # about what a process's CUDA context takes


class CudaMisuse(Exception):
    """On a GPU, this would have raised or given a wrong answer."""


@dataclass(frozen=True)
class Card:
    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    total_memory: int


RTX_2080_TI = Card("RTX 2080 Ti", 7, 5, 68, 64 << 10, 11 << 30)
RTX_4090 = Card("RTX 4090", 8, 9, 128, 99 << 10, 24 << 30)
H100 = Card("H100", 9, 0, 132, 227 << 10, 80 << 30)


class FakeCuda:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.allocator = CachingAllocator()
        self.taken_bytes = 0  # by other processes
        self.launches: Counter[str] = Counter()  # of ops, copies, kernels and graphs, by name
        self.variants: list[str] = []  # each Triton kernel that would have been compiled
        self.syncs = 0  # waits for the whole queue, such as a read of a device tensor
        self.finished = 0  # items of the queue
        self.stream = Stream(self)
        self.capture: Graph | None = None
        self.graphs: WeakSet[Graph] = WeakSet()
        self.queue: deque[Callable[[], object]] = deque()

    @property
    def pool(self) -> Hashable:
        return self.capture.pool() if self.capture else self.stream

    def launch(self, name: str, effect: Callable[[], object] = lambda: None) -> None:
        if not self.capture:
            self.launches[name] += 1
            self.queue.append(effect)

    def advance(self) -> None:
        """Finishes the oldest item of the queue."""
        if self.queue:
            self.queue.popleft()()
            self.finished += 1

    def synchronize(self, device: object = None) -> None:
        self.refuse_in_capture("A sync")
        self.syncs += 1
        while self.queue:
            self.advance()

    def refuse_in_capture(self, what: str) -> None:
        if self.capture:
            raise CudaMisuse(f"{what} is not permitted while a graph is captured")

    def functions(self) -> dict[str, Any]:
        """The replacements for torch.cuda's attributes."""
        card, memory = self.card, self.allocator
        return {
            "_lazy_init": lambda: None,
            "is_available": lambda: True,
            "device_count": lambda: 8,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "get_device_name": lambda device=None: card.name,
            "get_device_properties": lambda device=None: card,
            "get_device_capability": lambda device=None: (card.major, card.minor),
            "is_bf16_supported": lambda including_emulation: card.major >= 8,
            "mem_get_info": lambda device=None: (self._free_bytes(), card.total_memory),
            "memory_reserved": lambda: memory.reserved,
            "max_memory_reserved": lambda: memory.peak_reserved,
            "reset_peak_memory_stats": memory.reset_peaks,
            "empty_cache": self._empty_cache,
            "synchronize": self.synchronize,
            "Event": partial(Event, self),
            "Stream": partial(Stream, self),
            "current_stream": lambda device=None: self.stream,
            "stream": self._on_stream,
            "CUDAGraph": partial(Graph, self),
            "graph": self._capturing,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: self.capture is not None,
        }

    def compiled_kernel(self, name: str, key: str) -> Any:
        """What Triton launches, once its binder has chosen the variant."""
        self.refuse_in_capture(f"Loading {name}")
        self.variants.append(f"{name} {key}")
        return SimpleNamespace(
            function=None,
            packed_metadata=None,
            launch_metadata=lambda *arguments: None,
            run=lambda *arguments: self.launch(f"triton.{name}"),
        )

    def _free_bytes(self) -> int:
        return self.card.total_memory - CONTEXT_BYTES - self.taken_bytes - self.allocator.reserved

    def _empty_cache(self) -> None:
        self.refuse_in_capture("Freeing memory")
        self.allocator.empty_cache({graph.pool() for graph in self.graphs})

    @contextmanager
    def _on_stream(self, stream: "Stream") -> Iterator[None]:
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    @contextmanager
    def _capturing(
        self,
        graph: "Graph",
        pool: Hashable = None,
        stream: "Stream | None" = None,
        capture_error_mode: str = "global",
    ) -> Iterator[None]:
        self.synchronize()
        self._empty_cache()
        with self._on_stream(stream or Stream(self)):
            graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                graph.capture_end()


class Event:
    def __init__(self, cuda: FakeCuda, enable_timing: bool = False) -> None:
        self._cuda = cuda
        self._timed = enable_timing
        self._position = 0  # it has happened once this many items of the queue have finished

    def record(self, stream: object = None) -> Self:
        self._cuda.refuse_in_capture("Recording an event")
        self._position = self._cuda.finished + len(self._cuda.queue)
        return self

    def query(self) -> bool:
        self._cuda.refuse_in_capture("A query")
        return self._cuda.finished >= self._position

    def synchronize(self) -> None:
        while not self.query():
            self._cuda.advance()

    def elapsed_time(self, end: Self) -> float:
        """Each item of the queue takes a millisecond."""
        if not all(event._timed and event.query() for event in (self, end)):
            raise CudaMisuse("Both events must be timed, and must have happened")
        return end._position - self._position


class Stream:
    def __init__(self, cuda: FakeCuda, device: object = None) -> None:
        self._cuda = cuda

    def record_event(self, event: Event | None = None) -> Event:
        return (event or Event(self._cuda)).record()

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def wait_stream(self, other: Self) -> None:
        """One queue already orders them."""


class Graph:
    def __init__(self, cuda: FakeCuda) -> None:
        self._cuda = cuda
        self._pool: Hashable = object()

    def capture_begin(self, pool: Hashable = None, capture_error_mode: str = "global") -> None:
        self._pool = pool or self._pool
        self._cuda.capture = self
        self._cuda.graphs.add(self)

    def capture_end(self) -> None:
        self._cuda.capture = None

    def pool(self) -> Hashable:
        return self._pool

    def replay(self) -> None:
        self._cuda.launch("graph")

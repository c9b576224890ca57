"""Captures steps as CUDA graphs, which all share one memory pool."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class _Family:
    """The graphs of one capture stream, which must live and die together.

    Destroying one frees the stream's cuBLAS workspace, whose address the others hold.
    """

    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    buffers: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    keep_alive: object  # its family, and the tensors whose addresses it holds

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._family: weakref.ref[_Family] | None = None

    def warm_up(self, forward: Callable[[], Tensor]) -> Tensor:
        """Compiles, connects NCCL and gives cuBLAS its workspace, none of which can be captured."""
        if self._family and not self._family():
            self._stream, self._family = torch.cuda.Stream(self._device), None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = forward()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture(self, forward: Callable[[], Tensor], like: Tensor) -> Callable[[], Tensor]:
        """`like` is what `warm_up` returned for the same `forward`."""
        family = (self._family and self._family()) or _Family()
        self._family = weakref.ref(family)
        pool = family.graphs[0].pool() if family.graphs else None
        # Smaller steps write their results into a larger one's buffer, to save memory.
        if (buffer := next((x for x in family.buffers if _can_hold(x, like)), None)) is None:
            family.buffers.append(buffer := like.new_empty(like.shape))
        graph, result = torch.cuda.CUDAGraph(), buffer[: len(like)]
        try:
            # NCCL's watchdog thread makes calls that the default mode counts as errors.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result.copy_(forward())
        except RuntimeError as error:
            error.add_note("A CUDA graph could not be captured. --enforce-eager does without them.")
            raise
        family.graphs.append(graph)
        return Replay(graph, result, (family, forward))


def _can_hold(buffer: Tensor, x: Tensor) -> bool:
    return buffer.dtype == x.dtype and buffer.shape[1:] == x.shape[1:] and len(buffer) >= len(x)

"""Captures steps as CUDA graphs, which all share one memory pool."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._live: weakref.WeakSet[Replay] = weakref.WeakSet()

    def warm_up(self, forward: Callable[[], Tensor]) -> Tensor:
        """Compiles, connects NCCL and gives cuBLAS its workspace, none of which can be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = forward()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture(self, forward: Callable[[], Tensor], like: Tensor) -> Callable[[], Tensor]:
        """`like` is what `warm_up` returned for the same `forward`."""
        # A pool is freed with its last graph, so this list keeps one alive during the capture.
        siblings = list(self._live)
        pool = siblings[0].graph.pool() if siblings else None
        # Smaller batch sizes write their logits into a larger one's buffer, to save memory.
        buffers = (each.result for each in siblings if _can_hold(each.result, like))
        result = next(buffers, like.new_empty(like.shape))[: len(like)]
        graph = torch.cuda.CUDAGraph()
        try:
            # NCCL's watchdog thread makes calls that the default mode counts as errors.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result.copy_(forward())
        except RuntimeError as error:
            error.add_note("A CUDA graph could not be captured. --enforce-eager does without them.")
            raise
        self._live.add(replay := Replay(graph, result, forward))
        return replay


class Replay:
    def __init__(
        self, graph: torch.cuda.CUDAGraph, result: Tensor, forward: Callable[[], Tensor]
    ) -> None:
        self.graph = graph
        self.result = result
        self._forward = forward  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


def _can_hold(buffer: Tensor, x: Tensor) -> bool:
    return buffer.dtype == x.dtype and buffer.shape[1:] == x.shape[1:] and len(buffer) >= len(x)

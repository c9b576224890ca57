"""The bookkeeping around CUDA graphs, with stand-ins that have PyTorch's signatures."""

import gc
import weakref
from unittest.mock import MagicMock, create_autospec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from vergence.kernels.cuda.graphs import CudaGraphs


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it notes the ops of a capture, and runs them only when replayed."""

    def __init__(self):
        super().__init__()
        self._launches, self._pool = [], object()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self._launches.append(lambda: func(*args))
            return args[0]
        out = func(*args).fill_(torch.nan)
        self._launches.append(lambda: out.copy_(func(*args)))
        return out

    def replay(self):
        for launch in self._launches:
            launch()

    def pool(self):
        return self._pool


@pytest.fixture
def graphs(monkeypatch):
    assert all(hasattr(torch.cuda.CUDAGraph, name) for name in ("replay", "pool"))
    capture = create_autospec(torch.cuda.graph, side_effect=lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    return CudaGraphs(torch.device("cuda"))


def record(graphs, rows, x=None):
    x = torch.full((rows, 5), rows / 2) if x is None else x

    def forward():
        return x + x

    return graphs.capture(forward, graphs.warm_up(forward))


def last_pool():
    return torch.cuda.graph.call_args.args[1]


def test_a_replay_computes_from_the_current_inputs(graphs):
    replay = record(graphs, 1, x := torch.zeros(1, 5))
    for value in (1, 2):
        x.fill_(value)
        assert replay().tolist() == [[2 * value] * 5]


def test_graphs_share_a_pool_for_as_long_as_one_of_them_lives(graphs):
    first = record(graphs, 4)
    assert last_pool() is None
    record(graphs, 2)
    assert last_pool() is first.graph.pool()
    del first
    record(graphs, 2)
    assert last_pool() is None


def test_graphs_of_one_stream_are_destroyed_only_together(graphs):
    """Destroying one would free the cuBLAS workspace of the others."""
    first, second = record(graphs, 4), record(graphs, 2)
    dropped = weakref.ref(first.graph)
    torch.cuda.graph.reset_mock()  # which holds its arguments
    del first
    gc.collect()
    assert dropped()
    del second
    gc.collect()
    assert not dropped()
    streams = torch.cuda.Stream.call_count
    record(graphs, 2)
    assert torch.cuda.Stream.call_count == streams + 1


def test_smaller_graphs_write_into_the_result_of_a_larger(graphs):
    large, small = record(graphs, 4), record(graphs, 2)
    assert small().tolist() == [[2] * 5] * 2
    assert small().data_ptr() == large().data_ptr()
    assert record(graphs, 6)().tolist() == [[6] * 5] * 6


def test_a_failed_capture_names_the_workaround(graphs):
    with pytest.raises(RuntimeError, match="--enforce-eager"):
        graphs.capture(MagicMock(side_effect=RuntimeError("not permitted")), torch.empty(1, 5))

"""Recording, buffers, the thread pool and the choice of back end."""

import gc
import logging
import subprocess
import sys
import threading
import weakref
from functools import partial

import psutil
import pytest
import torch

from vergence.kernels.cpu import CpuOps, native
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8, FLOAT32, Numerics
from vergence.kernels.ops import LinearSpec, PagedBatch
from vergence.kernels.reference import ReferenceOps
from vergence.kernels.select import select_ops


def random_layer(ops, inputs, outputs):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return ops.pack_linear(LinearSpec(weight, None, "decoder"))


class Step:
    """A decode step of a small model, over static inputs."""

    def __init__(self, ops, rows):
        self.ops, self.x, self.angles = ops, torch.empty(rows, 32), torch.empty(2, rows, 8)
        self.layers = [
            (
                random_layer(ops, 32, 64),
                random_layer(ops, 32, 32),
                ops.allocate_cache(64, 16, 1, 16),
            )
            for _ in range(3)
        ]
        self.head = random_layer(ops, 32, 301)
        counting = torch.arange(rows + 1, dtype=torch.int32)
        lengths, slots = torch.empty(2, rows, dtype=torch.int32)
        self.batch = PagedBatch(counting, lengths, counting[:-1], counting[:-1, None], slots)

    def fill(self, position):
        generator = torch.Generator().manual_seed(position)
        self.x.normal_(generator=generator)
        self.angles.normal_(generator=generator)
        self.batch.context_lengths.fill_(position + 1)
        self.batch.slots.copy_(16 * self.batch.table_rows + position)

    def forward(self):
        ops, x = self.ops, self.x
        for qkv, output, cache in self.layers:
            q, k, v = ops.linear(x, qkv).view(len(x), 4, 16).split([2, 1, 1], 1)
            ops.rope_and_cache(q, k, v, *self.angles, cache, self.batch.slots)
            ops.linear(ops.paged_attention(q, cache, self.batch), output, residual=x)
        return ops.linear(x, self.head)


def test_replays_follow_their_inputs(ops):
    steps = [Step(ops, rows) for rows in (1, 2, 19, 64)]
    replays = [ops.record(step.forward) for step in steps]
    for position in range(5):
        for step, replay in zip(steps, replays, strict=True):
            step.fill(position)
            replayed = replay().clone()
            step.fill(position)
            assert torch.equal(replayed, step.forward())


def test_a_replay_checks_its_indices(ops):
    step = Step(ops, 2)
    replay = ops.record(step.forward)
    step.fill(0)
    step.batch.slots[1] = 1 << 20
    with pytest.raises(IndexError):
        replay()


def test_recordings_share_their_memory(ops):
    head = random_layer(ops, 8, 5000)
    replays = [ops.record(partial(ops.linear, torch.ones(n, 8), head)) for n in range(1, 65)]
    assert len({replay().data_ptr() for replay in replays}) <= 7


def test_a_recording_keeps_its_operands_alive(ops):
    operands = [torch.ones(2, 8), random_layer(ops, 8, 4)]
    x, expected = weakref.ref(operands[0]), ops.linear(*operands)
    replay = ops.record(lambda: ops.linear(*operands))
    operands.clear()
    assert x() is not None
    assert torch.equal(replay(), expected)


def test_a_failed_recording_leaves_ops_running(ops):
    layer, x = random_layer(ops, 8, 4), torch.ones(1, 8)
    expected = ops.linear(x, layer)
    with pytest.raises(RuntimeError, match="nested"):
        ops.record(lambda: ops.record(lambda: x)())
    assert torch.equal(ops.linear(x, layer), expected)


@pytest.mark.parametrize(
    ("stray", "name"),
    [
        (torch.sigmoid, "aten.sigmoid"),
        (lambda y: y.mul_(2), "aten.mul_"),
        (lambda y: y[0, 0].item(), "aten._local_scalar_dense"),
        (lambda y: y.T.reshape(-1), "aten.clone"),
        (torch.zeros_like, "aten.zeros_like"),
        (lambda y: y.tolist(), "Tensor.tolist"),
        (lambda y: y.numpy(), "Tensor.numpy"),
    ],
    ids=["plain", "in place", "host read", "a reshape that copies", "a fill", "tolist", "numpy"],
)
def test_recording_refuses_torch_ops_that_a_replay_would_skip(stray, name):
    ops = CpuOps(CPU_INT8, 1)
    layer, x = random_layer(ops, 8, 4), torch.ones(2, 8)
    with pytest.raises(RuntimeError, match=f"{name}.* cannot be recorded"):
        ops.record(lambda: stray(ops.linear(x, layer)))
    stray(ops.linear(x, layer))  # the refusal ends with the recording


def test_recording_refuses_inference_mode_which_hides_copies():
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference mode"):
        CpuOps(CPU_FLOAT32, 1).record(lambda: torch.empty(2, 3).T.contiguous())


def test_recording_allows_views_and_allocations():
    ops = CpuOps(CPU_FLOAT32, 1)
    layer, x = random_layer(ops, 8, 4), torch.randn(2, 2, 8)

    def forward():
        torch.empty(3), torch.empty_like(x), x.new_empty(3)
        return ops.linear(x.flatten(1).chunk(2, 1)[1][:1].contiguous(), layer).unflatten(1, (2, 2))

    assert torch.equal(ops.record(forward)(), forward())


def test_recording_does_not_import_dynamo():
    code = """
import sys, torch
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_INT8
CpuOps(CPU_INT8, 1).record(lambda: torch.empty(2)[:1])
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_python_threads_run_during_a_kernel_call():
    """The main thread sees the first layer's output while the last layer's is still unwritten."""
    ops = CpuOps(CPU_FLOAT32, 1)
    layer, x = random_layer(ops, 512, 512), torch.randn(512, 512)
    first, scratch, last = torch.zeros(3, 512, 512)
    replay = ops.record(
        lambda: [ops.linear(x, layer, None, y) for y in [first, *[scratch] * 50, last]]
    )
    first, last, seen_midway = first.numpy(), last.numpy(), False
    (thread := threading.Thread(target=replay)).start()
    while thread.is_alive() and not seen_midway:
        seen_midway = first[0, 0] != 0 and last[0, 0] == 0
    thread.join()
    assert seen_midway


def test_a_large_output_is_reused_only_once_its_views_are_gone(isa):
    ops = CpuOps(CPU_INT8, 1, isa)
    layer, x = random_layer(ops, 8, 1024), torch.ones(128, 8)
    view = ops.linear(x, layer)[:1]
    address = view.data_ptr()
    assert ops.linear(x, layer).data_ptr() != address
    del view
    assert ops.linear(x, layer).data_ptr() == address


def test_more_threads_than_cores_give_the_same_result(isa):
    spec, x = LinearSpec(torch.randn(300, 64), None, "decoder"), torch.randn(20, 64)
    alone, oversubscribed = CpuOps(CPU_INT8, 1, isa), CpuOps(CPU_INT8, 17, isa)
    expected, layer = alone.linear(x, alone.pack_linear(spec)), oversubscribed.pack_linear(spec)
    assert all(torch.equal(oversubscribed.linear(x, layer), expected) for _ in range(200))


def test_threads_end_with_their_back_end():
    ops = CpuOps(CPU_INT8, 33)
    running = psutil.Process().num_threads()
    del ops
    gc.collect()
    assert psutil.Process().num_threads() < running - 16  # a joined thread can linger in /proc


class TestSelection:
    @pytest.mark.parametrize("numerics", [CPU_FLOAT32, CPU_INT8])
    def test_float32_runs_on_the_kernels(self, numerics):
        torch.set_num_threads(2)
        ops = select_ops(numerics, 2)
        assert isinstance(ops, CpuOps)
        assert (ops.numerics, torch.get_num_threads()) == (numerics, 1)

    def test_half_precision_runs_on_the_reference(self):
        ops = select_ops(numerics := Numerics.unquantized("bfloat16"), 2)
        assert isinstance(ops, ReferenceOps)
        assert (ops.numerics, torch.get_num_threads()) == (numerics, 2)

    def test_a_missing_library_warns_and_names_the_fix(self, monkeypatch, caplog):
        monkeypatch.setattr(native, "find_spec", lambda *_: None)
        monkeypatch.setattr(native, "_library", native._library.__wrapped__)
        monkeypatch.setattr(logging.getLogger("vergence"), "handlers", [caplog.handler])
        ops = select_ops(CPU_INT8, 2)
        assert isinstance(ops, ReferenceOps)
        assert ops.numerics == FLOAT32
        assert "Install a C compiler" in caplog.text

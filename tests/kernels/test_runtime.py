"""Recording, buffers, the thread pool and the choice of back end."""

import gc
import logging
import weakref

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
        self.blocks = [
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
        for qkv, output, cache in self.blocks:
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
    replays = [ops.record(lambda n=n: ops.linear(torch.ones(n, 8), head)) for n in range(1, 65)]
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
    alone, crowd = CpuOps(CPU_INT8, 1, isa), CpuOps(CPU_INT8, 17, isa)
    expected, layer = alone.linear(x, alone.pack_linear(spec)), crowd.pack_linear(spec)
    assert all(torch.equal(crowd.linear(x, layer), expected) for _ in range(200))


def test_threads_end_with_their_back_end():
    ops = CpuOps(CPU_INT8, 33)
    running = psutil.Process().num_threads()
    del ops
    gc.collect()
    assert psutil.Process().num_threads() < running - 16  # a joined thread can linger in /proc


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("torch_threads")
class TestSelection:
    @pytest.mark.parametrize("numerics", [CPU_FLOAT32, CPU_INT8])
    def test_float32_runs_on_the_kernels(self, numerics):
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

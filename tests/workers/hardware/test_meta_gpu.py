"""The whole worker on a fake GPU, whose tensors have no values and whose work finishes late."""

import os
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

pytest.importorskip("triton")

from vergence.bench.gpu.models import QWEN_7B, write_settings
from vergence.bench.meta.cuda import H100, RTX_2080_TI, RTX_4090, CudaMisuse
from vergence.bench.meta.gpu import MetaGpu
from vergence.bench.meta.worker import meta_worker
from vergence.bench.speed.host import BATCHES, PUBLISHED, TOP_P, step_cost
from vergence.engine.core import Core
from vergence.engine.protocol import (
    Chunk,
    EncoderItem,
    MediaSpan,
    NewRow,
    Plan,
    PromptTokens,
    Shared,
    Submit,
)
from vergence.engine.sizing.memory import GIB
from vergence.frontend.params.resolver import pack_rules
from vergence.workers import step_buffers
from vergence.workers.hardware.progress import GpuProgress

pytestmark = pytest.mark.slow

EVERYTHING = replace(
    TOP_P,
    top_k=20,
    logprobs=5,
    min_tokens=99,
    stop_token_ids=frozenset([7]),
    no_repeat_ngram_size=3,
    token_rules=pack_rules({4: 1}, range(999), [[5, 6]]),
    grammar=Shared("start: /(?s:.)*/"),
)
QWEN_LAYERS = {"num_hidden_layers": 2, "vision_config": {"depth": 2, "fullatt_block_indexes": [1]}}
QWEN3_LAYERS = {
    "text_config": {"num_hidden_layers": 3},
    "vision_config": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
}
INTERNVL_LAYERS = {
    "llm_config": {"num_hidden_layers": 1},
    "vision_config": {"num_hidden_layers": 1},
}
HYBRID_LAYERS = {"text_config": {"num_hidden_layers": 4}, "vision_config": {"depth": 2}}
GEMMA_LAYERS = {
    "text_config": {"num_hidden_layers": 2, "num_experts": 16},
    "vision_config": {"num_hidden_layers": 1},
}
GEMMA_LAYERS["text_config"]["layer_types"] = ["sliding_attention", "full_attention"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    write_settings(folder := tmp_path_factory.mktemp("qwen"), QWEN_7B)
    return str(folder)


def serve_traffic(worker):
    """Thumbnails, photos and the largest image, among long and short prompts, through the core."""
    limits, vision, finished = worker.plan.limits, worker.spec.vision, []
    core = Core(worker.config, limits, finished.append, worker.calls.append)
    most = int(limits.max_item_patches**0.5) // vision.merge_size
    grids = [(2, 3), (27, 37), (most, most), (11, 9)] if vision.native_resolution else [(most,) * 2]
    for number, text in enumerate([3, 700, 40, 5000, 1, 90, 300, 17] * 2):
        spans, items, (height, width) = [], [], grids[number // 2 % len(grids)]
        if number % 2:
            digest, side = bytes([number]), vision.patch_size * vision.merge_size
            pixels = np.zeros((1, height * side, width * side, 3), np.uint8)
            items = [
                EncoderItem(digest, pixels, height * width * vision.merge_size**2, height * width)
            ]
            spans = [MediaSpan(digest, 0, height * width, (height, width))]
        prompt = PromptTokens([number] * (text + sum(span.length for span in spans)), spans)
        sampling = replace(
            [PUBLISHED, TOP_P][number % 2], max_tokens=20, logprobs=number % 3 or None
        )
        core.handle(Submit(number, Shared(prompt), sampling, Shared(items)))
    core.advance()
    worker.run(lambda result: (core.complete(result), core.advance()))
    assert len(core._scheduler) == 0


@pytest.mark.parametrize(
    ("model", "layers", "card", "options"),
    [
        (None, QWEN_LAYERS, RTX_4090, {}),
        (None, QWEN_LAYERS, RTX_2080_TI, {"tensor_parallel_size": 4}),
        (None, QWEN_LAYERS, H100, {"quantization": "fp8", "kv_cache_dtype": "int8"}),
        ("Qwen2.5-VL-7B-Instruct-AWQ", QWEN_LAYERS, RTX_4090, {"tensor_parallel_size": 2}),
        ("Qwen3-VL-4B-Instruct", QWEN3_LAYERS, H100, {}),
        ("Qwen3.6-27B", HYBRID_LAYERS, RTX_4090, {"tensor_parallel_size": 2}),
        ("gemma-4-26B-A4B-it", GEMMA_LAYERS, H100, {}),
        ("InternVL3-38B-AWQ", INTERNVL_LAYERS, RTX_2080_TI, {"tensor_parallel_size": 4}),
    ],
)
def test_serving_compiles_nothing_never_syncs_and_stays_in_its_memory(
    qwen, model, layers, card, options
):
    if model and "VERGENCE_CHECKPOINTS" not in os.environ:
        pytest.skip("VERGENCE_CHECKPOINTS is not set")
    folder = str(Path(os.environ["VERGENCE_CHECKPOINTS"], model)) if model else qwen
    with meta_worker(gpu := MetaGpu(card), folder, hf_overrides=layers, **options) as worker:
        variants, syncs, plan = [*gpu.variants], gpu.syncs, worker.plan
        gpu.allocator.reset_peaks()
        serve_traffic(worker)
    assert gpu.variants == variants
    assert gpu.syncs == syncs
    assert gpu.launches["graph"] > 0
    assert gpu.allocator.peak_allocated <= plan.device.free_bytes
    assert plan.activation_bytes == pytest.approx(worker.forecast.activation_bytes, rel=0.2)


def test_launches_do_not_grow_with_the_batch(qwen):
    with meta_worker(gpu := MetaGpu(H100), qwen, hf_overrides=QWEN_LAYERS) as worker:
        for sampling, mixed in ((PUBLISHED, False), (EVERYTHING, False), (PUBLISHED, True)):
            launches = {step_cost(worker, gpu, n, sampling, mixed).launches for n in BATCHES}
            assert len(launches) == 1
            assert max(launches) < 60


def test_a_staging_buffer_is_not_refilled_while_the_device_may_read_it(qwen, monkeypatch):
    def two_steps_in_flight():
        options = {"hf_overrides": QWEN_LAYERS, "enforce_eager": True}
        with meta_worker(MetaGpu(H100), qwen, **options) as worker:
            first = Plan(
                new_rows=[NewRow(0, [1, 2], 2, [], PUBLISHED)], chunks=[Chunk(0, 0, 2, [0])]
            )
            return worker.call(first, Plan(chunks=[Chunk(0, 2, 3)]))

    assert len(two_steps_in_flight()) == 2
    monkeypatch.setattr(step_buffers, "MAX_PLANS_IN_FLIGHT", 1)
    with pytest.raises(CudaMisuse, match="pinned buffer changed"):
        two_steps_in_flight()


def test_a_shared_card_keeps_headroom_and_only_the_last_runner_s_graphs(qwen):
    gpu = MetaGpu(RTX_4090)
    gpu.taken_bytes = 15 * GIB
    with meta_worker(gpu, qwen, hf_overrides=QWEN_LAYERS) as worker:
        assert len({graph.pool() for graph in gpu.graphs}) == 1
        serve_traffic(worker)
    assert gpu.allocator.peak_allocated < 8.2 * GIB


def test_progress_is_reported_only_once_the_device_has_done_the_work():
    gpu, reports = MetaGpu(H100), []
    with gpu.installed():
        progress = GpuProgress(0, lambda: reports.append(gpu.finished))
        for _ in range(3):
            gpu.launch("a layer")
            progress.mark()
        assert not reports
        gpu.launch("the head")
        progress.wait_until(lambda: not gpu.queue)
    assert reports == [1, 2, 3]

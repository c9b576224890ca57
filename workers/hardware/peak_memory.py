"""The profiling run: the steps that need the most memory, run before the KV cache is sized."""

import math
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace

from ...engine.protocol import Chunk, Limits, NewRow, Plan, Sampling
from ...engine.scheduler.blocks import blocks_for
from ...engine.specs import VisionSpec
from ...engine.specs.shards import even_share
from ..models.vision import VisionEncoder
from ..runner import Runner
from .transfer import Download

WORST_CASE_SAMPLING = Sampling(max_tokens=1, temperature=1.0, top_p=0.9, logprobs=20)
LINE_PIXELS = 24


def run_largest_prefill(limits: Limits, make_runner: Callable[[Limits], Runner]) -> Runner:
    """Returns the runner, whose captured graphs hold their memory for as long as it lives."""
    sequences = limits.step_sequences
    lengths = [len(even_share(limits.step_tokens, row, sequences)) for row in range(sequences)]
    lengths = [min(length, limits.max_model_len - 1) for length in lengths]
    # What is written does not matter, so all the rows share their blocks.
    runner = make_runner(
        replace(
            limits, kv_blocks=blocks_for(lengths[0]), window_blocks=limits.window_blocks_per_step
        )
    )
    rows = [NewRow(row, [0] * n, n, [], WORST_CASE_SAMPLING) for row, n in enumerate(lengths)]
    chunks = [Chunk(row, 0, n, [*range(blocks_for(n))]) for row, n in enumerate(lengths)]
    runner.warm_up(record_all=True)
    runner.launch(Plan(new_rows=rows, chunks=chunks))  # `Hardware.measure` waits for it
    return runner


def run_largest_encode(
    encoder: VisionEncoder, spec: VisionSpec, limits: Limits, device: torch.device
) -> Download:
    """The result says whether the features are finite."""
    side = math.isqrt(spec.max_item_patches) // spec.merge_size * spec.merge_size * spec.patch_size
    count = min(limits.step_items, max(limits.step_patches // spec.max_item_patches, 1))
    features = encoder([encoder.upload(encoder.item_of(_sample_page(side)), device)] * count)
    return Download(device, features.sum(dtype=torch.float32).isfinite())


def _sample_page(side: int) -> np.ndarray:
    """Print within blank margins: an encoder puts its largest activations on blank patches."""
    page, margin = np.full((1, side, side, 3), 255, np.uint8), side // 8
    body = page[0, margin : side - margin, margin : side - margin]
    on_a_line = np.arange(len(body))[:, None] % LINE_PIXELS < LINE_PIXELS // 2
    body[on_a_line & (np.random.default_rng(0).random(body.shape[:2]) < 0.3)] = 0
    return page

"""The profiling run: the steps that need the most memory, run before the KV cache is sized."""

import math
from collections.abc import Callable

import torch
from msgspec.structs import replace

from ...engine.protocol import Chunk, Limits, NewRow, Plan, Sampling
from ...engine.scheduler.blocks import blocks_for
from ...engine.specs import VisionSpec
from ...engine.specs.shards import even_share
from ..models.vision import VisionEncoder
from ..runner import Runner

WORST_CASE_SAMPLING = Sampling(max_tokens=1, temperature=1.0, top_p=0.9, logprobs=20)


def run_largest_prefill(limits: Limits, make_runner: Callable[[Limits], Runner]) -> Runner:
    """Returns the runner, whose captured graphs hold their memory for as long as it lives."""
    sequences = limits.step_sequences
    lengths = [len(even_share(limits.step_tokens, row, sequences)) for row in range(sequences)]
    lengths = [min(length, limits.max_model_len - 1) for length in lengths]
    # What is written does not matter, so all the rows share their blocks.
    runner = make_runner(replace(limits, kv_blocks=blocks_for(lengths[0])))
    rows = [NewRow(row, [0] * n, n, [], WORST_CASE_SAMPLING) for row, n in enumerate(lengths)]
    chunks = [Chunk(row, 0, n, [*range(blocks_for(n))]) for row, n in enumerate(lengths)]
    runner.warm_up(record_all=True)
    runner.launch(Plan(new_rows=rows, chunks=chunks))  # `Hardware.measure` waits for it
    return runner


def run_largest_encode(
    encoder: VisionEncoder, spec: VisionSpec, limits: Limits, device: torch.device
) -> None:
    side = math.isqrt(spec.max_item_patches) // spec.merge_size * spec.merge_size * spec.patch_size
    count = min(limits.step_items, max(limits.step_patches // spec.max_item_patches, 1))
    encoder([torch.zeros(1, side, side, 3, dtype=torch.uint8, device=device)] * count)

"""Whatever happens to the engine, every stream equals its undisturbed run.

VERGENCE_SIMULATION_SEEDS raises the slow tier's number of seeds. A failure names its seed.
"""

import os

import numpy as np
import pytest

from support import fake_worker
from support.tiny_qwen import save_tiny_qwen
from support.world import CONTEXT, simulate
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.protocol import Chunk, Encode, EncoderItem, Limits, NewRow, Plan, Shared
from vergence.engine.scheduler.blocks import blocks_for
from vergence.engine.specs import read_spec
from vergence.frontend.params.resolver import pack_rules
from vergence.kernels.formats import CPU_FLOAT32
from vergence.kernels.select import select_ops
from vergence.workers.models import load_network
from vergence.workers.ranks import Ranks
from vergence.workers.rows import StepShape
from vergence.workers.runner import Runner

SEEDS = int(os.environ.get("VERGENCE_SIMULATION_SEEDS", "400"))
EVENTS = ["kills", "cancels", "preemptions", "evictions", "split items", "prefix hits"]
EVENTS += ["accepted drafts", "rejected drafts", "returns", "missed bare items"]


class HashModel:
    """Fast, and any wrong block, span or position changes its tokens."""

    patch_budgets, replicas = (2, 8, 40), (1, 1, 2, 3)
    recurrent = (False, False, False, True)
    windows, two_way_tokens = (0, 0, 0, 1, 17, 40), (0, 40)
    two_way_prompts, grid = (False, False, False, True), (0, 0)
    fault_tokens = (fake_worker.CRASHES, fake_worker.CORRUPTS)
    samplings = ({"seed": 0}, {"seed": 1}, {"seed": fake_worker.REPEATS}, {"grammar": Shared("")})
    worker = fake_worker.FakeWorker
    undisturbed = staticmethod(fake_worker.undisturbed)

    def item(self, number, rng):
        return fake_worker.item(number, rng.randint(1, 40), rng.choice([1, 4, 4, 30]))


class TinyModel:
    """The real runner, row table and sampler. The C kernels give the same bits in any batch."""

    patch_budgets, replicas = (16, 64, 640), (1,)  # a network has one KV cache
    fault_tokens, windows, two_way_prompts, grid = (), (0,), (False,), (4, 4)
    samplings = (
        {},
        {"seed": 1, "temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2},
        {"seed": 2, "temperature": 0.5, "token_rules": pack_rules({4: 30, 5: 30})},  # is drafted
        {"frequency_penalty": 0.02, "token_rules": pack_rules({6: 30, 7: 30})},
        {"no_repeat_ngram_size": 3, "token_rules": pack_rules({}, range(4, 9), [[4, 5], [6]])},
    )

    def __init__(self, folder):
        checkpoint = Checkpoint.open(folder)
        self.spec, self.ops = read_spec(checkpoint), select_ops(CPU_FLOAT32, 1)
        self.recurrent = (self.spec.decoder.is_recurrent,)
        # A network holds its KV cache, so the reference needs one of its own.
        self.network, other = (load_network(checkpoint, self.spec, self.ops) for _ in range(2))
        limits = Limits(
            max_model_len=CONTEXT,
            kv_blocks=blocks_for(CONTEXT),
            step_sequences=1,
            step_tokens=CONTEXT,
            recurrent=self.recurrent[0],
        )
        self.reference = Runner(other, self.spec, self.ops, Ranks(), limits, None, [])

    def item(self, number, rng):
        side = 8 * self.spec.vision.patch_size
        pixels = np.frombuffer(rng.randbytes(side**2 * 3), np.uint8).reshape(1, side, side, 3)
        return EncoderItem(b"item %d" % number, pixels, patches=64, tokens=16)

    def worker(self, limits):
        sizes = sorted({1, limits.step_sequences})  # so that most decode steps are padded
        shapes = [StepShape(size, size) for size in sizes]
        runner = Runner(self.network, self.spec, self.ops, Ranks(), limits, None, shapes)
        runner.step = lambda plan: runner.launch(plan).result()
        return runner

    def undisturbed(self, limits, prompt, spans, items, sampling):
        """Alone, in one chunk and then a token at a time, with no drafts or recordings."""
        row = NewRow(0, list(prompt), len(prompt), spans, sampling)
        prefill = Chunk(0, 0, len(prompt), range(blocks_for(CONTEXT)))
        plan = Plan([], Encode(items) if items else None, [row], [prefill])
        output = []
        while True:
            ((sample,),) = self.reference.launch(plan).result().samples
            output.append(sample.token)
            if sample.token in sampling.stop_token_ids or len(output) == sampling.max_tokens:
                return output
            length = len(prompt) + len(output)
            plan = Plan(chunks=[Chunk(0, length - 1, length)])


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, SEEDS), marks=pytest.mark.slow)], ids=str
)
def test_over_a_fake_worker(seeds):
    seen = simulate(HashModel(), seeds)
    events = [*EVENTS, "compiles", "restored snapshots", "culprits", "kills blamed on a suspect"]
    events += ["moves", "failed starts"]
    assert all(seen[name] >= len(seeds) / 20 for name in events), seen


@pytest.mark.slow
def test_over_the_real_runner(tiny_vlm):
    seen = simulate(TinyModel(tiny_vlm), range(12))
    assert all(seen[name] for name in EVENTS), seen


@pytest.mark.slow
def test_over_the_real_runner_with_recurrent_state_and_experts(tmp_path):
    seen = simulate(TinyModel(save_tiny_qwen(tmp_path, "qwen3_5_moe")), range(8))
    assert all(seen[name] for name in [*EVENTS, "restored snapshots"]), seen

"""The plans for published models on the cards that people have."""

import os
from pathlib import Path

import pytest

from vergence.engine.config import EngineConfig
from vergence.engine.sizing.memory import GIB
from vergence.frontend.startup import preflight


@pytest.mark.parametrize(
    ("name", "cards", "card_gb"),
    [
        ("Qwen2-VL-7B-Instruct", 1, 24),
        ("Qwen2.5-VL-7B-Instruct", 1, 24),
        ("Qwen3-VL-8B-Instruct", 1, 24),
        ("Qwen3-VL-4B-Instruct", 1, 16),
        ("Qwen2.5-VL-7B-Instruct", 4, 11),
        ("Qwen2.5-VL-32B-Instruct-AWQ", 2, 24),
    ],
)
def test_default_flags_give_a_usable_plan(name, cards, card_gb):
    if not (root := os.environ.get("VERGENCE_CHECKPOINTS")):
        pytest.skip("VERGENCE_CHECKPOINTS is not set")
    config = EngineConfig(model=str(Path(root, name)), device="cuda", tensor_parallel_size=cards)
    plan = preflight(config, card_gb * GIB).memory
    assert plan.limits.step_tokens >= 1024
    assert plan.limits.step_sequences >= 64
    assert plan.limits.max_model_len >= 8192
    parts = [plan.weights_bytes, plan.activation_bytes, plan.media_bytes, plan.kv_bytes]
    assert sum(parts) <= 0.9 * card_gb * GIB

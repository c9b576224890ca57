"""The plans for published models on the cards and hosts that people have."""

import json
import os
from itertools import product
from pathlib import Path

import pytest

from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.engine.sizing.memory import GIB
from vergence.engine.specs import READERS
from vergence.frontend.startup import preflight

QWEN = "Qwen2.5-VL-7B-Instruct"
CARDS = [*product([1, 2, 4], [8, 11, 12, 16, 24, 32, 48, 80]), (8, 24), (8, 80)]
HOSTS = [(1, size) for size in (8, 16, 24, 32, 64, 128, 512)]


@pytest.fixture(scope="module")
def published():
    if not (root := os.environ.get("VERGENCE_CHECKPOINTS")):
        pytest.skip("VERGENCE_CHECKPOINTS is not set")
    return Path(root)


def look(folder, cards, gb, device="cuda", **options):
    config = EngineConfig(model=str(folder), device=device, tensor_parallel_size=cards, **options)
    return preflight(config, gb * GIB)


def is_usable(limits):
    return limits.step_tokens >= 1024 and limits.step_sequences >= 64


def total_bytes(plan):
    return plan.weights_bytes + plan.activation_bytes + plan.media_bytes + plan.kv_bytes


@pytest.mark.parametrize(
    ("name", "cards", "card_gb"),
    [
        ("Qwen2-VL-7B-Instruct", 1, 24),
        (QWEN, 1, 24),
        ("Qwen3-VL-8B-Instruct", 1, 24),
        ("Qwen3-VL-4B-Instruct", 1, 16),
        (QWEN, 4, 11),
        ("Qwen2.5-VL-32B-Instruct-AWQ", 2, 24),
        ("InternVL3-38B-AWQ", 2, 24),
        ("InternVL3-38B-AWQ", 4, 11),
    ],
)
def test_default_flags_give_a_usable_plan(published, name, cards, card_gb):
    plan = look(published / name, cards, card_gb).memory
    assert is_usable(plan.limits)
    assert plan.limits.max_model_len >= 8192
    assert total_bytes(plan) <= 0.9 * card_gb * GIB


def served_folders(published):
    for file in sorted(published.glob("*/config.json")):
        if (json.loads(file.read_text()).get("architectures") or [""])[0] in READERS:
            yield file.parent


@pytest.mark.slow
@pytest.mark.parametrize(("device", "sizes"), [("cuda", CARDS), ("cpu", HOSTS)])
def test_every_model_is_usable_wherever_its_weights_leave_room(published, device, sizes):
    usable = 0
    for folder, (cards, gb) in product(served_folders(published), sizes):
        case, roomy = (folder.name, cards, gb), look(folder, cards, 4096, device)
        context = min(8192, roomy.spec.decoder.max_positions)
        needed = roomy.memory.weights_bytes + context * roomy.memory.kv_bytes_per_token
        # A CPU's memory also holds the frontend's pixels, and its activations are float32.
        spare = (0.9 if device == "cuda" else 0.7) * gb * GIB - needed - 1.25 * GIB
        halves, numerics = roomy.spec.decoder.halves, roomy.memory.device.numerics
        state = sum(half.bytes_per_row(numerics, 0, cards) for half in halves)
        # 64 sequences have 81 recurrent states, with their snapshots and padding; 8 have 13.
        has_room, sequences = spare >= 13 * state, 64 if spare >= 81 * state else 8
        try:
            plan = look(folder, cards, gb, device).memory
        except StartupError as error:
            assert not has_room, case
            assert "does not fit" in str(error), case
            continue
        limits = plan.limits
        assert total_bytes(plan) <= 0.9 * gb * GIB, case
        assert limits.kv_blocks * 16 >= limits.max_model_len, case
        if has_room:
            usable += 1
            assert limits.step_tokens >= (1024 if device == "cuda" else 512), case
            assert limits.step_sequences >= sequences, case
            assert limits.max_model_len >= context, case
            assert limits.max_item_patches // 4 < limits.max_model_len, case  # a photo fits
    assert usable >= 4 * len(sizes)


def test_the_default_max_pixels_is_lowered_before_the_step_and_named(published):
    seen = set()
    for gb in range(20, 60):
        notes = " ".join(look(published / QWEN, 1, gb).memory.adjustments)
        seen.add(("Lowered max_pixels from 12845056 to" in notes, "--max-num-" in notes))
    assert seen == {(False, False), (True, False), (True, True)}


@pytest.mark.parametrize(
    "kwargs",
    [{"max_pixels": 12845056}, {"size": {"longest_edge": 12845056}}, {"min_pixels": 12845056}],
)
def test_pixels_that_were_asked_for_are_kept(published, kwargs):
    limits = look(published / QWEN, 1, 24, mm_processor_kwargs=kwargs).memory.limits
    assert limits.max_item_patches == 65536
    assert is_usable(limits)


def test_explicit_budgets_that_fit_are_kept(published):
    budgets = {"max_num_batched_tokens": 8192, "max_num_seqs": 512}
    plan = look(published / QWEN, 1, 24, max_num_batched_patches=30000, **budgets).memory
    assert (plan.limits.step_tokens, plan.limits.step_sequences) == (8192, 512)
    assert plan.limits.step_patches_while_streaming == 30000
    assert total_bytes(plan) <= 0.9 * 24 * GIB


def test_an_explicit_context_takes_room_from_the_defaults(published):
    folder = published / "Qwen3-VL-8B-Instruct"
    longer = look(folder, 1, 24).memory.limits.max_model_len + 2048
    limits = look(folder, 1, 24, max_model_len=longer).memory.limits
    assert limits.max_model_len == longer
    assert is_usable(limits)


def test_the_tables_of_a_long_context_are_planned(published):
    folder, options = published / "Qwen3-VL-8B-Instruct", {"max_num_seqs": 256}
    short, long = (look(folder, 1, 141, max_model_len=n, **options).memory for n in (1024, 262144))
    assert long.activation_bytes - short.activation_bytes > 256 * (262144 - 1024) * 4


def test_a_server_that_takes_no_media_plans_no_encoder(published):
    folder = published / "InternVL3-38B-AWQ"
    whole = look(folder, 1, 80)
    text = look(folder, 1, 80, limit_mm_per_prompt={"image": 0, "video": 0}).memory
    assert whole.memory.weights_bytes - text.weights_bytes == 2 * whole.spec.vision.parameters
    assert text.media_bytes == 0

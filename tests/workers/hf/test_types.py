"""Models on transformers' own code, through the whole engine, equal its `generate`."""

import asyncio
import re
from pathlib import Path

import pytest

from support.photos import ask
from support.reference import TINY_TOLERANCE, Reference, answer_of, assert_greedy_equal
from support.tiny import save_tiny_text_model
from vergence.bench.models import sweep, tiny
from vergence.frontend import AsyncEngine, SamplingParams

pytestmark = pytest.mark.usefixtures("in_process")

MANUAL = Path(__file__).parents[3] / "docs/model-types.md"
# With the most asked for: a stack of experts, and Gemma 4 12B's two-way images in windows.
SLOW = ["llava_onevision", "mistral3", "glm4v", "paddleocr_vl", "lighton_ocr", "got_ocr2"]
SLOW += ["glm4v_moe", "gemma4_unified"]


@pytest.mark.parametrize(
    "model_type",
    ["llava", "glm_ocr", "paligemma", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)],
)
async def test_a_type_equals_transformers_as_the_manual_says(model_type, tmp_path):
    verdict = await sweep.judge(model_type, tmp_path)
    assert verdict.result == "equal", verdict
    several, one = re.search(r"## Equal.*\n\n(.*)\n\n(.*)", MANUAL.read_text()).groups()
    assert f"`{model_type}`" in (one if verdict.one_image else several)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"pad_token_id": None, "bos_token_id": None}),  # fused projections
        ("gemma2", {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 2.0}),
    ],
)
async def test_a_text_model(kind, settings, tmp_path):
    folder = save_tiny_text_model(tmp_path, kind, **settings)
    reference = Reference(folder, attn_implementation="eager")
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=5)
    questions = ["Why?", "Describe the picture. " * 12, "What is in this photo? " * 5]
    async with AsyncEngine(folder, dtype="float32", max_num_batched_tokens=32) as engine:
        answers = await asyncio.gather(*(answer_of(engine, ask(x), params) for x in questions))
    for question, answer in zip(questions, answers, strict=True):
        expected = reference.logprobs(reference.inputs(question), answer.token_ids)
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)


async def test_a_window_that_is_longer_than_the_probe_s_prompt(tmp_path, monkeypatch):
    """Gemma 3 composes its own masks. The probe's has 301 tokens, and a question 900."""
    monkeypatch.setitem(tiny.SIZES, "sliding_window", 400)
    assert (await sweep.judge("gemma3", tmp_path)).result == "equal"

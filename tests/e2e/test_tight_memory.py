"""What a server does once the memory plan has lowered the default max_pixels."""

import json

import pytest

from support.photos import ask, noise
from support.tiny_qwen import save_tiny_qwen
from vergence.frontend import AsyncEngine, RequestError, SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process_module")]

PUBLISHED, LOWERED = 16384 * 28**2, 4096 * 28**2
PHOTO = ask("What?", noise(0, (2400, 1800)))


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_tiny_qwen(folder, "qwen2_5_vl")
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": PUBLISHED}))
    with pytest.MonkeyPatch.context() as patch:
        # As with a GPU, only the worker knows how little there is.
        patch.setattr("vergence.workers.hardware.devices.free_memory_bytes", lambda: 200 << 20)
        budgets = {"media_memory_gb": 0.05, "encoder_cache_gb": 0.001, "mm_processor_cache_gb": 0}
        async with AsyncEngine(folder, **budgets) as started:
            yield started


async def test_a_photo_is_scaled_to_what_was_planned(engine):
    assert engine.limits.max_item_patches * 14**2 == LOWERED
    by_default = await engine.tokenize(PHOTO)
    assert by_default == await engine.tokenize(PHOTO, mm_processor_kwargs={"max_pixels": LOWERED})
    assert 4000 < by_default.count < 4200
    (answer,) = await engine.batch([PHOTO], SamplingParams(max_tokens=1))
    assert answer.finish_reason == "length"


async def test_a_request_may_still_name_the_published_bound(engine):
    bounded = await engine.tokenize(PHOTO, mm_processor_kwargs={"max_pixels": PUBLISHED})
    assert bounded == await engine.tokenize(PHOTO)


async def test_a_minimum_that_cannot_be_met_is_refused(engine):
    with pytest.raises(RequestError, match=f"min_pixels.*{LOWERED}"):
        await engine.tokenize(PHOTO, mm_processor_kwargs={"min_pixels": LOWERED + 28**2})

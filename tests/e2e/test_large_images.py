"""A large image is encoded a little in each step, so that it holds up nobody."""

import asyncio

import pytest

from support.photos import ask, noise
from support.tiny_qwen import save_tiny_qwen
from vergence.frontend import AsyncEngine, SamplingParams

pytestmark = [pytest.mark.regression, pytest.mark.usefixtures("in_process_module")]

LARGE = (1400, 1120)  # 8,000 patches
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    model = save_tiny_qwen(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")
    options = {"mm_processor_kwargs": {"max_pixels": 2_000_000}, "max_num_batched_patches": 128}
    async with AsyncEngine(model, max_num_batched_tokens=4096, **options) as started:
        yield started


async def test_a_stream_gets_tokens_all_through_a_large_image_s_three_layers(engine):
    async with engine.open_chat(ask("Hi"), SamplingParams(ignore_eos=True)) as stream:
        await anext(aiter(stream))
        async with engine.open_chat(ask("What?", noise(0, LARGE)), ONE_TOKEN) as large:
            before = engine.stats.decode_tokens
            await large.collect()
            assert engine.stats.decode_tokens - before > 500


@pytest.mark.parametrize("background", [False, True])
async def test_a_thumbnail_does_not_wait_for_a_large_image(engine, background):
    photo, thumbnail = noise(1 + background, LARGE), noise(3 + background, (112, 112))
    await engine.tokenize(ask("What?", thumbnail))
    async with engine.open_chat(ask("What?", photo), ONE_TOKEN, background=background) as large:
        collecting, before = asyncio.create_task(large.collect()), engine.stats.encoded_items
        async with engine.open_chat(ask("What?", thumbnail), ONE_TOKEN) as small:
            await small.collect()
        assert engine.stats.encoded_items == before + 1
        await collecting

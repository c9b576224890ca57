"""A conversation that adds a screenshot each turn pays only for the new one."""

from unittest import mock

import pytest

from support.photos import ask, noise
from support.reference import answer_of
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.frontend.media import main as decoder

pytestmark = pytest.mark.usefixtures("in_process")

PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
TILES = 5
# Its pixel cache holds no screenshot, as the default one holds few of a real size.
OPTIONS = {"dtype": "float32", "mm_processor_cache_gb": 1e-6}


def conversation(turns):
    answer = {"role": "assistant", "content": "Go on."}
    return [m for n in turns for m in (*ask("Now?", noise(n, (64, 64))), answer)][:-1]


@pytest.fixture
def decodes():
    with mock.patch.object(decoder, "_decode", wraps=decoder._decode) as counted:
        yield counted


async def test_only_the_new_screenshot_is_decoded_and_encoded(tiny_vlm, decodes):
    windows = [range(n) for n in range(1, 9)] + [range(n - 3, n) for n in range(9, 12)]
    async with AsyncEngine(tiny_vlm, **OPTIONS) as engine:
        for turn, window in enumerate(windows, 1):
            answer = await answer_of(engine, conversation(window), PARAMS)
            assert (decodes.call_count, engine.stats.encoded_items) == (turn, turn * TILES)
        afresh = await answer_of(engine, conversation(windows[-1]), PARAMS, cache_salt="new")
    assert answer.logprobs == afresh.logprobs


async def test_a_screenshot_that_the_engine_has_forgotten_is_sent_again(tiny_vlm, decodes):
    forgetful = {"enable_prefix_caching": False, "encoder_cache_gb": 1e-9}
    async with AsyncEngine(tiny_vlm, **OPTIONS, **forgetful) as engine:
        await answer_of(engine, conversation(range(2)), PARAMS)
        four = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0, n=4)
        async with engine.open_chat(conversation(range(3)), four) as generation:
            answers = await generation.collect()
        assert decodes.call_count > 3
        afresh = await answer_of(engine, conversation(range(3)), PARAMS, cache_salt="new")
        media = engine.processor.prompts.media
        assert (media.pixels.used, media.kept.used, engine.stats.preemptions) == (0, 0, 0)
    assert [answer.logprobs for answer in answers] == [afresh.logprobs] * 4

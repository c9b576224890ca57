"""The encoder cache encodes each distinct tile once, and the answers still match transformers."""

import asyncio

import pytest
from PIL import Image

from support.photos import ask, noise
from support.reference import answer_of, assert_greedy_equal, reference_for
from vergence.frontend import AsyncEngine, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=5)
SIZE = (64, 64)  # four tiles and an overview

pytestmark = pytest.mark.usefixtures("in_process_module")


@pytest.fixture(scope="module")
async def count_encoded(tiny_vlm):
    """Sends (question, image) pairs at once, checks the answers, and counts the tiles encoded."""
    reference = reference_for(tiny_vlm)

    async def count(*cases):
        before = engine.stats.encoded_items
        answers = await asyncio.gather(*(answer_of(engine, ask(*case), GREEDY) for case in cases))
        for (question, image), answer in zip(cases, answers, strict=True):
            expected = reference.logprobs(reference.inputs(question, [image]), answer.token_ids)
            assert_greedy_equal(answer, expected, 1e-4)
        return engine.stats.encoded_items - before

    async with AsyncEngine(tiny_vlm, dtype="float32") as engine:
        yield count


def with_changed_pixel(image, corner):
    changed = image.copy()
    changed.putpixel(corner, tuple(255 - value for value in image.getpixel(corner)))
    return changed


async def test_a_changed_corner_reencodes_only_its_tile_and_the_overview(count_encoded):
    screen = noise(1, SIZE)
    assert await count_encoded(("What?", screen)) == 5
    assert await count_encoded(("What?", with_changed_pixel(screen, (1, 1)))) == 2
    assert await count_encoded(("What?", with_changed_pixel(screen, (62, 62)))) == 2


async def test_equal_tiles_of_one_image_are_encoded_once(count_encoded):
    assert await count_encoded(("What?", Image.new("RGB", SIZE, "teal"))) == 1


async def test_equal_tiles_of_concurrent_requests_are_encoded_once(count_encoded):
    screen = noise(2, SIZE)
    corners = [(1, 1), (1, 62), (62, 1), (62, 62)]
    cases = [("What?", with_changed_pixel(screen, corner)) for corner in corners]
    assert await count_encoded(*cases) == 4 + 4 * 2

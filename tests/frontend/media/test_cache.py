import asyncio

import pytest
from PIL import Image

from support.photos import encoded, noise
from vergence.frontend.media.cache import SharedCache


async def test_the_least_recently_used_value_is_evicted():
    cache, computed = SharedCache(10), []
    for key, size in [("a", 5), ("b", 5), ("a", 5), ("c", 5), ("big", 11), ("a", 5), ("b", 5)]:

        async def compute(key=key):
            computed.append(key)

        await cache.get(key, size, compute)
    assert (computed, cache.used) == (["a", "b", "c", "big", "b"], 10)


@pytest.mark.parametrize("cancelled", [1, 2])
async def test_shared_work_is_cancelled_only_when_all_callers_are(cancelled):
    cache, result = SharedCache(10), asyncio.Future()

    async def compute():
        return await result

    callers = [asyncio.create_task(cache.get("key", 1, compute)) for _ in range(2)]
    await asyncio.sleep(0.01)
    for caller in callers[:cancelled]:
        caller.cancel()
    await asyncio.wait(callers[:cancelled])
    assert result.cancelled() == (cancelled == 2)
    if cancelled == 1:
        result.set_result("value")
        assert await callers[1] == "value"


async def test_a_repeated_image_is_decoded_once(loader):
    file = encoded(noise(10))
    loads = [*await asyncio.gather(*(loader.load(file) for _ in range(5))), await loader.load(file)]
    assert len({id(item) for (item,) in loads}) == 1


async def test_digests_tell_apart_shapes_palettes_and_settings(loader):
    data = noise(11, (48, 24)).tobytes()
    images = [Image.frombytes("RGB", size, data) for size in [(48, 24), (24, 48)]]
    for colour in ([255, 0, 0], [0, 0, 255]):
        images.append(Image.new("P", (48, 48)))
        images[-1].putpalette(colour)
    items = await loader.load(*images) + await loader.load(images[0], longest_edge=20)
    assert len({item.digest for item in items}) == 5

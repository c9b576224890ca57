"""Real media processes, killed and frozen."""

import asyncio
import itertools

import msgspec
import numpy as np
import psutil
import pytest
from PIL import Image

from support.photos import encoded, noise
from vergence.frontend.errors import EngineUnavailable, InvalidImage, ServerOverloaded
from vergence.frontend.families import ItemShape, SmolVLM
from vergence.frontend.media import pool as module
from vergence.frontend.media.messages import Decode, Header, ReadHeader
from vergence.frontend.media.pool import MediaPool

SETTINGS = SmolVLM(
    tile=ItemShape(1, 512, 512, 1024, 64), resample=1, longest_edge=2048, do_image_splitting=True
)
QUICK_JOB = ReadHeader(np.frombuffer(encoded(noise(0)), np.uint8), "image")


def decode_job(size):
    file = np.frombuffer(encoded(Image.new("1", size)), np.uint8)
    return Decode(file, size, "smolvlm", msgspec.msgpack.encode(SETTINGS))


@pytest.fixture
async def pool():
    pool = MediaPool([99], timeout_s=60, queue_timeout_s=60)
    assert await pool.run(QUICK_JOB) == Header((64, 48))
    yield pool
    await pool.close()
    assert processes() == []


def processes():
    children = psutil.Process().children()
    return [child for child in children if "vergence: decoder 99" in " ".join(child.cmdline())]


async def frozen_in_a_job(pool):
    job = asyncio.create_task(pool.run(decode_job((8000, 8000))))
    return job, await frozen_once_busy()


async def frozen_once_busy():
    (process,) = processes()
    idle_bytes = process.memory_info().rss
    while process.memory_info().rss < idle_bytes + 20e6:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    process.suspend()
    return process


async def test_a_second_crash_fails_only_its_own_job(pool):
    job, process = await frozen_in_a_job(pool)
    queued = asyncio.create_task(pool.run(QUICK_JOB))
    process.kill()
    while process.is_running() or not (processes() and pool._processes[0].ready):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    (await frozen_once_busy()).kill()
    with pytest.raises(InvalidImage, match="decoder 99 was killed"):
        await job
    assert await queued == Header((64, 48))


@pytest.mark.slow
async def test_a_hung_job_times_out(pool):
    pool._timeout_s = 1
    job, process = await frozen_in_a_job(pool)
    with pytest.raises(InvalidImage, match="no progress for 1 s"):
        await job
    assert await pool.run(QUICK_JOB) == Header((64, 48))
    assert not process.is_running()


@pytest.mark.parametrize("action", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
async def test_the_loss_of_an_idle_decoder_fails_no_job(pool, action, monkeypatch):
    monkeypatch.setattr(module, "ACK_TIMEOUT_S", 1)
    getattr(processes()[0], action)()
    assert await pool.run(QUICK_JOB) == Header((64, 48))


async def test_a_cancelled_job_does_not_block_others(pool):
    job, process = await frozen_in_a_job(pool)
    job.cancel()
    assert await pool.run(QUICK_JOB) == Header((64, 48))
    assert not process.is_running()


async def test_waiting_ends_at_a_deadline_or_on_closing(pool):
    job, _ = await frozen_in_a_job(pool)
    queued = asyncio.create_task(pool.run(QUICK_JOB))
    await asyncio.sleep(0)
    pool._queue_timeout_s = 0.01
    with pytest.raises(ServerOverloaded):
        await pool.run(QUICK_JOB)
    await pool.close()
    for task in (job, queued):
        with pytest.raises(EngineUnavailable):
            await task


async def test_a_quick_job_takes_the_spare_and_a_long_one_does_not():
    pool = MediaPool([99, 98], timeout_s=60, queue_timeout_s=60, spares=1)
    await pool.run(decode_job((64, 64)))
    running, _ = await frozen_in_a_job(pool)
    queued = asyncio.create_task(pool.run(decode_job((8000, 8000))))
    gif = np.frombuffer(encoded(noise(0), "GIF"), np.uint8)
    animation = asyncio.create_task(pool.run(ReadHeader(gif, "video")))
    await asyncio.sleep(0)
    assert (await pool.run(decode_job((64, 64)))).items
    assert not running.done() and not queued.done() and not animation.done()
    await pool.close()
    await asyncio.gather(running, queued, animation, return_exceptions=True)


async def test_a_decoder_has_no_torch(pool):
    await pool.run(decode_job((64, 64)))
    (process,) = processes()
    assert not any("libtorch" in mapping.path for mapping in process.memory_maps())


@pytest.mark.slow
async def test_a_decoder_keeps_no_pixels(pool):
    (process,) = processes()
    resident = []
    for _ in range(20):
        await pool.run(decode_job((2048, 1024)))  # 7 MB of tiles
        resident.append(process.memory_info().rss)
    assert min(resident[-4:]) < max(resident[:4]) + 30e6


async def test_refusals_do_not_queue_behind_decoding(loader):
    await loader.load(noise(20))
    children = [await process._started_child() for process in loader._decode_pool._processes]
    decoders = [psutil.Process(child.pid) for child in children]
    for process in decoders:
        process.suspend()
    try:
        for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP"):
            with pytest.raises(InvalidImage, match="cut off"):
                await loader.load(encoded(noise(21), kind)[:-200])
        assert all(process.status() == psutil.STATUS_STOPPED for process in decoders)
    finally:
        for process in decoders:
            process.resume()


async def test_a_request_of_many_images_does_not_starve_another(loader):
    many = asyncio.create_task(loader.load(*map(noise, range(100, 300)), longest_edge=1000))
    while not loader.pixels.used:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    await loader.load(noise(22))
    assert not many.done()
    many.cancel()
    await asyncio.wait([many])


async def test_cancelling_at_any_moment_releases_everything(loader, allowed_folder):
    for attempt in itertools.count():
        noise(1000 + attempt).save(path := allowed_folder / "cancelled.png")
        task = asyncio.create_task(loader.load(path, noise(2000 + attempt)))
        await asyncio.wait([task], timeout=0.0002 * 1.2**attempt)
        if not task.cancel():
            break
        await asyncio.wait([task])
        assert loader.pixels.used == loader.fetched.used == 0
    assert len(task.result()) == 2

import asyncio

import pytest

from vergence.frontend.errors import ImageFetchFailed, InvalidValue, ServerOverloaded
from vergence.frontend.media.budget import FetchBudget, PixelBudget


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_a_small_request_passes_a_waiting_big_one_without_delaying_it():
    budget = PixelBudget(16, timeout_s=60)
    first = await budget.reserve(6)
    big, medium = await started(budget.reserve(16)), await started(budget.reserve(3))
    small = await budget.reserve(2)
    assert budget.used == 8
    first.release()
    first.release()
    assert budget.used == 18
    (await big).release()
    assert budget.used == (await medium).size + small.size


@pytest.mark.parametrize("granted_meanwhile", [False, True])
async def test_a_cancelled_waiter_holds_nothing_and_blocks_nobody(granted_meanwhile):
    budget = PixelBudget(10, timeout_s=60)
    first = await budget.reserve(6)
    big, small = await started(budget.reserve(10)), await started(budget.reserve(2))
    big.cancel()
    if granted_meanwhile:
        first.release()
    await small
    first.release()
    assert budget.used == 2


async def test_too_much_is_refused_at_once_and_a_long_wait_at_its_deadline():
    budget = PixelBudget(10, timeout_s=0.01)
    with pytest.raises(InvalidValue, match="--media-memory-gb"):
        await budget.reserve(11)
    first = await budget.reserve(10)
    with pytest.raises(ServerOverloaded):
        await budget.reserve(2)
    first.release()
    assert budget.used == 0


async def test_a_list_outwaits_its_own_prompts_but_not_other_requests():
    budget = PixelBudget(10, timeout_s=0.01)
    own, other = await budget.reserve(5, "list"), await budget.reserve(5, "other")
    waiting = await started(budget.reserve(6, "list"))
    assert not (await asyncio.wait([waiting], timeout=0.05))[0]
    own.release()
    with pytest.raises(ServerOverloaded):
        await waiting
    other.release()
    assert budget.used == 0


async def test_the_oldest_download_can_always_finish():
    budget = FetchBudget(10, request_capacity=9)
    with budget.holder() as younger:
        with budget.holder() as oldest:
            await budget.take(oldest, 5, 60)
            await budget.take(younger, 5, 60)
            with pytest.raises(ServerOverloaded):
                await budget.take(younger, 1, 0.01)
            waiting = await started(budget.take(younger, 1, 60))
            await budget.take(oldest, 4, 60)
            with pytest.raises(ImageFetchFailed, match="in all"):
                await budget.take(oldest, 1, 60)
            assert not waiting.done()
        await waiting
        assert budget.used == 6
    assert budget.used == 0


async def test_large_downloads_leave_spare_bytes_for_small_ones():
    budget = FetchBudget(10, request_capacity=9, spare=2)
    with budget.holder() as oldest, budget.holder() as large, budget.holder() as small:
        for holder, size in [(oldest, 1), (large, 8), (oldest, 8)]:
            await budget.take(holder, size, 60)
        with pytest.raises(ServerOverloaded):
            await budget.take(large, 1, 0.01)
        await budget.take(small, 2, 0.01)
        with pytest.raises(ServerOverloaded):
            await budget.take(small, 1, 0.01)


async def test_a_download_outwaits_its_own_list():
    budget = FetchBudget(10, request_capacity=10)
    with budget.holder("list") as second:
        with budget.holder("list") as first:
            await budget.take(first, 10, 0.01)
            waiting = await started(budget.take(second, 1, 0.01))
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        await waiting

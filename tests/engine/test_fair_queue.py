import asyncio
import math
import random

from vergence.engine.fair_queue import FairQueue, on_behalf_of


async def asked(queue, owner, size=1, cost=0):
    with on_behalf_of(owner):
        task = asyncio.create_task(queue.acquire(None, size, cost=cost))
    await asyncio.sleep(0)
    return task


async def order_of_service(first, tasks):
    served, waiting = [], set(tasks)
    first.release()
    while waiting:
        (task,), waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        served.append(task.result().owner)
        task.result().release()
    return "".join(served)


async def test_owners_take_turns():
    queue = FairQueue(1)
    first = await queue.acquire(None)
    tasks = [await asked(queue, owner) for owner in "aaabbc"]
    assert await order_of_service(first, tasks) == "abcaba"


async def test_the_express_lane_serves_the_cheapest_and_then_the_newest():
    queue = FairQueue(1, express=1)
    slow, first = await queue.acquire(None), await queue.acquire(None)
    never = await asked(queue, "n", cost=math.inf)
    tasks = [await asked(queue, owner, cost=cost) for owner, cost in [("a", 1), ("b", 1), ("c", 2)]]
    assert await order_of_service(first, tasks) == "bac"
    assert not never.done()
    slow.release()
    await never


async def test_an_owner_gets_one_place_in_the_express_lane():
    queue = FairQueue(1, express=5)
    tasks = [await asked(queue, owner) for owner in "aaaab"]
    assert [task.done() for task in tasks] == [True, True, False, False, True]
    for task in tasks:
        task.cancel()


async def test_it_stays_in_bounds_and_serves_everyone_whatever_is_cancelled():
    chance, queue = random.Random(0), FairQueue(10, express=3)

    async def use():
        reservation = await queue.acquire(None, chance.randint(1, 10), chance.choice("abcd"))
        try:
            assert queue.used <= 13
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(0)
        finally:
            reservation.release()

    tasks = [asyncio.create_task(use()) for _ in range(300)]
    for task in chance.sample(tasks, 100):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() or not task.exception() for task in tasks)
    assert queue.used == 0

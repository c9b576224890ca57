"""Who gives way when the bodies' budget is full."""

import asyncio

import pytest
from starlette.requests import Request

from vergence.frontend.errors import ServerOverloaded
from vergence.frontend.http import body, transfer


@pytest.fixture
async def send(monkeypatch):
    """Starts a body of `length`, of which `sent` bytes arrive. Its reader never lets go of it."""
    for name, size in {
        "MAX_HELD_BYTES": 1000,
        "RESERVE_BYTES": 100,
        "SMALL_BODY_BYTES": 50,
    }.items():
        monkeypatch.setattr(body, name, size)
    monkeypatch.setattr(transfer, "STALLED_AFTER_S", 0.05)
    budget, tasks = body.BodyBudget(), []

    async def read(request, outcome):
        try:
            with budget.reader(request) as reader:
                outcome.set_result(await reader.json_object())
                await asyncio.Future()
        except ServerOverloaded as error:
            outcome.set_result(error.message)

    async def start(length, sent=None, drip_s=600):
        first = [b"{}".ljust(sent or length)]

        async def receive():
            data = first.pop() if first else await asyncio.sleep(drip_s, b" ")
            return {"type": "http.request", "body": data, "more_body": bool(sent)}

        scope = {"type": "http", "headers": [(b"content-length", b"%d" % length)]}
        outcome = asyncio.Future()
        tasks.append(asyncio.create_task(read(Request(scope, receive), outcome)))
        await asyncio.sleep(0)
        return outcome

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert budget.held == 0


async def test_whole_bodies_stay_and_leave_a_reserve_for_small_ones(send):
    assert [await (await send(size)) for size in (500, 500, 50, 50)] == [{}] * 4
    assert "which is the limit" in await (await send(50))


async def test_the_largest_unfinished_body_gives_way_to_a_smaller_one(send, monkeypatch):
    monkeypatch.setattr(transfer, "STALLED_AFTER_S", 600)
    large, largest = await send(450, sent=400), await send(650, sent=600)
    assert await (await send(200)) == {}
    assert "to make room" in await largest
    assert not large.done()


@pytest.mark.parametrize("drip_s", [600, 0.02], ids=["silent", "trickling"])
async def test_stalled_bodies_give_way_even_to_a_larger_one(send, drip_s):
    stalled = [await send(200, sent=90, drip_s=drip_s) for _ in range(10)]
    await asyncio.sleep(0.1)
    assert await (await send(500)) == {}
    assert not all(each.done() for each in stalled)


async def test_a_body_that_keeps_pace_does_not_give_way_to_a_larger_one(send, monkeypatch):
    monkeypatch.setattr(transfer.Transfer, "stalled", False)
    steady = await send(500, sent=400)
    assert "which is the limit" in await (await send(700))
    assert not steady.done()

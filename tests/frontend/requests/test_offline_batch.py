import asyncio

from vergence.frontend import EngineCrashed, ServerOverloaded
from vergence.frontend.requests.offline_batch import BatchRunner


async def test_batches_share_one_window_and_read_their_items_as_needed():
    read, answered, running, concurrency = [], [], set(), []

    def items():
        for number in range(30):
            assert len(read) - len(answered) < 2 * 3
            read.append(number)
            yield [{"number": number}]

    async def answer(messages):
        running.add(asyncio.current_task())
        concurrency.append(len(running))
        for _ in range(-messages[0]["number"] % 4):  # so that they finish out of order
            await asyncio.sleep(0)
        running.remove(asyncio.current_task())
        answered.append(messages)
        return messages[0]["number"]

    runner = BatchRunner(window=3, retry_for_s=60)
    results = await asyncio.gather(runner.run(items(), answer), runner.run(items(), answer))
    assert results == [list(range(30))] * 2
    assert max(concurrency) == 3


async def test_neither_a_bug_nor_lasting_overload_costs_the_other_answers():
    async def answer(messages):
        if isinstance(messages, Exception):
            raise messages
        return "fine"

    items = [KeyError(), ServerOverloaded("full"), "Hi"]
    bug, overload, good = await BatchRunner(1, retry_for_s=0.01).run(items, answer)
    assert (type(bug), type(overload), good) == (EngineCrashed, ServerOverloaded, "fine")

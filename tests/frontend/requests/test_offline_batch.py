import asyncio

from vergence.frontend import EngineCrashed, ServerOverloaded
from vergence.frontend.requests.offline_batch import BatchRunner


async def test_batches_share_one_window_and_draw_their_items_as_needed():
    runner, drawn, answered, running, crowds = BatchRunner(3, patience_s=60), [], [], set(), []

    def items():
        for number in range(30):
            assert len(drawn) - len(answered) < 2 * 3
            drawn.append(number)
            yield [{"number": number}]

    async def answer(messages):
        running.add(asyncio.current_task())
        crowds.append(len(running))
        for _ in range(-messages[0]["number"] % 4):  # so that they finish out of order
            await asyncio.sleep(0)
        running.remove(asyncio.current_task())
        answered.append(messages)
        return messages[0]["number"]

    results = await asyncio.gather(runner.run(items(), answer), runner.run(items(), answer))
    assert results == [list(range(30))] * 2
    assert max(crowds) == 3


async def test_neither_a_bug_nor_lasting_overload_costs_the_other_answers():
    async def answer(messages):
        if isinstance(messages, Exception):
            raise messages
        return "fine"

    items = [KeyError(), ServerOverloaded("full"), "Hi"]
    bug, overload, good = await BatchRunner(1, patience_s=0.01).run(items, answer)
    assert (type(bug), type(overload), good) == (EngineCrashed, ServerOverloaded, "fine")

import asyncio
import threading

from vergence.engine.fair_queue import on_behalf_of
from vergence.frontend.threads import Threads


async def test_one_requests_slow_work_does_not_keep_another_waiting():
    threads, resume = Threads("test"), threading.Event()
    with on_behalf_of("list"):
        slow = [asyncio.create_task(threads.run(resume.wait, 10)) for _ in range(30)]
    await asyncio.sleep(0.2)
    assert await threads.run(len, "abc") == 3
    assert not any(task.done() for task in slow)
    resume.set()
    await asyncio.gather(*slow)
    threads.close()

import asyncio
import gc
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


async def test_cancelled_work_keeps_its_thread_and_fails_silently(caplog):
    threads, resume = Threads("test", size=1, spares=0), threading.Event()
    cancelled = asyncio.create_task(threads.run(lambda: resume.wait(10) / 0))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert threads._queue.used == 1
    resume.set()
    del cancelled
    await threads.run(gc.collect)
    threads.close()
    gc.collect()
    assert not caplog.records

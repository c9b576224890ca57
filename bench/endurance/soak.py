"""Mixed traffic with disconnects, bad input and kills, against a server of its own."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import psutil
import uvloop

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError
from ...engine.specs import read_spec
from ..client import HUNG, STREAMED, Client, Reply
from ..server import LocalServer
from .traffic import Case, Traffic

DISCONNECT_SHARE = 0.1
REPORT_INTERVAL_S = 30.0
SETTLE_TIMEOUT_S = 30.0
KILLING_SHARE = 0.6  # of the run; in the rest the core and the worker live long enough to leak
MIN_MEMORY_READINGS = 60  # one a second; in less the caches have not filled
MAX_GROWTH = 1.05
MAX_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class SoakOptions:
    duration_s: float
    requests: int
    clients: int
    kill_every_s: float  # 0 for no kills
    hang_after_s: float
    seed: int


def soak(model: str, serve_flags: list[str], options: SoakOptions) -> bool:
    """Prints what happened, and returns whether all was well."""
    sees_images = read_spec(Checkpoint.open(model)).vision is not None
    with LocalServer(model, *serve_flags) as server:
        run = _Soak(server, options)
        uvloop.run(run.drive(sees_images))
        if "Traceback" in server.log:
            run.problems.append(f"the server logged a traceback:\n{server.log[-4000:]}")
    return run.report()


class _Soak:
    def __init__(self, server: LocalServer, options: SoakOptions) -> None:
        self.problems: list[str] = []
        self._server = server
        self._options = options
        self._rng = random.Random(options.seed)
        self._counts: Counter[str] = Counter()
        self._memory: list[dict[str, int]] = []
        self._restart_s: list[float] = []
        self._last_restart = 0  # as an index into the readings of memory
        self._began = 0.0
        self._usual_s = 0.1  # a running mean of latency, so that disconnects land at every stage

    async def drive(self, sees_images: bool) -> None:
        options = self._options
        async with Client(self._server.base_url, options.hang_after_s) as client:
            context = (await client.models())[0]["max_model_len"]
            traffic = Traffic(options.seed, context, sees_images)
            self._began = time.monotonic()
            sides = [asyncio.create_task(side) for side in (self._kill(), self._watch())]
            await asyncio.gather(*(self._client(client, traffic) for _ in range(options.clients)))
            for task in sides:
                task.cancel()
                # If the server has exited these fail too, and the clients have said why.
                with suppress(asyncio.CancelledError, psutil.Error, StartupError):
                    await task
            await self._check_settled(client.session)

    def _share_done(self) -> float:
        by_time = (time.monotonic() - self._began) / self._options.duration_s
        return max(by_time, self._counts["requests"] / self._options.requests)

    async def _client(self, client: Client, traffic: Traffic) -> None:
        while self._share_done() < 1:
            if self._server.process.poll() is not None:
                self.problems.append(f"the server exited:\n{self._server.log[-2000:]}")
                return
            case = traffic.next()
            self._counts.update({"requests": 1, "new images": case.new_images})
            case.new_images = 0
            leaves = self._rng.random() < DISCONNECT_SHARE
            body = case.body | STREAMED if case.body["stream"] else case.body
            try:
                async with asyncio.timeout(self._rng.uniform(0, self._usual_s) if leaves else None):
                    reply = await client.ask(body)
            except TimeoutError:
                self._counts["disconnects"] += 1
            else:
                self._usual_s += (reply.ended_at - reply.sent_at - self._usual_s) / 50
                self._judge(case, reply)

    def _judge(self, case: Case, reply: Reply) -> None:
        failure = reply.failure
        code = failure and (failure.code or failure.kind)
        if code == HUNG:
            self.problems.append(f"a {case.kind} request hung")
        elif code != case.error_code:
            self.problems.append(f"a {case.kind} request got {failure}, not {case.error_code}")
        elif code:
            self._counts["rightly refused"] += 1
        elif reply.usage.completion_tokens != case.body["max_tokens"]:
            self.problems.append(f"a {case.kind} answer was cut short: {reply.usage}")
        elif case.answer not in (None, reply.text):
            self.problems.append(f"a {case.kind} answer changed: {case.answer!r}, {reply.text!r}")
        else:
            self._counts.update({"answered": 1, "repeats that matched": case.answer is not None})
            case.answer = reply.text

    async def _kill(self) -> None:
        while self._options.kill_every_s:
            await asyncio.sleep(self._options.kill_every_s)
            if self._share_done() > KILLING_SHARE:
                return
            name = self._rng.choice(["core", "worker 0"])
            with suppress(KeyError, psutil.NoSuchProcess):
                self._server.processes()[name].kill()
                self._counts["kills"] += 1
            began = time.monotonic()
            await asyncio.sleep(0.5)  # for the death to be noticed
            await asyncio.to_thread(self._server.wait_until_ready, self._options.hang_after_s)
            self._restart_s.append(time.monotonic() - began)
            self._last_restart = len(self._memory)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._memory.append(self._server.memory())
            if len(self._memory) % REPORT_INTERVAL_S == 0:
                megabytes = sum(self._memory[-1].values()) / 1e6
                print(f"{self._summary()}; {megabytes:.0f} MB", flush=True)

    async def _check_settled(self, session: aiohttp.ClientSession) -> None:
        deadline, health = time.monotonic() + SETTLE_TIMEOUT_S, None
        while time.monotonic() < deadline:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(SETTLE_TIMEOUT_S):
                    response = await session.get(f"{self._server.url}/health")
                    health = await response.json()
                if health.get("open_requests") == health.get("used_kv_blocks") == 0:
                    if health["restarts"] > self._counts["kills"]:
                        self.problems.append(f"the engine also crashed by itself: {health}")
                    return
            await asyncio.sleep(0.5)
        self.problems.append(f"the server did not come to rest: {health}")

    def _summary(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self._counts.items())
        return f"{counts}, {len(self.problems)} problems"

    def _check_memory(self) -> None:
        """Compares two halves of the late readings, all of which are of the same processes."""
        readings = self._memory[max(self._last_restart, len(self._memory) // 3) :]
        if len(readings) < MIN_MEMORY_READINGS:
            print("Memory was not checked: the run was too short.")
            return
        halves = readings[: len(readings) // 2], readings[len(readings) // 2 :]
        for name in readings[-1]:
            earlier, later = (max(reading.get(name, 0) for reading in half) for half in halves)
            print(f"{name}: a peak of {earlier / 1e6:.0f} MB, then of {later / 1e6:.0f} MB")
            if later > earlier * MAX_GROWTH + 16e6:
                self.problems.append(f"the memory of {name} kept growing")

    def report(self) -> bool:
        if self._restart_s:
            print(f"Longest wait for a restart: {max(self._restart_s):.1f} s")
        self._check_memory()
        for problem in self.problems[:MAX_PROBLEMS_SHOWN]:
            print(f"Problem: {problem}")
        print(self._summary())
        return not self.problems

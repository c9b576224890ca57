"""Mixed traffic with disconnects, bad input, hostile neighbours and kills, on its own server."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

import aiohttp
import psutil
import uvloop
from rich.console import Console

from ...engine.checkpoint import Checkpoint
from ...engine.specs import ModelSpec, read_spec
from ..client import HUNG, STREAMED, Client, Json, Reply
from ..photos import user_turn
from ..server import HOST, LocalServer
from .bystander import FIELDS, RESTART, Bystander
from .image_host import ImageHost
from .neighbours import Neighbours, with_urls
from .traffic import Case, Traffic

DISCONNECT_SHARE = 0.1
REPORT_INTERVAL_S = 30.0
IDLE_TIMEOUT_S = 30.0
KILL_PHASE_SHARE = 0.6  # of the run; after it, processes live long enough to show a leak
MIN_MEMORY_READINGS = 60  # one a second; before that, the caches are still filling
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
    neighbour_every_s: float = 5.0  # the rest between two; 0 for no hostile neighbours
    kills: int = 0  # if given, the run lasts until there have been this many


def soak(model: str, serve_flags: list[str], options: SoakOptions) -> bool:
    """Prints what happened, and returns True if it found no problem."""
    spec = read_spec(Checkpoint.open(model))
    with LocalServer(model, "--allowed-media-domains", HOST, *serve_flags) as server:
        run = _Soak(server, options)
        uvloop.run(run.drive(spec))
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
        self._bystander = Bystander()
        self._neighbour_running = False
        self._mean_latency_s = 0.1  # disconnects are spread over it, to hit every stage

    async def drive(self, spec: ModelSpec) -> None:
        options, port = self._options, self._server.port
        async with (
            Client(self._server.base_url, options.hang_after_s) as client,
            ImageHost() as host,
        ):
            context = (await client.models())[0]["max_model_len"]
            traffic = Traffic(options.seed, context, takes_images=bool(spec.vision))
            images = host if spec.vision else None
            neighbours = Neighbours(client, port, context, spec.decoder.vocab_size, images)
            messages = with_urls(images.thumbnail_url) if images else user_turn("Tell me a story.")
            standing_by = Case("bystander", {"messages": messages} | FIELDS)
            self._check_reply(standing_by, await client.ask(standing_by.body))  # fills the caches
            self._began = time.monotonic()
            killer = asyncio.create_task(self._kill_periodically(client.session))
            watcher = asyncio.create_task(self._watch_memory())
            await asyncio.gather(
                self._stand_by(client, standing_by),
                self._harass(neighbours),
                *(self._client(client, traffic) for _ in range(options.clients)),
            )
            if self._server.process.poll() is not None:
                self.problems.append(f"the server exited:\n{self._server.log[-2000:]}")
            for task in (killer, watcher):
                task.cancel()
                # These fail too if the server has exited, which is reported above.
                with suppress(asyncio.CancelledError, psutil.Error):
                    await task
            await self._check_idle(client.session)

    def _share_done(self) -> float:
        by_time = (time.monotonic() - self._began) / self._options.duration_s
        return max(by_time, self._counts["requests"] / self._options.requests)

    def _goes_on(self) -> bool:
        owes_kills = self._options.kill_every_s and self._counts["kills"] < self._options.kills
        return (self._share_done() < 1 or bool(owes_kills)) and self._server.process.poll() is None

    async def _client(self, client: Client, traffic: Traffic) -> None:
        while self._goes_on():
            case = traffic.next()
            self._counts.update({"requests": 1, "new images": case.new_images})
            case.new_images = 0
            disconnects = self._rng.random() < DISCONNECT_SHARE
            body = case.body | STREAMED if case.body["stream"] else case.body
            timeout_s = self._rng.uniform(0, self._mean_latency_s) if disconnects else None
            try:
                async with asyncio.timeout(timeout_s):
                    reply = await client.ask(body)
            except TimeoutError:
                self._counts["disconnects"] += 1
            else:
                self._mean_latency_s += (reply.ended_at - reply.sent_at - self._mean_latency_s) / 50
                self._check_reply(case, reply)

    async def _stand_by(self, client: Client, case: Case) -> None:
        while self._goes_on() or self._neighbour_running:
            reply = await client.ask(case.body)
            self._bystander.record(reply)
            self._check_reply(case, reply)

    async def _harass(self, neighbours: Neighbours) -> None:
        for name, neighbour in cycle(neighbours.by_name.items()):
            await asyncio.sleep(self._options.neighbour_every_s)
            if not (self._options.neighbour_every_s and self._goes_on()):
                return
            self._counts["hostile neighbours"] += 1
            self._neighbour_running = True
            try:
                with self._bystander.beside(name), suppress(ConnectionRefusedError):
                    failures = {reply.failure for reply in await neighbour() if reply.failure}
                    self.problems += [f"{name} got {failure}" for failure in failures]
            finally:
                self._neighbour_running = False

    def _check_reply(self, case: Case, reply: Reply) -> None:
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

    async def _kill_periodically(self, session: aiohttp.ClientSession) -> None:
        options, replicas = self._options, (await self._health(session))["ready_replicas"]
        while options.kill_every_s:
            await asyncio.sleep(options.kill_every_s)
            if self._counts["kills"] >= options.kills > 0:
                return
            if self._share_done() > KILL_PHASE_SHARE and not options.kills:
                return
            processes = self._server.processes()
            names = sorted(name for name in processes if name.startswith(("core", "worker")))
            processes[self._rng.choice(names)].kill()
            self._counts["kills"] += 1
            began = time.monotonic()
            with self._bystander.beside(RESTART):
                await self._await_restart(session, replicas)
            self._restart_s.append(time.monotonic() - began)
            self._last_restart = len(self._memory)

    async def _await_restart(self, session: aiohttp.ClientSession, replicas: int) -> None:
        deadline = time.monotonic() + self._options.hang_after_s
        while time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            health = await self._health(session)
            if replicas > 1 and "ready_replicas" not in health:
                self.problems.append(f"/health failed while a replica was live: {health}")
            if (
                health.get("ready_replicas") == replicas
                and health["restarts"] >= self._counts["kills"]
            ):
                return
        self.problems.append("what was killed was not replaced")

    async def _health(self, session: aiohttp.ClientSession) -> Json:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(IDLE_TIMEOUT_S),
                session.get(f"{self._server.url}/health") as reply,
            ):
                return await reply.json()
        return {}

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._memory.append(self._server.memory())
            if len(self._memory) % REPORT_INTERVAL_S == 0:
                megabytes = sum(self._memory[-1].values()) / 1e6
                print(f"{self._summary()}; {megabytes:.0f} MB", flush=True)

    async def _check_idle(self, session: aiohttp.ClientSession) -> None:
        deadline, health = time.monotonic() + IDLE_TIMEOUT_S, None
        while time.monotonic() < deadline:
            health = await self._health(session)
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
        """Compares peak memory between the two halves of the readings after the last restart."""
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
        Console().print(*self._bystander.report())
        self._check_memory()
        for problem in self.problems[:MAX_PROBLEMS_SHOWN]:
            print(f"Problem: {problem}")
        print(self._summary())
        return not self.problems

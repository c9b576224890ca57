"""Arrivals, statistics and the sweep, in simulated time."""

import asyncio
import itertools
import json
import selectors
import statistics

import pytest

from vergence.bench.client import Failure, Reply, Usage
from vergence.bench.load import arrivals
from vergence.bench.load.arrivals import LoadGenerator, poisson_times
from vergence.bench.load.checks import notes_on
from vergence.bench.load.samples import Percentiles, Sample, summarize
from vergence.bench.load.spool import Spool
from vergence.bench.load.sweep import MAX_TRIALS, Bracket, sweep


class VirtualClock(selectors.DefaultSelector):
    """Jumps to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


class SimulatedServer:
    """A server that takes `service_s` for each request, and serves `slots` of them at a time."""

    def __init__(self, service_s=1.0, slots=1, hangs=False, freezes_client_s=0):
        self.clock = VirtualClock()
        self.service_s, self.hangs, self.freezes_client_s = service_s, hangs, freezes_client_s
        self.slots = asyncio.Semaphore(slots)
        self.sent = 0

    async def send(self, route, data):
        reply = Reply(sent_at=self.clock.now, usage=Usage(5, 1))
        self.sent += 1
        if self.sent == 1:
            self.clock.now += self.freezes_client_s
        async with self.slots:
            await asyncio.sleep(self.service_s)
        reply.ended_at = reply.finished_at = self.clock.now
        reply.failure = Failure("hung", "") if self.hangs else None
        return reply

    async def drive(self, method, argument, conversations, turns=1):
        with Spool(lambda body: body) as spool:
            for _ in range(conversations):
                spool.add([{"prompt": "ten bytes."}] * turns)
            samples = await method(
                LoadGenerator(spool, self.send, clock=lambda: self.clock.now), argument
            )
            self.notes = notes_on(samples, spool, cold=False)
            return samples

    def run(self, coroutine):
        loop = asyncio.SelectorEventLoop(self.clock)
        loop.time = lambda: self.clock.now
        try:
            return loop.run_until_complete(coroutine)
        finally:
            loop.close()

    def open_loop(self, times, turns=1):
        return self.run(self.drive(LoadGenerator.open_loop, times, len(times), turns))

    def closed_loop(self, clients, conversations):
        return self.run(self.drive(LoadGenerator.closed_loop, clients, conversations))


def test_an_open_loop_shows_the_queue_that_a_closed_one_hides():
    closed = SimulatedServer().closed_loop(1, 4)
    assert [(s.planned_s, s.total_s) for s in closed] == [(0, 1), (1, 1), (2, 1), (3, 1)]
    opened = SimulatedServer().open_loop([0, 0.25, 0.5, 0.75])
    assert [s.total_s for s in opened] == [1, 1.75, 2.5, 3.25]
    assert [s.late_s for s in opened] == [0] * 4
    assert summarize(opened, {}).most_in_flight == 4


def test_a_closed_loop_keeps_exactly_its_clients_busy():
    summary = summarize(SimulatedServer(slots=100).closed_loop(3, 12), {})
    assert (summary.most_in_flight, summary.duration_s, summary.requests_per_s) == (3, 4, 3)


def test_latency_counts_from_the_planned_time_when_the_client_falls_behind():
    server = SimulatedServer(slots=100, freezes_client_s=5)
    late = server.open_loop([0, 2])[1]
    assert (late.planned_s, late.late_s, late.first_token_s, late.total_s) == (2, 3, 4, 4)
    assert "sent up to 3.00 s late" in server.notes[0]


def test_a_later_turn_is_planned_for_when_the_last_is_answered():
    samples = SimulatedServer(slots=100).open_loop([0.5], turns=3)
    assert [(s.turn, s.planned_s, s.total_s) for s in samples] == [
        (0, 0.5, 1),
        (1, 1.5, 1),
        (2, 2.5, 1),
    ]


def test_a_server_that_hangs_on_everything_ends_the_run_early():
    for samples in (
        SimulatedServer(hangs=True).closed_loop(1, 50),
        SimulatedServer(hangs=True).open_loop(list(range(0, 100, 2))),
    ):
        summary = summarize(samples, {})
        assert (summary.requests, summary.hung, summary.errors) == (50, 3, {"not sent": 47})
        assert summary.duration_s <= 6


def test_requests_past_the_memory_bound_fail_rather_than_wait(monkeypatch):
    monkeypatch.setattr(arrivals, "MAX_OPEN_BYTES", 2 * len('{"prompt":"ten bytes."}'))
    samples = SimulatedServer().open_loop([0, 0.1, 0.2, 5])
    assert [s.failure and s.failure.kind for s in samples] == [None, None, "not sent", None]


def test_arrivals_are_poisson_and_seeded():
    times = poisson_times(20_000, 50, seed=1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    # The exponential distribution: its deviation is its mean, and 1/e of it lies above that.
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.01)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert statistics.mean(gap > 1 / 50 for gap in gaps) == pytest.approx(0.368, abs=0.01)
    assert times == poisson_times(20_000, 50, seed=1) != poisson_times(20_000, 50, seed=2)


def streamed(chunks, tokens, finished_at):
    reply = Reply(sent_at=0, ended_at=finished_at + 1)
    events = [(0.1, {"choices": [{"delta": {"role": "assistant", "content": ""}}]})]
    events += [(now, {"choices": [choice]}) for now, choice in chunks.items()]
    events += [(finished_at, {"choices": [{"delta": {}, "finish_reason": "length"}]})]
    events += [(finished_at, {"choices": [], "usage": {"completion_tokens": tokens}})]
    for now, content in events:
        reply.take(json.dumps(content).encode(), now)
    return Sample.of(reply, 0, 0, planned_at=0, began=0)


TEXT = {"delta": {"content": "some words"}}


@pytest.mark.parametrize(
    ("chunks", "tokens", "finished_at", "expected"),
    [
        ({1: TEXT, 2: TEXT, 5: TEXT}, 3, 5, (1, 2, 3)),
        ({1: TEXT, 2: TEXT, 5: TEXT}, 17, 5, (1, 0.25, 3)),  # speculation
        ({1: TEXT, 2: TEXT}, 5, 5, (1, 1, 1)),  # its last tokens have no text
        ({4: TEXT}, 100, 4, (4, None, None)),  # all in one piece
        ({}, 1, 3, (3, None, None)),
        ({1: TEXT, 2: TEXT}, None, 2, (1, None, 1)),
        ({1: {"delta": {"reasoning_content": "Hm"}}, 3: {"text": "a"}}, 2, 3, (1, 2, 2)),
        ({1: TEXT, 3: TEXT | {"index": 1}}, 6, 3, (1, 1, 2)),  # two choices of 3 tokens
    ],
)
def test_the_latencies_of_a_stream(chunks, tokens, finished_at, expected):
    sample = streamed(chunks, tokens, finished_at)
    assert (sample.first_token_s, sample.inter_token_s, sample.pause_s) == expected
    assert sample.meets({"inter-token": 99}) == (tokens is not None)


def test_the_summary_of_known_samples():
    counts = {"prompt_tokens": 10, "output_tokens": 6, "cached_tokens": 4, "chunks": 2}
    samples = [
        Sample(conversation=n, planned_s=0, first_token_s=n / 10, total_s=n, **counts)
        for n in range(100, 0, -1)
    ]
    failures = [
        Failure("hung", ""),
        Failure("HTTP 429", "", "full"),
        Failure("HTTP 429", "", "full"),
    ]
    samples += [Sample(conversation=0, planned_s=50, total_s=150, failure=f) for f in failures]
    summary = summarize(samples, {"first-token": 4, "total": 50})
    assert summary.latency_s == {
        "first-token": Percentiles(5, 9, 9.9),
        "total": Percentiles(50, 90, 99),
    }
    assert (summary.requests, summary.answered, summary.within_goals) == (103, 100, 40)
    assert (summary.hung, summary.errors) == (1, {"HTTP 429 full": 2})
    rates = summary.requests_per_s, summary.output_tokens_per_s, summary.goodput_per_s
    assert (summary.duration_s, rates) == (200, (0.5, 3, 0.2))
    assert (summary.prompt_tokens, summary.cached_tokens, summary.tokens_per_chunk) == (
        1000,
        400,
        3,
    )
    uncounted = summarize([*samples, Sample(conversation=0, planned_s=0)], {})
    assert uncounted.output_tokens is uncounted.output_tokens_per_s is None


def run_sweep(server, first_rate, goal_s, top_rate=1e4):
    rates = []

    async def trial(rate):
        rates.append(rate)
        times = [n / rate for n in range(200)]
        return summarize(await server.drive(LoadGenerator.open_loop, times, 200), {"total": goal_s})

    return server.run(sweep(trial, first_rate, top_rate, attainment=0.9)), rates


@pytest.mark.parametrize("first_rate", [0.5, 7, 300])
def test_a_sweep_brackets_the_limit_from_either_side(first_rate):
    # Request n takes 0.1 + n * (0.1 - 1 / rate) seconds, and number 179 is the last that must pass.
    limit = 1 / (0.1 - 0.9 / 179)
    bracket, rates = run_sweep(SimulatedServer(service_s=0.1), first_rate, goal_s=1)
    assert bracket.highest_passed <= limit < bracket.lowest_failed <= 1.1 * bracket.highest_passed
    assert len(set(rates)) == len(rates) <= MAX_TRIALS


def test_a_sweep_ends_when_no_rate_passes_or_none_fails():
    assert run_sweep(SimulatedServer(), 2, goal_s=0.5) == (Bracket(None, 1), [2, 1])
    assert run_sweep(SimulatedServer(slots=999), 1, goal_s=2, top_rate=10) == (
        Bracket(8, None),
        [1, 2, 4, 8],
    )

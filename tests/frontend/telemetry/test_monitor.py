"""Exact times and lines, from a real journal and the messages that a core would send."""

import asyncio
import logging

import prometheus_client
import pytest

from support.choices import make_choice
from vergence.engine.config import EngineConfig
from vergence.engine.logs import ACTIVITY_LOGGER
from vergence.engine.protocol import (
    Admitted,
    Limits,
    Output,
    Outputs,
    Preempted,
    Sample,
    Sampling,
    Scheduled,
    Stats,
)
from vergence.frontend import InvalidImage
from vergence.frontend.requests.journal import Journal
from vergence.frontend.telemetry.histogram import SECONDS, Histogram
from vergence.frontend.telemetry.log_lines import Summary
from vergence.frontend.telemetry.monitor import Monitor


class Stage:
    """Each event comes so many seconds after the last."""

    def __init__(self, clock):
        self.clock, self.journal, self.monitor = clock, Journal(), Monitor(EngineConfig(model="m"))
        self.journal.connect(lambda _: None)
        self.monitor.core_is_ready()

    def submit(self, trace, n=1, image_tokens=0):
        traces = trace.add_prompt(100, image_tokens, n, max_tokens=9)
        choices = [make_choice([1], Sampling(max_tokens=9), trace=each) for each in traces]
        for choice in choices:
            self.journal.add(choice)
        return choices

    def start(self, after_s, *ids, cached=0, has_media=False):
        self._deliver(after_s, Scheduled([Admitted(id_, cached, has_media) for id_ in ids]))

    def preempt(self, request_id):
        self._deliver(0, Scheduled([Preempted(request_id)]))

    def step(self, after_s, *ids, tokens=1, reason=None, encoder_s=None, **stats):
        outputs = [Output(id_, [Sample(0)] * tokens, reason) for id_ in ids]
        self._deliver(after_s, Outputs(outputs, Stats(**stats), encoder_s or {}))
        self.monitor.step_finished(Stats(**stats))

    def read(self, name, **labels):
        registry = self.monitor.metrics.registry
        return registry.get_sample_value(f"vergence:{name}", {"model_name": "m", **labels})

    def _deliver(self, after_s, message):
        self.clock.now += after_s
        self.journal.apply(message)


@pytest.fixture
def stage(clock, caplog):
    caplog.set_level(logging.INFO, ACTIVITY_LOGGER)
    return Stage(clock)


def test_each_second_goes_to_one_phase(stage, clock, caplog):
    with stage.monitor.serving("id") as trace:
        with trace.during("preprocess"):
            clock.now += 1.5
            with trace.during("fetch"), trace.during("fetch"):
                clock.now += 1
            clock.now += 0.5
        (choice,) = stage.submit(trace, image_tokens=64)
        stage.step(2)  # while it waits
        stage.start(1, 0, cached=16, has_media=True)
        stage.step(4, encoder_s={0: 4.5})  # the step began before it was admitted
        stage.step(5, 0, encoder_s={0: 0})
        stage.step(6, 0, tokens=3, reason="length")
        clock.now += 30
        choice.trace.delivered("length", 4)
    assert caplog.messages == [
        "Request id finished (length): 100 prompt tokens (16 cached, 64 image), 4 output; 21.000 s "
        "= fetch 1.000 + preprocess 2.000 + queue 3.000 + encode 4.000 + prefill 5.000 + decode "
        "6.000; then 30.0 s waiting for its reader"
    ]
    assert stage.read("time_to_first_token_seconds_sum") == 15
    assert stage.read("e2e_request_latency_seconds_sum") == 21
    assert stage.read("request_prefill_time_seconds_sum") == 9
    assert stage.read("request_time_per_output_token_seconds_sum") == 2


def test_the_time_that_a_preemption_took_is_queueing(stage, caplog):
    with stage.monitor.serving("id") as trace:
        stage.submit(trace)
        stage.start(0, 0)
        stage.step(1, 0, running=1)
        stage.step(2, 0, running=1)
        stage.preempt(0)
        stage.step(3, waiting=1, preemptions=1)
        assert stage.read("num_requests_open", phase="queue") == 1
        assert (stage.read("num_requests_running"), stage.read("num_requests_waiting")) == (0, 1)
        stage.start(4, 0, cached=96)
        assert (stage.read("num_requests_running"), stage.read("num_requests_waiting")) == (1, 0)
        stage.step(1, 0, reason="length")
    assert "cancelled in send: 100 prompt tokens (0 cached" in caplog.text
    assert "queue 7.000 + encode 0.000 + prefill 2.000 + decode 2.000; resumed 1" in caplog.text


def test_a_cancel_in_the_middle_of_an_image_is_encoding(stage, clock, caplog):
    with stage.monitor.serving("id") as trace:
        choices = stage.submit(trace, n=2, image_tokens=64)
        stage.start(1, 0, has_media=True)
        clock.now += 3
        for choice in choices:
            stage.journal.end(choice)
    assert "cancelled in encode" in caplog.text
    assert "queue 1.000 + encode 3.000 + prefill 0.000" in caplog.text
    assert stage.read("request_success_total", finished_reason="abort") == 2


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (InvalidImage("secret"), "refused (invalid_image) in preprocess"),
        (KeyError("secret"), "failed (engine_crashed) in preprocess"),
        (KeyboardInterrupt(), "cancelled in preprocess"),
    ],
)
def test_a_list_ends_where_its_last_prompt_did(stage, caplog, error, outcome):
    with pytest.raises(type(error)), stage.monitor.serving("id") as trace:  # noqa: SIM117
        with trace.during("preprocess"):
            stage.submit(trace)
            stage.step(1, 0, reason="stop")
            raise error
    assert caplog.messages[0].startswith(f"Request id {outcome}:")
    assert "secret" not in caplog.text


def test_each_stream_has_its_own_gaps(stage):
    with stage.monitor.serving() as trace:
        stage.submit(trace, n=3)
        stage.step(1, 0, 1, 2)
        stage.step(1, 0, 1)
        stage.step(4, 0, 1, 2, tokens=2)
    assert stage.read("inter_token_latency_seconds_sum") == 2 * 1 + 2 * 4 + 5
    assert stage.read("inter_token_latency_seconds_bucket", le="1.0") == 2
    assert stage.read("inter_token_latency_seconds_count") == 5
    assert stage.read("generation_tokens_total") == 11


def test_the_periodic_line(stage, clock):
    stage.monitor.activity.kv_blocks = 200
    summary = Summary(stage.monitor.activity)
    assert summary.line() is None
    with stage.monitor.serving("old") as old, old.during("fetch"):
        clock.now += 8
        with stage.monitor.serving("new") as new:
            stage.submit(new, n=2)
            stage.start(0, 0, cached=32)
            counts = {"batches": 4, "batched_sequences": 10, "prefill_tokens": 70, "preemptions": 1}
            counts |= {"encoder_batches": 2, "encoded_items": 9, "reused_items": 3}
            counts |= {"drafted_tokens": 25, "accepted_tokens": 19}
            stage.step(2, 0, tokens=20, running=1, used_blocks=7, **counts)
            assert summary.line() == (
                "Running 1, waiting 1, ended 0; prefill 70 tokens (7/s), decode 20 (2/s); batch "
                "2.5, vision batch 4.5, prefix hits 32%, encoder hits 25%, drafts accepted 76%; "
                "1 preempted; KV cache 3.5%; "
                "open: 1 in fetch (the oldest, old, came 10 s ago), 1 in decode"
            )
            stage.journal.disconnect("killed")
            stage.monitor.core_has_failed(restarting=True)
            clock.now += 1
            assert summary.line() == (
                "Running 0, waiting 2, ended 0; prefill 0 tokens (0/s), decode 0 (0/s); KV cache "
                "0.0%; open: 1 in fetch (the oldest, old, came 11 s ago), 1 in queue; "
                "the engine is restarting"
            )
    stage.monitor.core_is_ready()
    clock.now += 1
    assert summary.line().endswith(
        "ended 2; prefill 0 tokens (0/s), decode 0 (0/s); KV cache 0.0%; now idle"
    )
    assert summary.line() is None


async def test_both_kinds_of_line_can_be_turned_off(caplog, monkeypatch):
    caplog.set_level(logging.INFO, ACTIVITY_LOGGER)
    monkeypatch.setattr("vergence.frontend.telemetry.monitor.SUMMARY_EVERY_S", 0.001)
    for option, kept in [("disable_log_stats", "Request"), ("disable_log_requests", "Running")]:
        caplog.clear()
        monitor = Monitor(EngineConfig(**{option: True}))
        monitor.start(Limits(max_model_len=9, kv_blocks=1, step_sequences=1, step_tokens=9))
        with monitor.serving():
            for _ in range(5):
                await asyncio.sleep(0.002)
        await monitor.close()
        assert {message.split()[0] for message in caplog.messages} == {kept}


def test_a_histogram_equals_the_clients_own():
    ours, theirs = (
        Histogram(SECONDS),
        prometheus_client.Histogram("h", "", buckets=SECONDS, registry=None),
    )
    for value in [0, *SECONDS, *(bound * 1.001 for bound in SECONDS)]:
        ours.observe(value)
        theirs.observe(value)
    samples = theirs.collect()[0].samples
    assert ours.buckets() == [
        (float(s.labels["le"]), s.value) for s in samples if s.name == "h_bucket"
    ]
    assert [ours.sum] == pytest.approx([s.value for s in samples if s.name == "h_sum"])

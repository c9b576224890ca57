"""Fault recovery on real processes: kills, stalls, crashes, disconnects and shutdown."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest

from support.faults.sitecustomize import GIVES_NAN, RAISES, RUNS_OUT_OF_MEMORY
from support.photos import ask, noise
from support.rig import thread_server
from support.serving import CHAT, has_exited, http, is_at_rest, sdk, wait_for, with_faults
from vergence.bench.client import Client
from vergence.bench.endurance.image_host import ImageHost
from vergence.bench.endurance.neighbours import Neighbours
from vergence.bench.endurance.soak import SoakOptions, soak
from vergence.bench.server import HOST, LocalServer
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.specs import read_spec


def request(number=0, **fields):
    messages = ask("What is this?", noise(number))
    return {"messages": messages, "max_tokens": 60, "ignore_eos": True, "seed": number} | fields


def answer(web, body):
    """The reply's text, or its error object."""
    reply = web.post(CHAT, json=body).json()
    return reply.get("error") or reply["choices"][0]["message"]["content"]


def content(line):
    """The content delta in one line of a server-sent event stream."""
    if not line.startswith("data: {"):
        return ""
    return json.loads(line.removeprefix("data: "))["choices"][0]["delta"]["content"]


def restarts(web):
    return web.get("/health").json()["restarts"]


def raw_post(server, body, length=None):
    """Sends a request on a plain socket and returns it, so that the test decides when to read."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize(
    ("victim", "fault"),
    [
        pytest.param("worker 0", signal.SIGKILL, id="killed worker"),
        pytest.param("core", signal.SIGKILL, id="killed core", marks=pytest.mark.slow),
        pytest.param("worker 0", signal.SIGSTOP, id="frozen worker"),
        pytest.param("core", signal.SIGSTOP, id="frozen core", marks=pytest.mark.slow),
    ],
)
def test_a_stream_resumes_with_no_token_lost_or_repeated(server, web, set_fault, victim, fault):
    body = request(presence_penalty=0.5, top_k=40)
    expected, before, old = answer(web, body), restarts(web), server.processes()
    logged = len(server.log)
    set_fault("step-delay", 0.02)
    with web.stream("POST", CHAT, json=body | {"stream": True}) as response:
        lines, text = response.iter_lines(), ""
        while len(text) < 8:
            text += content(next(lines))
        old[victim].send_signal(fault)
        wait_for(lambda: server.status("/health") == 503)
        set_fault("step-delay", 0)
        assert server.status("/live") == 200
        with ThreadPoolExecutor(1) as pool:
            latecomer = pool.submit(answer, web, body)
            rest = list(lines)
    assert text + "".join(map(content, rest)) == expected == latecomer.result()
    assert rest[-2] == "data: [DONE]"
    assert fault == signal.SIGKILL or ": keep-alive" in rest
    assert restarts(web) == before + 1
    assert re.search(r" [12] open request\(s\) will resume", server.log[logged:])
    assert all(map(has_exited, [old["core"], old["worker 0"]]))


@pytest.mark.slow
def test_the_streams_of_the_other_apis_resume_too(server, web, client, set_fault):
    body = request(messages=[{"role": "user", "content": "Hi"}])
    expected, before = answer(web, body), restarts(web)
    messages, tokens = body.pop("messages"), body.pop("max_tokens")
    settings = {"model": "tiny", "extra_body": body}
    set_fault("step-delay", 0.02)
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as claude,
        claude.messages.stream(messages=messages, max_tokens=tokens, **settings) as first,
        client.responses.stream(input=messages, max_output_tokens=tokens, **settings) as second,
    ):
        deltas = (event.delta for event in second if event.type == "response.output_text.delta")
        streams = [first.text_stream, deltas]
        texts = [next(stream) for stream in streams]
        server.processes()["worker 0"].kill()
        set_fault("step-delay", 0)
        assert [a + "".join(b) for a, b in zip(texts, streams, strict=True)] == [expected] * 2
    assert restarts(web) == before + 1


@pytest.mark.slow
def test_a_frozen_worker_is_detected_while_idle(server, web):
    before, logged = restarts(web), len(server.log)
    server.processes()["worker 0"].suspend()
    wait_for(lambda: web.get("/health").json().get("restarts") == before + 1)
    assert "made no progress for 4 s" in server.log[logged:]


@pytest.mark.slow
def test_a_long_step_that_reports_progress_is_not_a_stall(web, set_fault):
    before, began = restarts(web), time.monotonic()
    set_fault("layer-delay", 2.6)  # two layers take longer than the stall timeout
    assert isinstance(answer(web, {"messages": ask("Slowly now"), "max_tokens": 1}), str)
    assert time.monotonic() - began >= 2 * 2.6, "the delay was not injected"
    assert restarts(web) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "cause"), [(RAISES, "an injected fault"), (RUNS_OUT_OF_MEMORY, "MemoryError")]
)
def test_a_request_that_crashes_the_engine_fails_alone(server, web, set_fault, seed, cause):
    bodies = [request(number) for number in range(3)]
    expected = [answer(web, body) for body in bodies]
    set_fault("step-delay", 0.02)
    with ThreadPoolExecutor(4) as pool:
        first, poison, *others = pool.map(
            lambda body: answer(web, body), [bodies[0], request(seed=seed), *bodies[1:]]
        )
    assert [first, *others] == expected
    assert poison["code"] == "engine_crashed"
    assert cause in poison["message"]
    server.wait_until_ready()


def test_non_finite_logits_fail_one_request_and_leave_nothing_cached(client, web):
    before, body = restarts(web), request(77)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(answer, web, request(1))
        stream = client.chat.completions.create(
            model="tiny", messages=body["messages"], seed=GIVES_NAN, stream=True
        )
        with pytest.raises(openai.APIError, match="not finite"):
            list(stream)
    assert neighbour.result() == answer(web, request(1))
    assert web.post(CHAT, json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert restarts(web) == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_request(server, web, set_fault, stream):
    set_fault("step-delay", 0.1)  # so that the answer would take minutes
    with raw_post(server, request(max_tokens=3000, stream=stream)):
        wait_for(lambda: web.get("/health").json()["used_kv_blocks"] > 0)
    wait_for(lambda: is_at_rest(web))


def test_hundreds_of_disconnects_leak_nothing(server, web):
    logged, files = len(server.log), server.processes()["frontend"].num_fds()
    for number in range(300):
        body = request(1000 + number, max_tokens=3000, stream=number % 2 == 0)
        with raw_post(server, body, length=10**6 if number % 10 == 1 else None) as connection:
            if number % 4 == 0:
                connection.recv(1)
    wait_for(lambda: is_at_rest(web))
    assert isinstance(answer(web, request()), str)
    assert "Traceback" not in server.log[logged:]
    wait_for(lambda: server.processes()["frontend"].num_fds() <= files + 12)
    wait_for(lambda: not re.search(r"num_requests_open\{.*\} [1-9]", web.get("/metrics").text))
    wait_for(lambda: server.log[logged:].count(" Request ") >= 301)
    ids = re.findall(r" Request (req_\w+) ", server.log[logged:])
    assert len(ids) == len(set(ids))


def test_a_full_queue_answers_429(server, web, set_fault):
    set_fault("step-delay", 0.1)
    with ExitStack() as connections:
        for _ in range(40):
            connections.enter_context(raw_post(server, request(max_tokens=3000)))
        wait_for(lambda: web.get("/health").json()["open_requests"] == 40)
        response = web.post(CHAT, json=request())
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "--max-queued-requests" in response.json()["error"]["message"]
    wait_for(lambda: is_at_rest(web))


def test_an_oversized_body_is_refused_from_its_header(server):
    with raw_post(server, {}, length=300 << 20) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.slow
def test_a_client_that_stops_reading_blocks_no_other(server, web):
    body = request(max_tokens=3000, n=2, logprobs=True, top_logprobs=20, stream=True)
    with raw_post(server, body):
        wait_for(lambda: web.get("/health").json()["used_kv_blocks"] > 0)
        assert isinstance(answer(web, request()), str)
        wait_for(lambda: web.get("/health").json()["used_kv_blocks"] == 0)
    wait_for(lambda: is_at_rest(web))


def test_a_request_that_outlasts_the_request_timeout_gets_504(tiny_llm):
    fields = {"max_tokens": 4000, "n": 32, "extra_body": {"ignore_eos": True}}
    with (
        thread_server(tiny_llm, "--request-timeout", "0.5") as server,
        sdk(server) as client,
        pytest.raises(openai.APIStatusError, match="--request-timeout") as timed_out,
    ):
        client.completions.create(model=tiny_llm, prompt="Hi", **fields)
    assert (timed_out.value.status_code, timed_out.value.code) == (504, "request_timeout")


def test_sigterm_lets_requests_finish_until_the_drain_timeout(tiny_llm, faults, set_fault):
    flags = ["--drain-timeout", "2"]
    with LocalServer(tiny_llm, *flags, env=with_faults(faults)) as server, sdk(server) as client:

        def start(max_tokens):
            fields = {"max_tokens": max_tokens, "stream": True, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model=tiny_llm, prompt="Hi", **fields)

        set_fault("step-delay", 0.1)  # so that both requests are open when the signal comes
        children, short, long = server.processes().values(), start(20), start(4000)
        server.process.terminate()
        wait_for(lambda: server.status("/health") == 503)
        set_fault("step-delay", 0.005)  # only the short one can finish in time
        with pytest.raises(openai.APIStatusError, match="shutting down"):
            start(1)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shut down"):
            list(long)
        assert server.process.wait(60) == 0
        wait_for(lambda: all(map(has_exited, children)))


@pytest.mark.slow
def test_a_crash_loop_ends_the_server_with_the_cause(tiny_llm, faults, set_fault):
    with LocalServer(tiny_llm, env=with_faults(faults)) as server, http(server) as web:
        set_fault("broken")
        server.processes()["worker 0"].kill()
        assert answer(web, {"messages": ask("Hi")})["code"] == "engine_unavailable"
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith("vergence: The engine failed 6 times")
        assert "worker 0 died: Abort" in server.log.splitlines()[-1]


def test_children_exit_when_the_frontend_is_killed(tiny_vlm, faults, tmp_path):
    environment = with_faults(faults) | {"TMPDIR": str(tmp_path)}
    with LocalServer(tiny_vlm, env=environment) as server, http(server) as web:
        answer(web, request())
        processes = server.processes()
        processes["worker 0"].suspend()
        wait_for(lambda: processes["worker 0"].status() == "stopped")
        server.process.kill()
        wait_for(lambda: all(map(has_exited, processes.values())))
    assert list(tmp_path.glob("vergence-*")) == []


@pytest.mark.slow
def test_a_short_soak(tiny_vlm, capsys):
    options = SoakOptions(
        duration_s=15,
        requests=10_000,
        clients=8,
        kill_every_s=4,
        hang_after_s=120,
        seed=0,
        neighbour_every_s=0.1,
    )
    assert soak(tiny_vlm, ["--kv-cache-gb", "0.0002", "--encoder-cache-gb", "0.0001"], options)
    report = capsys.readouterr().out
    assert all(text in report for text in (" kills", " hostile neighbours", "longest pause"))


@pytest.mark.slow
async def test_every_neighbour_of_the_soak_is_served(tiny_vlm, monkeypatch):
    """How many of them a short soak reaches depends on the host's speed."""
    monkeypatch.setattr("vergence.bench.endurance.neighbours.LINGER_S", 0.5)
    vocab_size = read_spec(Checkpoint.open(tiny_vlm)).decoder.vocab_size
    with LocalServer(tiny_vlm, "--allowed-media-domains", HOST) as server:
        async with Client(server.base_url, 120) as client, ImageHost() as images:
            context = (await client.models())[0]["max_model_len"]
            neighbours = Neighbours(client, server.port, context, vocab_size, images)
            for name, neighbour in neighbours.by_name.items():
                assert not any(reply.failure for reply in await neighbour()), name
        assert "Traceback" not in server.log

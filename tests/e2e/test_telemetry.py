"""The metrics and the log of real processes, against what their clients saw."""

import asyncio
import json
import logging
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from support.faults.sitecustomize import GIVES_NAN
from support.photos import ask, encoded, noise
from support.serving import CHAT, eventually, http, wait_for, with_faults
from vergence.bench.server import LocalServer
from vergence.engine.logs import ACTIVITY_LOGGER
from vergence.frontend import AsyncEngine, EngineUnavailable, RequestTimeout, SamplingParams
from vergence.frontend.telemetry import log_lines, monitor

SECRET = "xylophone"  # in every prompt and URL
KV_TOKENS = 512
PHASES = ["fetch", "preprocess", "queue", "encode", "prefill", "decode"]
LINE = re.compile(
    r"(?P<outcome>.*): (?P<prompt>\d+) prompt tokens \((?P<cached>\d+) cached, (?P<image>\d+) "
    r"image\), (?P<output>\d+) output.*?; (?P<total>\S+) s = "
    + r" \+ ".join(rf"{phase} (?P<{phase}>[\d.]+)" for phase in PHASES)
    + "(?P<rest>.*)"
)


def parse(text, model="tiny"):
    """Each value but the buckets, by name and then any label of its own."""
    values = Counter()
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("vergence:") and "le" not in labels:
                assert labels.pop("model_name") == model
                values[" ".join([name.removeprefix("vergence:"), *labels.values()])] = value
    return values


def scrape(web):
    return parse(web.get("/metrics").raise_for_status().text)


@pytest.fixture(scope="module")
def server(tiny_vlm, faults):
    flags = ["--dtype", "float32", "--served-model-name", "tiny", "alias", "--api-key", "key"]
    flags += ["--allowed-media-domains", "127.0.0.1", "--kv-cache-gb", str(KV_TOKENS / 2**21)]
    starting = LocalServer(tiny_vlm, *flags, env=with_faults(faults))
    wait_for(lambda: starting.status("/live") == 200)
    with http(starting) as web:
        starting.while_loading = web.get("/metrics", headers={"authorization": "Bearer key"})
    with starting as running:
        yield running
        assert SECRET not in running.log
        assert "Traceback" not in running.log


@pytest.fixture
def web(server):
    with http(server) as opened:
        opened.headers["authorization"] = "Bearer key"
        yield opened


@pytest.fixture
def growth(web):
    """How much each metric has grown since the test began."""
    before = scrape(web)
    return lambda: {name: value - before[name] for name, value in scrape(web).items()}


def body(question, *images, **fields):
    messages = ask(f"{question} {SECRET}", *images)
    return {"messages": messages, "max_tokens": 8, "ignore_eos": True, "seed": 1} | fields


def from_url(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def logged(server, response):
    """The fields of the request's one line, whose phases add up."""
    start = (
        f" Request {response if isinstance(response, str) else response.headers['x-request-id']} "
    )
    wait_for(lambda: start in server.log)
    (line,) = [line for line in server.log.splitlines() if start in line]
    fields = LINE.fullmatch(line.partition(start)[2]).groupdict()
    fields |= {name: float(fields[name]) for name in fields.keys() - {"outcome", "rest"}}
    assert sum(fields[phase] for phase in PHASES) == pytest.approx(fields["total"])
    return fields


def assert_has(values, expected):
    assert {name: values[name] for name in expected} == expected


def test_start_up_tells_its_stages_and_then_the_facts(server):
    phrases = ["] Checking", "] Starting the workers", "] The model is loaded", "Device: "]
    phrases += ["precision: float32", "kernels: ", "Memory: ", f"Context length: {KV_TOKENS}"]
    places = [server.log.index(phrase) for phrase in [*phrases, f"Ready at {server.url}"]]
    assert places == sorted(places)


def test_metrics_answer_while_loading_and_need_the_key(server, web):
    assert server.while_loading.headers["content-type"].startswith("text/plain; version=0.0.4")
    early = parse(server.while_loading.text)
    assert "engine_up" in early and not any(early.values())
    assert scrape(web)["engine_up"] == 1
    assert server.status("/metrics") == 401


def test_names_and_types_are_vllms(web):
    kinds = {
        "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
        "counter": """prefix_cache_queries_total prefix_cache_hits_total prompt_tokens_total
            generation_tokens_total num_preemptions_total request_success_total
            spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
            encoder_cache_queries_total encoder_cache_hits_total engine_restarts_total""",
        "histogram": """time_to_first_token_seconds inter_token_latency_seconds
            request_time_per_output_token_seconds e2e_request_latency_seconds
            request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
            request_inference_time_seconds request_prompt_tokens request_generation_tokens
            iteration_tokens_total request_params_n request_params_max_tokens vision_batch_size""",
    }
    text = web.get("/metrics").text
    for kind, names in kinds.items():
        for name in names.split():
            assert f"# TYPE vergence:{name} {kind}\n" in text
    assert 'vergence:request_success_total{finished_reason="stop",model_name="tiny"}' in text


def test_counts_equal_what_clients_saw(server, web, growth):
    image = noise(101)
    tokens = web.post("/tokenize", json=body("Count", image))
    assert_has(
        logged(server, tokens),
        {"outcome": "finished (tokenize)", "prompt": tokens.json()["count"], "output": 0},
    )
    moved = body("Second", image)
    moved["messages"][0]["content"].reverse()
    bodies = [body("First", image), body("Follow-up", image), moved, body("Text", max_tokens=1)]
    bodies.append(body("Again " * 20, max_tokens=40, temperature=0, logit_bias={"50": 100}))
    replies = [web.post(CHAT, json=each) for each in bodies]
    usages = [reply.json()["usage"] for reply in replies]
    for reply, usage in zip(replies, usages, strict=True):
        line, details = logged(server, reply), usage["prompt_tokens_details"]
        assert_has(line, {"prompt": usage["prompt_tokens"], "output": usage["completion_tokens"]})
        assert_has(line, {"cached": details["cached_tokens"], "image": details["image_tokens"]})
        assert line["outcome"] == "finished (length)"
        assert (line["encode"] > 0) == (reply is replies[0])

    prompt = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    output, grown = 3 * 8 + 1 + 40, growth()
    accepted, tiles = grown["spec_decode_num_accepted_tokens_total"], 5
    assert cached > 0 and 0 < accepted <= grown["spec_decode_num_draft_tokens_total"]
    expected = {
        "prompt_tokens_total": prompt,
        "request_prompt_tokens_sum": prompt,
        "prefix_cache_queries_total": prompt,
        "prefix_cache_hits_total": cached,
        "prompt_tokens_cached_total": cached,
        "request_prefill_kv_computed_tokens_sum": prompt - cached,
        "generation_tokens_total": output,
        "request_generation_tokens_sum": output,
        "request_params_max_tokens_sum": output,
        "iteration_tokens_total_sum": prompt - cached + output - 5,
        "inter_token_latency_seconds_count": output - 5 - accepted,
        "request_success_total length": 5,
        "time_to_first_token_seconds_count": 5,
        "e2e_request_latency_seconds_count": 5,
        "request_time_per_output_token_seconds_count": 4,
        "vision_batch_size_sum": tiles,
        "encoder_cache_queries_total": tiles + grown["encoder_cache_hits_total"],
    }
    assert_has(grown, expected)
    assert tiles <= grown["encoder_cache_hits_total"] <= tiles + 1  # a block may end in a tile
    time_in = {name: grown[f"request_{name}_time_seconds_sum"] for name in [*PHASES, "inference"]}
    to_first = sum(time_in[name] for name in ("fetch", "preprocess", "queue", "prefill"))
    assert grown["time_to_first_token_seconds_sum"] == pytest.approx(to_first)
    assert grown["e2e_request_latency_seconds_sum"] == pytest.approx(to_first + time_in["decode"])
    assert time_in["inference"] == pytest.approx(time_in["prefill"] + time_in["decode"])


def test_many_answers_are_one_line(server, web, growth):
    choices = web.post(CHAT, json=body("Three", n=3, stop_token_ids=[9], logit_bias={"9": 100}))
    prompts = {"prompt": [SECRET, f"{SECRET}?"], "n": 2, "max_tokens": 4, "ignore_eos": True}
    listed = web.post("/v1/completions", json=prompts)
    for reply, outcome in [(choices, "finished (stop)"), (listed, "finished (length)")]:
        usage = reply.json()["usage"]
        expected = {"prompt": usage["prompt_tokens"], "output": usage["completion_tokens"]}
        assert_has(logged(server, reply), expected | {"outcome": outcome})
    expected = {
        "request_success_total stop": 3,
        "request_success_total length": 4,
        "request_params_n_sum": 7,
        "e2e_request_latency_seconds_count": 2,
        "prompt_tokens_total": sum(r.json()["usage"]["prompt_tokens"] for r in (choices, listed)),
    }
    assert_has(growth(), expected)


def test_each_error_is_one_line_and_one_count(server, web, growth):
    cases = [
        ({"content": "{" + SECRET}, "refused (invalid_value) in fetch"),
        ({"json": body("Hi", model=SECRET)}, "refused (model_not_found) in preprocess"),
        ({"json": body("Hi", top_p=7)}, "refused (invalid_value) in preprocess"),
        ({"json": body("Hi", SECRET.encode())}, "refused (invalid_image) in preprocess"),
        ({"json": body("Hi " * KV_TOKENS)}, "refused (context_length_exceeded) in preprocess"),
        ({"json": body("Hi", seed=GIVES_NAN)}, "failed (engine_crashed) in decode"),
    ]
    codes = Counter()
    for request, outcome in cases:
        reply = web.post(CHAT, **request)
        codes[f"request_failures_total {reply.json()['error']['code']}"] += 1
        assert logged(server, reply)["outcome"] == outcome
    expected = {"request_success_total error": 1, "e2e_request_latency_seconds_count": 0}
    assert_has(growth(), {**codes, **expected})


@pytest.mark.regression
def test_a_wrong_key_is_logged_and_counted(server, web, growth):
    reply = web.post(CHAT, json=body("Hi"), headers={"authorization": f"Bearer {SECRET}"})
    assert growth().get("request_failures_total invalid_api_key") == 1
    assert logged(server, reply)["outcome"].startswith("refused (invalid_api_key)")


@pytest.mark.regression
def test_every_refusal_is_logged_with_its_param(server, web, growth):
    assert logged(server, web.post(CHAT, json=body("Hi", top_p=7)))["rest"] == "; param top_p"
    assert logged(server, web.get(f"/v1/files?limit={SECRET}"))["rest"] == "; param limit"
    assert logged(server, web.get(f"/v1/{SECRET}"))["outcome"].startswith("refused (unknown_url)")
    counted = {"request_failures_total invalid_value": 2, "request_failures_total unknown_url": 1}
    assert_has(growth(), counted)


def test_a_clients_id_is_logged_only_if_it_is_one_word(server, web):
    web.post(CHAT, json=body("Hi"), headers={"x-request-id": "mine-%s-{0}"})
    assert logged(server, "mine-%s-{0}")["output"] == 8
    reply = web.post(CHAT, json=body("Hi"), headers={"x-request-id": f"a finished: {SECRET}"})
    assert logged(server, reply)["output"] == 8


@contextmanager
def image_host():
    """Answers only when the test does so."""
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.settimeout(60)
        yield host, f"http://127.0.0.1:{host.getsockname()[1]}/{SECRET}.png"


@pytest.mark.parametrize(
    ("status", "outcome"), [(200, "finished"), (404, "refused (image_fetch_failed) in fetch")]
)
def test_a_slow_host_shows_as_fetch(server, web, status, outcome):
    with image_host() as (host, url), ThreadPoolExecutor(1) as pool:
        reply = pool.submit(web.post, CHAT, json=from_url(url))
        with host.accept()[0] as connection:
            connection.recv(1 << 16)
            assert_has(scrape(web), {"num_requests_open fetch": 1, "num_requests_waiting": 0})
            time.sleep(0.2)
            data = encoded(noise(102))
            head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
        line = logged(server, reply.result())
    assert line["outcome"].startswith(outcome) and line["fetch"] >= 0.2


def test_a_client_that_leaves(server, web, growth, set_fault):
    set_fault("step-delay", 0.02)
    with web.stream("POST", CHAT, json=body("Go on", max_tokens=400, stream=True)) as reply:
        wait_for(lambda: scrape(web)["num_requests_open decode"] == 1)
        now = scrape(web)
        assert (now["num_requests_running"], now["num_requests_waiting"]) == (1, 0)
        assert (now["kv_cache_usage_perc"] * KV_TOKENS / 16) in range(1, KV_TOKENS // 16)
    line = logged(server, reply)
    assert line["outcome"] == "cancelled in decode"
    assert_has(
        growth(), {"request_success_total abort": 1, "generation_tokens_total": line["output"]}
    )
    wait_for(lambda: scrape(web)["kv_cache_usage_perc"] == 0)


def test_preemption_counts_nothing_twice(server, web, growth):
    reply = web.post(CHAT, json=body("Long", n=2, max_tokens=300))
    line, grown = logged(server, reply), growth()
    assert line["rest"] == f"; resumed {grown['num_preemptions_total']:.0f} time(s)"
    prompt = reply.json()["usage"]["prompt_tokens"]
    assert_has(grown, {"prompt_tokens_total": prompt, "generation_tokens_total": 600})
    assert grown["batch_size_sum"] > grown["batch_size_count"]


def test_a_restart_loses_no_count_and_doubles_none(server, web, set_fault):
    set_fault("step-delay", 0.02)
    first = scrape(web)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(web.post, CHAT, json=body("Survive", noise(103), max_tokens=60))
        wait_for(lambda: scrape(web)["num_requests_open decode"] == 1)
        before = scrape(web)
        server.processes()["worker 0"].kill()
        wait_for(lambda: scrape(web)["engine_up"] == 0)
        during = scrape(web)
    line, after = logged(server, reply.result()), scrape(web)
    expected = {"num_requests_running": 0, "num_requests_waiting": 1, "kv_cache_usage_perc": 0}
    assert_has(during, expected | {"num_requests_open queue": 1})
    for name in filter(re.compile("_total|_count|_sum").search, before):
        assert before[name] <= during[name] <= after[name], name
    assert_has(line, {"outcome": "finished (length)", "output": 60, "rest": "; resumed 1 time(s)"})
    expected = {
        "engine_restarts_total": 1,
        "prompt_tokens_total": line["prompt"],
        "prefix_cache_queries_total": line["prompt"],
        "generation_tokens_total": 60,
        "time_to_first_token_seconds_count": 1,
        "vision_batch_size_sum": 2 * 5,  # that work was truly done twice
    }
    assert_has({name: after[name] - first[name] for name in after}, expected)


@pytest.mark.slow
async def test_the_periodic_line_goes_on_in_a_stall(tiny_llm, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "SUMMARY_EVERY_S", 0.05)
    monkeypatch.setattr(log_lines, "LONG_S", 1)
    caplog.set_level(logging.INFO, ACTIVITY_LOGGER)
    others, bystander = psutil.Process().children(recursive=True), AsyncEngine("another")
    params = SamplingParams(max_tokens=4, ignore_eos=True)

    def said(start):
        return [message for message in caplog.messages if message.startswith(start)]

    async with AsyncEngine(tiny_llm, dtype="float32", request_timeout=3) as engine:
        await asyncio.sleep(0.2)
        assert not said("Running")
        async for delta in engine.generate(SECRET, params):
            if delta.finish_reason:
                break
        await eventually(lambda: "now idle" in caplog.messages[-1])
        count = len(said("Running"))
        await asyncio.sleep(0.2)
        assert len(said("Running")) == count
        decoded = [int(re.search(r"decode (\d+) \(", line)[1]) for line in said("Running")]
        assert sum(decoded) == 4 and "batch 1.0" in caplog.text

        ours = set(psutil.Process().children(recursive=True)) - set(others)
        (core,) = [each for each in ours if "vergence: core" in " ".join(each.cmdline())]
        core.suspend()
        with pytest.raises(RequestTimeout):
            await anext(engine.generate(SECRET, params))
        stuck = said("Request")[-1].split()[1]
        assert re.search(
            rf"Running 0, waiting 1, .* 1 in queue \(the oldest, {stuck}, came \d+ s ago\); "
            r"no step has finished for \d+ s",
            caplog.text,
        )
    with pytest.raises(EngineUnavailable):
        await anext(engine.generate(SECRET, params))

    outcomes = [line.split(" ", 2)[2].partition(":")[0] for line in said("Request")]
    refused = "refused (engine_unavailable) in preprocess"
    assert outcomes == ["finished (length)", "timed out in queue", refused]
    assert SECRET not in caplog.text
    for each, tokens in [(engine, 4), (bystander, 0)]:
        text = generate_latest(each.monitor.metrics.registry).decode()
        assert parse(text, each.config.model)["generation_tokens_total"] == tokens


@pytest.mark.slow
def test_a_batch_is_not_buried_in_lines(tiny_llm, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"custom_id": 1, "body": body("Hi")}))
    command = [sys.executable, "-Pm", "vergence.frontend.cli", "batch", "in", "-o", "out"]
    command += ["--model", tiny_llm, "--dtype", "float32"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stderr
    assert "The model is loaded" in log and "1 answered" in log
    assert "Request " not in log

"""`vergence bench` against mocks of third-party servers."""

import socket
import sys

import pytest

from vergence.kernels import cpu

SOLO = ("--workload", "solo")


def test_a_plain_run_uses_only_openais_api_and_the_first_model(bench, mock):
    server = mock(tokens_per_chunk=4, key="secret")
    outcome = bench("--url", f"{server.url}/v1/", "--api-key", "secret", *SOLO)
    assert outcome.status == 0
    expected = {"answered": 4, "prompt_tokens": 400, "cached_tokens": 100, "output_tokens": 512}
    assert expected.items() <= outcome.summary.items()
    assert outcome.summary["tokens_per_chunk"] == 4
    assert outcome.report["format_version"] == 1
    assert {body["model"] for body in server.bodies} == {"a"}
    assert "Inter-token p99" in outcome.out
    assert "count as a pause" in outcome.out
    assert "secret" not in outcome.out + outcome.err + str(outcome.report)


def test_each_failure_is_counted_by_kind_and_fails_the_command(bench, mock):
    topics = ["rivers", "bees", "trains", "comets", "chess", "bread", "whales"]
    faults = ["busy", "proxy", "stall", "reset", "garbage", "event", "cut"]
    server = mock(faults=dict(zip(topics, faults, strict=True)))
    outcome = bench("--url", server.url, "--workload", "many", "--timeout", 3)
    assert outcome.status == 1
    assert (outcome.summary["answered"], outcome.summary["hung"]) == (9, 1)
    kinds = ["HTTP 429 server_overloaded", "HTTP 502", "connection", "malformed", "cut off"]
    assert outcome.summary["errors"] == dict.fromkeys([*kinds, "error event engine_crashed"], 1)
    assert outcome.summary["output_tokens"] == 9 * 128
    assert "hung, first on request 6: No end in 3 s (128 chunks)" in outcome.out
    assert "first on request 1: Full <b>[/x] [2J" in outcome.out


def test_an_open_loop_has_no_connection_limit(bench, mock):
    server = mock(wait_for_essays=300, max_output_tokens=1)
    outcome = bench("--url", server.url, *SOLO, "--rate", 1000, "--requests", 300, "--timeout", 60)
    assert (outcome.summary["answered"], outcome.summary["most_in_flight"]) == (300, 300)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"refuses": ["ignore_eos"]}, "refuses ignore_eos"),
        ({"refuses": ["ignore_eos", "stream_options"]}, "refuses stream_options"),
        (
            {"max_output_tokens": 20},
            "4 of 4 answers ended before max_tokens: the server ignores ignore_",
        ),
        ({"sends_usage": False}, "4 of 4 answers came with no usage"),
        ({"cached_tokens": 96}, "should be new, yet came from the cache"),
    ],
)
def test_a_servers_quirks_are_noted(bench, mock, settings, said):
    outcome = bench("--url", mock(**settings).url, *SOLO)
    assert (outcome.status, outcome.summary["answered"]) == (0, 4)
    assert said in outcome.out
    assert "count as a pause" not in outcome.out  # each token had its chunk


def test_extra_body_adds_and_removes_fields(bench, mock):
    server = mock(refuses=["max_tokens"])
    refused = bench("--url", server.url, *SOLO)
    assert (refused.status, refused.report) == (1, None)
    assert "No ['max_tokens']" in refused.err
    extra = '{"max_tokens": null, "max_completion_tokens": 5}'
    assert bench("--url", server.url, *SOLO, "--extra-body", extra).summary["output_tokens"] == 20


def test_a_text_server_skips_only_the_image_workloads_that_were_not_asked_for(bench, mock):
    server = mock(takes_images=False, max_output_tokens=2)
    outcome = bench("--url", server.url)
    assert [run["workload"] for run in outcome.report["runs"]] == ["solo", "many"]
    assert "so it runs only text" in outcome.out
    assert "failed a request with an image" in bench("--url", server.url, "--workload", "photo").err


def test_servers_get_the_same_bodies_and_no_run_repeats_one(bench, mock):
    first, second = mock(), mock()
    for _ in range(2):
        outcome = bench(
            *("--url", first.url, second.url, "--workload", "solo", "photo"),
            *("--concurrency", 1, 2, "--requests", 2),
        )
        assert outcome.status == 0
        assert "The servers did equal work." in outcome.out
    sent = sorted(map(str, first.measured))
    assert sent == sorted(map(str, second.measured))
    assert len(set(sent)) == len(sent) == 16


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"prompt_tokens": 101}, "differ in prompt tokens on 16 of 16 requests (1600 and 1616)"),
        (
            {"max_output_tokens": 100},
            "differ in output tokens on 16 of 16 requests (2048 and 1600)",
        ),
        ({"sends_usage": False}, "did not both count their output tokens"),
        ({"faults": {"bees": "busy"}}, "answered different requests (16 and 15)"),
    ],
)
def test_unequal_work_is_reported_and_fails_the_command(bench, mock, settings, problem):
    urls = mock(tokens_per_chunk=32).url, mock(tokens_per_chunk=32, **settings).url
    outcome = bench("--url", *urls, "--label", "A", "B", "--workload", "many")
    assert outcome.status == 1
    assert f"UNEQUAL WORK in many, 16 clients: A and B {problem}." in outcome.out
    assert any(problem in line for line in outcome.report["unequal_work"])


def test_a_sweep_shows_the_figure_that_misses_its_goal(bench, mock):
    server = mock(max_output_tokens=2, faults={"essay": "pause"})
    sweep = ("--sweep", "--rate", 800, "--duration", 0.01, "--goal", "pause=0.001")
    assert "Longest" in bench("--url", server.url, *SOLO, *sweep).out


def test_a_sweep_says_when_no_rate_can_pass(bench, mock):
    server = mock(faults={"essay": "busy"})
    outcome = bench(
        "--url",
        server.url,
        *SOLO,
        "--sweep",
        "--rate",
        800,
        "--duration",
        0.01,
        "--goal",
        "total=9",
    )
    assert outcome.status == 1
    assert "no rate keeps 90% of requests within the goals" in outcome.out
    assert outcome.report["sweeps"][0]["bracket"]["highest_passed"] is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--workload solo", "Check --url and --api-key"),
        ("--workload solo --model a", "Give its key with --api-key"),
        ("--workload sollo", "neither a file, a folder nor a workload (photo,"),
        ("--sweep", "needs a goal"),
        ("--rate 1 --concurrency 2", "excludes"),
        ("--rate nan", "not a number"),
        ("--rate 100000", "may have 100,000 requests"),
        ("--concurrency 0", "not a whole number"),
        ("--duration 5", "needs --rate"),
        ("--workload photo --prompt Why?", "the question on a folder"),
        ("--verbatim", "for your own files"),
        ("--goal ttft=1", "first-token, inter-token"),
        ("--goal total=500ms", "NAME=SECONDS"),
        ("--rounds 3", "vergence bench compare: unknown flag --url"),
        ("--extra-body [1]", "not a JSON object"),
        ("--model a b", "one for each URL"),
        ("--html /no/such/folder/a.html", "cannot write"),
        ("--url 127.0.0.1", "not a server's URL"),
        ("--url http://me:word@127.0.0.1", "--api-key instead"),
        ("--url URL", "a name of its own"),
        ("--concurency 2", "try --concurrency"),
        ("-- --dtype float32", "Drop them or --url"),
    ],
)
def test_bad_input_is_refused_before_any_run(bench, mock, words, message):
    server = mock(key="secret")
    outcome = bench("--url", server.url, *words.replace("URL", server.url).split())
    assert outcome.status != 0
    assert message in outcome.err
    assert not server.bodies


def test_a_server_that_is_down_or_silent_is_an_error(bench):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        assert "does not answer: Cannot connect" in bench("--url", url, *SOLO).err
        own.listen()
        assert "does not answer: timed out" in bench("--url", url, *SOLO, "--timeout", 0.1).err


def test_only_photos_and_plots_need_the_extra(bench, mock, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "skimage", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    server = mock()
    for words in ([], [*SOLO, "--html", tmp_path / "page.html"]):
        assert "Install the `bench` extra" in bench("--url", server.url, *words).err
    for words in ([], ["accuracy"]):
        assert "Install the `bench` extra" in bench(*words, save=None).err
    assert not server.bodies
    (tmp_path / "own.jsonl").write_text('{"prompt": "Hi"}')
    own = ("--workload", "screenshot", tmp_path / "own.jsonl", "--requests", 1)
    assert bench("--url", server.url, *own).status == 0


@pytest.mark.parametrize("name", ["accuracy", "kernels"])
def test_the_kernels_are_not_measured_where_they_were_not_compiled(bench, monkeypatch, name):
    def unavailable():
        raise cpu.LibraryUnavailableError("not compiled")

    monkeypatch.setattr(cpu, "supported_isas", unavailable)
    outcome = bench(name, save=None)
    assert (outcome.status, outcome.out) == (1, "")
    assert "Install a C compiler" in outcome.err


def test_a_benchmark_refuses_a_model_or_flags_that_it_cannot_use(bench, tiny_llm):
    assert "is not a SmolVLM" in bench("accuracy", "--model", tiny_llm, save=None).err
    assert "--no-baseline" in bench("--model", tiny_llm, "--only", "solo", save=None).err
    assert "are only for compare" in bench("overhead", "--", "--enforce-eager", save=None).err
    assert "is not a number from" in bench("soak", "--kill-every", -1, save=None).err


def test_the_help_lists_every_benchmark(bench):
    listed = {line.split()[0] for line in bench("--help").out.splitlines() if line.strip()}
    assert listed >= {"compare", "load", "report", "soak", "overhead", "screenshot", "--url"}
    assert "unknown benchmark sok" in bench("sok").err

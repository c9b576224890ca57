"""Peers are real processes here, but stand in for the engines."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.serving import wait_for
from vergence.bench import processor
from vergence.bench.cache import built, cache_folder, is_built
from vergence.bench.models import real_size
from vergence.bench.peers.child import run_to_end
from vergence.bench.peers.drivers import run_transformers
from vergence.bench.peers.drivers.protocol import Batch
from vergence.bench.peers.drivers.write_w8a8 import write_w8a8
from vergence.bench.peers.lineup import BASELINE, PeerOptions
from vergence.bench.peers.panel import Panel, Work
from vergence.bench.peers.peer import DrivenPeer, LaunchedPeer
from vergence.bench.peers.report import peer_table, print_notes
from vergence.bench.speed.baseline import Baseline
from vergence.bench.speed.busy_loop import busy_loop
from vergence.bench.workloads import WORKLOADS, Inputs, untiled_warm_up
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.errors import VergenceError
from vergence.frontend.cli import main

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
SOLO = Work("solo", WORKLOADS["solo"].first_bodies(Inputs("a")), 100)
PHOTO = Work("photo", [untiled_warm_up(Inputs("a"))], 100)
MANY = Work("many", WORKLOADS["many"].first_bodies(Inputs("a"))[:2], 200)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("vergence.bench.cache.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="module")
def small_real_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-size")
    text = {"vocab_size": 2000, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64}
    vision["deepstack_visual_indexes"] = [0]
    real_size.save_real_size_model(folder, real_size.TEXT | text, real_size.VISION | vision)
    return folder


def stand_in(name, memory_bytes=0, timeout_s=30, **settings):
    return DrivenPeer(name, memory_bytes, timeout_s, STAND_IN, {}, settings)


def run(panel):
    with panel.running():
        for work in (SOLO, MANY, SOLO):
            panel.time(work)
    panel.finish()
    return {name: [work.row for work, _ in each] for name, each in panel.results.items()}


@pytest.mark.parametrize(
    ("fault", "rows", "problem"),
    [
        ("no model", 0, "bad did not start. It exited with status 1. FileNotFoundError: no such"),
        ("crash", 1, "bad failed in many. It exited with status 1. ValueError: no batches"),
        ("killed", 1, "bad failed in many. It was ended by signal 9, perhaps for lack of memory."),
        ("hang", 1, "bad failed in many. It gave no answer in 3 s."),
        ("long prompt", 2, "200 prompt and 256 output tokens, against 201 and 256 for bad."),
        ("short answer", 2, "200 prompt and 256 output tokens, against 200 and 255 for bad."),
    ],
)
def test_a_failing_peer_is_named_and_costs_the_others_nothing(fault, rows, problem, tmp_path):
    timeout_s = 3 if fault == "hang" else 30
    bad = stand_in("bad", 0, timeout_s, fault=fault, pids=str(tmp_path / "pids"))
    panel = Panel([bad, stand_in("good")], [SOLO.bodies])
    done = run(panel)
    assert (done["good"], done.get("bad", [])) == (["solo", "many", "solo"], ["solo"] * rows)
    (reported,) = panel.problems
    assert problem in reported
    assert reported.isprintable()
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    wait_for(lambda: not any(map(is_alive, pids)))


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("fault", "error"), [("crash", "no batches"), ("long prompt", "Unequal")])
def test_a_failing_baseline_ends_the_run(fault, error):
    with pytest.raises(VergenceError, match=error):
        run(Panel([stand_in(BASELINE, fault=fault)], []))


def test_a_peer_that_does_not_fit_gets_the_same_work_afterwards(capsys):
    large = stand_in("large", memory_bytes=1e18, seconds=2, fault="as baseline")
    panel = Panel([stand_in(BASELINE, seconds=5), large], [])
    assert run(panel)["large"] == ["solo", "many", "solo"]
    assert [timing.seconds for _, timing in panel.results["large"]] == [2, 5, 2]
    print_notes(panel, "a host", [])
    assert "for lack of memory: large." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "problem"),
    [("import time; time.sleep(60)", "not ready in 1 s"), ("exit('No GPU')", "status 1. No GPU")],
)
def test_a_server_that_never_listens_is_reported(code, problem):
    timeout_s = 1 if "sleep" in code else 30
    panel = Panel([LaunchedPeer("x", 0, timeout_s, [sys.executable, "-c", code], {}, "")], [])
    assert run(panel) == {}
    assert problem in panel.problems[0]


@pytest.fixture
def python(tmp_path, monkeypatch):
    """An interpreter that runs the stand-in whatever it is asked, on a large and recent host."""
    monkeypatch.setattr(processor, "_flags", lambda: {"avx2", "avx512_vnni", "avx512_bf16"})
    monkeypatch.setattr("vergence.bench.peers.panel.free_memory_bytes", lambda: 1e18)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {" ".join(STAND_IN)} "$@"\n')
    python.chmod(0o755)
    return str(python)


def test_each_peer_gets_its_model_once_and_the_limit(small_real_size, tmp_path, python):
    def prepare(isa, *names):
        options = PeerOptions(dict.fromkeys(names, python), isa=isa, bits=4)
        return Panel.prepare(Checkpoint.open(str(small_real_size)), options, False, [PHOTO.bodies])

    panel = prepare(None, "openvino")
    with panel.running():
        panel.time(PHOTO)
        panel.time(SOLO)
    assert {name: len(each) for name, each in panel.results.items()} == {
        "OpenVINO int4, f32": 2,
        "OpenVINO int4, bf16": 2,
        "OpenVINO int4, static encoder": 1,
    }
    limited = prepare("avx2", "openvino", "transformers")
    assert list(run(limited)) == ["OpenVINO int4, f32", "transformers"]
    assert {timing.settings for each in limited.results.values() for _, timing in each} == {"AVX2"}
    (exports,) = tmp_path.glob("cache/models/*-openvino-int4/exports")
    assert exports.read_text().count("--weight-format int4") == 1


def test_vllm_is_timed_over_http_and_stays_float_without_vnni(small_real_size, python):
    options = PeerOptions({"vllm": python}, isa="avx2")
    panel = Panel.prepare(Checkpoint.open(str(small_real_size)), options, False, [SOLO.bodies])
    assert (run(panel), panel.problems) == ({"vLLM": ["solo", "many", "solo"]}, [])
    assert panel.results["vLLM"][0][1].settings == "float32"


def test_missing_peers_are_left_out_and_nothing_is_installed(small_real_size, tmp_path):
    options = PeerOptions({"openvino": None, "vllm": None, "transformers": "/no/python"})
    panel = Panel.prepare(Checkpoint.open(str(small_real_size)), options, False, [])
    assert run(panel) == {}
    hints = ["--install-peers", "vllm=PYTHON", "Cannot run /no/python"]
    assert all(hint in problem for hint, problem in zip(hints, panel.problems, strict=True))
    assert not (tmp_path / "cache").exists()


def test_a_build_that_fails_or_hangs_is_not_kept():
    def build(command):
        return built("thing", lambda folder: run_to_end("Making", ["sh", "-c", command], 0.5))

    with pytest.raises(VergenceError, match=r"Making failed.*ERROR: no wheel"):
        build("echo ERROR: no wheel; echo bye; exit 1")
    with pytest.raises(VergenceError, match="Making did not end"):
        build("exec sleep 60")
    assert not is_built("thing")
    assert build("true") == build("false")


def test_the_cache_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert cache_folder() == Path("/somewhere/vergence/bench")


def test_the_ratio_is_to_each_rows_best_peer():
    peers = {"a": {"photo": 9, "solo": 50}, "b": {"photo": 6}, BASELINE: {"photo": 1, "many": 1}}
    units = {"photo": "s", "solo": "tok/s", "many": "tok/s"}
    table = peer_table(units, {"photo": 3, "solo": 40, "many": 7}, peers)
    assert [list(column.cells) for column in table.columns[1:]] == [
        ["3", "9", "6 *", "1", "2.00x"],
        ["40", "50 *", "", "", "0.80x"],
        ["7", "", "", "1", ""],
    ]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--peers llama", "llama is not one of"),
        ("--peers openvino=http://127.0.0.1:1", "not a URL"),
        ("--real-size --only crowd", "has only the rows"),
        ("page --isa avx512", "invalid choice"),
    ],
)
def test_bad_flags_are_refused(words, error, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *words.split()])
    assert error in capsys.readouterr().err


def test_a_limit_needs_the_instructions(monkeypatch):
    monkeypatch.setattr(processor, "_flags", lambda: {"asimd"})
    assert processor.describe_host(None).endswith("NEON")
    with pytest.raises(VergenceError, match="no AVX2"):
        processor.isa_environment("avx2")


def test_the_busy_loop_runs_only_within_its_block():
    before = set(psutil.Process().children())
    with busy_loop():
        (loop,) = set(psutil.Process().children()) - before
        wait_for(lambda: loop.cpu_times().user > 0.1)
    assert not loop.is_running()


def test_the_real_size_model_is_whole(small_real_size):
    models = transformers.AutoModelForImageTextToText
    _, loading = models.from_pretrained(small_real_size, output_loading_info=True)
    assert not any(loading.values())
    assert len(transformers.AutoTokenizer.from_pretrained(small_real_size)) == 2000
    baseline = Baseline(str(small_real_size))
    assert baseline.run([SOLO.bodies[0] | {"max_tokens": 1}])[1] < 35  # words are whole tokens
    assert baseline.run(PHOTO.bodies)[1] > 16 * 8


def test_transformers_takes_the_fastest_dtype_for_each_batch(small_real_size, monkeypatch):
    fastest = {1: torch.float16, 2: torch.float32}
    monkeypatch.setattr(run_transformers, "_probe", lambda dtype, rows, _: dtype != fastest[rows])
    engine = run_transformers.Transformers(str(small_real_size), True, beside_baseline=True)
    assert engine.run(Batch.of(MANY.bodies)) is None
    timing = engine.run(Batch.of([SOLO.bodies[0] | {"max_tokens": 3}]))
    assert (timing.output_tokens, timing.settings.split()[-1]) == (3, "float16")


def test_vllms_copy_has_the_same_weights_in_int8(small_real_size, tmp_path):
    write_w8a8(small_real_size, tmp_path)
    (file,) = small_real_size.glob("*.safetensors")
    floats, copy = load_file(file), load_file(tmp_path / file.name)
    rounded = [name for name in floats if copy[name].dtype == torch.int8]
    assert len(rounded) == 7 + 4
    for name in rounded:
        scale = copy[f"{name}_scale"]
        assert ((copy[name] * scale - floats[name]).abs() <= 0.501 * scale).all()
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())

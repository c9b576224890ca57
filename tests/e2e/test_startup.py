"""Start-up: a model or option that cannot be served is refused in one line that names the cause."""

import json
import shutil
import socket
import subprocess
import sys
from unittest.mock import AsyncMock

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.photos import ask, noise
from support.rig import run_command, thread_server
from support.serving import CHAT, http, wait_for
from vergence.bench.server import LocalServer
from vergence.engine.ipc.process import Child
from vergence.frontend.cli import main

NORM = "model.norm.weight"


@pytest.fixture
def refusal(capfd, caplog):
    """Runs `vergence serve` in this process, expects it to fail, and returns its last line."""

    def run(*words):
        assert run_command("serve", "--port", "0", *words) != 0
        stderr = capfd.readouterr().err
        assert "Traceback" not in stderr + caplog.text
        return stderr.splitlines()[-1]

    return run


def refusal_in_a_subprocess(*words):
    """The same on real processes, whose logs share the one stderr."""
    command = [sys.executable, "-m", "vergence.frontend.cli", "serve", "--port", "0", *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def copy_with_json_edit(folder, tmp_path, file, change):
    copy = shutil.copytree(folder, tmp_path / "model")
    content = json.loads((copy / file).read_text())
    (copy / file).write_text(json.dumps(content | change))
    return str(copy)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--max-model-length", "9"], "try --max-model-len"),
        (["--max-num-seqs", "0"], "max_num_seqs"),
        (["--max-model-len", "5000"], "Use --max-model-len 4096 or less"),
        (["--session-len", "4096", "--kv-cache-gb", "0.0005"], "Use --max-model-len 2096 or less"),
        (["--kv-cache-gb", "9000"], "more than the model leaves free"),
        (["--hf-overrides", '{"vocab_size": 2000000000}'], "does not fit in"),
        (["--hf-overrides", '{"architectures": ["Mamba"]}'], "neither a native family nor"),
    ],
)
def test_bad_options(refusal, tiny_llm, flags, phrase):
    assert phrase in refusal(tiny_llm, *flags)


def test_bad_folders(refusal, tmp_path):
    assert "is not a folder" in refusal(str(tmp_path / "missing"))
    assert "has no config.json" in refusal(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    assert "Cannot read" in refusal(str(tmp_path))


def test_a_list_flag_does_not_swallow_the_model(refusal, tiny_llm):
    assert "Put MODEL before the flags" in refusal("--api-key", "secret", tiny_llm)


def test_a_port_in_use(tiny_llm):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        assert "already in use" in refusal_in_a_subprocess(tiny_llm, "--port", port)


def copy_with_tensors(model, tmp_path, change):
    """A tensor that is None in `change` is removed."""
    folder = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(f"{model}/model.safetensors") | change
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"model.adapter.weight": torch.ones(2)}, "account for: model.adapter.weight"),
        ({NORM: torch.ones(3)}, "has the shape [3]"),
        ({NORM: torch.full([96], torch.nan)}, "not finite"),
    ],
)
def test_bad_weights(refusal, tiny_llm, tmp_path, change, phrase):
    assert phrase in refusal(copy_with_tensors(tiny_llm, tmp_path, change))


@pytest.mark.regression
def test_a_whole_file_is_preferred_to_a_stale_index(tiny_llm, tmp_path):
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    index = {"weight_map": {NORM: "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with thread_server(folder) as server, http(server) as web:
        assert web.post(CHAT, json={"messages": ask("Hi"), "max_tokens": 1}).status_code == 200


@pytest.mark.slow
@pytest.mark.regression
def test_weights_that_end_in_zeros_get_a_warning(tiny_llm, tmp_path):
    file = shutil.copytree(tiny_llm, tmp_path / "model") / "model.safetensors"
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with LocalServer(str(file.parent)) as server:
        assert f"{file} looks damaged" in server.log


def test_a_refusal_in_the_worker_process_reaches_the_user(tiny_llm, tmp_path):
    line = refusal_in_a_subprocess(copy_with_tensors(tiny_llm, tmp_path, {NORM: None}))
    assert f"lacks the tensor {NORM}" in line
    assert "did not start" not in line  # which is how a crash is reported


@pytest.mark.slow
def test_a_lowered_context_is_logged_and_can_be_filled(tiny_vlm, tmp_path):
    """The checkpoint also has truncation saved in its tokenizer, as some quantized ones do."""
    saved = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    folder = copy_with_json_edit(tiny_vlm, tmp_path, "tokenizer.json", {"truncation": saved})
    server = LocalServer(folder, "--kv-cache-gb", str(512 * 256 / 2**30))
    wait_for(lambda: server.status("/live") == 200)
    assert server.status("/health") == 503
    with server, http(server) as web:
        assert "Lowered --max-model-len from 4096 to 512" in server.log
        body = {"messages": ask("Both?", noise(1), noise(2)), "ignore_eos": True}
        usage = web.post(CHAT, json=body).json()["usage"]
    assert (usage["total_tokens"], usage["prompt_tokens_details"]["image_tokens"]) == (512, 2 * 94)


def test_dummy_weights_need_no_file(refusal, tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "m")
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors" in refusal(str(folder))
    with thread_server(folder, "--load-format", "dummy") as server, http(server) as web:
        body = {"messages": ask("What?", noise(1)), "max_tokens": 2, "ignore_eos": True}
        assert web.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 2


def test_plan_reads_no_weights(tiny_vlm, tmp_path, capsys):
    tensors = load_file(f"{tiny_vlm}/model.safetensors")
    folder = shutil.copytree(
        tiny_vlm, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert main(["plan", str(folder), "--dtype", "float32", "--memory-gb", "2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["weights_bytes"] == pytest.approx(sum(t.nbytes for t in tensors.values()), rel=0.02)
    assert plan["kv_bytes_per_token"] == 2 * 2 * 2 * 16 * 4
    assert plan["longest_context"] == 4096
    assert plan["tokens_per_image"]["640x480"] > 5 * 16
    assert main(["plan", "--trust-remote-code", "--backend", "turbomind", str(folder)]) == 0
    assert "longest context     4096" in capsys.readouterr().out


def test_too_many_replicas_are_refused_before_any_is_started(refusal, tiny_llm, monkeypatch):
    started = AsyncMock()
    monkeypatch.setattr(Child, "start", started)
    huge = '{"vocab_size": 2000000000}'
    assert "does not fit in" in refusal(str(tiny_llm), "-dp", "500", "--hf-overrides", huge)
    started.assert_not_called()

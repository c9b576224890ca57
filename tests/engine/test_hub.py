"""Models from the hub: which files are downloaded, and what the cache holds afterwards."""

import errno
import json
import logging
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, try_to_load_from_cache

from support.hub import NAME
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.frontend import AsyncEngine, StartupError
from vergence.frontend.cli import main
from vergence.frontend.startup import preflight, prepare
from vergence.frontend.telemetry.stages import Stages

SAFE, BIN = "model.safetensors", "pytorch_model.bin"


@pytest.fixture
def files(tiny_llm):
    return {path.name: path.read_bytes() for path in Path(tiny_llm).iterdir()}


def fetched():
    checkpoint = Checkpoint.open(NAME)
    checkpoint.fetch_weights()
    return checkpoint


def index(file, *shards):
    return {f"{file}.index.json": json.dumps({"weight_map": {s: s for s in shards}}).encode()}


def weights(*names):
    return {name: name.encode() for name in names}


def stale(*row):
    return pytest.param(*row, marks=pytest.mark.regression)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        stale(weights(SAFE, BIN) | index(SAFE, "absent"), [SAFE]),
        stale(weights(SAFE, "a") | index(SAFE, "a", "absent"), [SAFE]),
        stale(weights(BIN) | index(BIN, "absent"), [BIN]),
        (weights("a", "b", "unlisted", BIN) | index(SAFE, "a", "b"), ["a", "b"]),
        (weights(SAFE, "a") | index(BIN, "a"), [SAFE]),
        (weights("a") | index(BIN, "a"), ["a"]),
    ],
)
def test_only_the_preferred_weights_are_downloaded(hub, listed, expected):
    hub.push({"config.json": b"{}"} | listed)
    assert fetched().weight_files() == expected
    assert sorted(name for name in hub.downloaded if not name.endswith(".json")) == expected


@pytest.mark.regression
async def test_only_whole_weights_replace_the_cached_model(hub, files, monkeypatch):
    def cached_commit():
        """As other tools see it."""
        return Path(try_to_load_from_cache(NAME, SAFE) or "none/").parent.name

    first = hub.push(files)
    fetched()
    second = hub.push(files | {"README.md": b"An edit"})
    assert main(["plan", NAME, "--device", "cpu"]) == 0
    assert cached_commit() == first
    with pytest.raises(StartupError, match="--max-model-len"):
        await AsyncEngine(NAME, max_model_len=99999).start()
    assert cached_commit() == first
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert Path(fetched().folder).name == first
    fetched()
    assert cached_commit() == second


def test_only_a_start_replaces_the_cached_adapter(hub, tiny_llm, monkeypatch):
    def offline_weights():
        with monkeypatch.context() as offline:
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            return Path(preflight(config).spec.adapters[0].file).read_bytes()

    config = EngineConfig(model=tiny_llm, device="cpu", lora_modules=[NAME])
    settings, weights = {"adapter_config.json": b'{"r": 8}'}, "adapter_model.safetensors"
    hub.push(settings | {weights: b"first"})
    prepare(config, Stages())
    hub.push(settings | {weights: b"second"})
    preflight(config)
    assert offline_weights() == b"first"
    prepare(config, Stages())
    assert offline_weights() == b"second"


def test_the_cache_serves_while_the_hub_is_down(hub, files, caplog):
    commit = hub.push(files)
    fetched()
    hub.is_down = True
    assert fetched().commit == commit
    assert "Using the cached owner/name" in caplog.text


@pytest.mark.regression
@pytest.mark.usefixtures("in_process")
async def test_a_revision_pins_the_model(hub, files, caplog, capsys):
    def with_context(length):
        config = json.loads(files["config.json"]) | {"max_position_embeddings": length}
        return files | {"config.json": json.dumps(config).encode()}

    pinned = hub.push(with_context(128))
    hub.push(with_context(256), "v2")
    hub.push(files)
    assert main(["plan", NAME, "--revision", "v2", "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["max_model_len"] == 256
    with caplog.at_level(logging.INFO, "vergence"):
        async with AsyncEngine(NAME, revision=pinned) as engine:
            assert engine.limits.max_model_len == 128
    assert f"commit {pinned}" in caplog.text


def test_a_wrong_name_or_revision_is_named(hub, files, tiny_llm):
    hub.push(files)
    for name, revision, fix in [
        ("owner/other", None, "Check the name"),
        (NAME, "v9", "Check --revision"),
        (tiny_llm, "v9", "Leave out --revision"),
    ]:
        with pytest.raises(StartupError, match=fix):
            Checkpoint.open(name, revision)


@pytest.mark.regression
@pytest.mark.parametrize(
    ("cause", "phrases"),
    [
        ("gated", ["not in the authorized list", "Ask for access"]),
        ("offline", ["without HF_HUB_OFFLINE"]),
        ("full disk", ["No space left", "--download-dir"]),
    ],
)
def test_an_error_keeps_its_cause(hub, files, monkeypatch, capsys, cause, phrases):
    def fill_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.push(files)
    if cause == "gated":
        reason = "You are not in the authorized list."
        hub.refusal = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason}
    elif cause == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(file_download, "http_get", fill_disk)
    assert main(["plan", NAME]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert all(phrase in line for phrase in phrases), line
    assert "Check the name" not in line

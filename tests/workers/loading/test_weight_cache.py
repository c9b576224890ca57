"""The cache of packed weights gives the same model, or is not used."""

import errno
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from support.photos import ask, noise
from support.quantized_models import IDS
from support.quantized_writers import SCHEMES, copy_quantized, load_config, save_config
from support.reference import answer_of
from support.tiny_families import PUBLISHED
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.engine.specs.adapters import AdapterSpec, Scaling
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.kernels.cpu import CpuOps, packed_file, supported_isas
from vergence.kernels.cpu.packing import Packer
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8
from vergence.kernels.ops import PagedBatch
from vergence.workers.layers import StepInputs
from vergence.workers.loading import cache_folder, cache_key, weight_cache
from vergence.workers.loading.adapters import StoredLinear
from vergence.workers.loading.cache_folder import CacheFolder
from vergence.workers.models import load_network
from vergence.workers.ranks import Ranks

EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VERGENCE_WEIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(packed_file, "PIECE_BYTES", 5000)
    monkeypatch.setattr(cache_folder, "MEMORY_FILE_SYSTEMS", ())  # as the tests' folder may be
    monkeypatch.setattr("psutil.Process.create_time", lambda _: time.time())  # despite any editing
    return CacheFolder.from_environment()


@pytest.fixture
def packed(monkeypatch):
    """Gains an item for each layer of a checkpoint that is really packed."""
    roles, pack = [], Packer.pack

    def counted(self, spec):
        roles.extend([spec.role] * isinstance(spec, StoredLinear))
        return pack(self, spec)

    monkeypatch.setattr(Packer, "pack", counted)
    return roles


@pytest.fixture
def model(tiny_llm, tmp_path):
    return shutil.copytree(tiny_llm, tmp_path / "model")


def finish_writing():
    for thread in threading.enumerate():
        if thread.name == weight_cache.WRITER_NAME:
            thread.join()


def entries(cache):
    return sorted(cache.folder.glob("*.packed*"))


def load(folder, cache, numerics=CPU_INT8):
    checkpoint = Checkpoint.open(str(folder))
    network = load_network(checkpoint, read_spec(checkpoint), CpuOps(numerics, 1), cache=cache)
    finish_writing()
    return network.decoder


def logits(decoder):
    positions = torch.arange(len(IDS), dtype=torch.int32)
    decoder.allocate_cache(len(IDS), rows=1)
    starts = torch.tensor([0, len(IDS)], dtype=torch.int32)
    batch = PagedBatch(starts, starts[1:], starts[:1], positions[None], positions)
    return decoder.logits(
        decoder(decoder.embed(IDS), StepInputs(decoder.cos_sin(positions), batch))
    )


async def assert_a_second_start_is_the_same(folder, packed, **options):
    answers = []
    for _ in range(2):
        packed.clear()
        async with AsyncEngine(folder, device="cpu", **options) as engine:
            params = SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True)
            answers.append((await answer_of(engine, ask("What?", noise(1)), params)).logprobs)
        finish_writing()
    assert answers[0] and answers[0] == answers[1]
    assert not packed


@pytest.mark.usefixtures("in_process", "cache")
@pytest.mark.parametrize(
    "name",
    [x if x == "qwen3_vl_moe" else pytest.param(x, marks=EXHAUSTIVE) for x in PUBLISHED],
)
async def test_a_family_is_served_the_same_from_the_cache(name, tmp_path_factory, packed):
    await assert_a_second_start_is_the_same(PUBLISHED[name](tmp_path_factory.mktemp(name)), packed)


@pytest.mark.parametrize("scheme", [None, "awq", "gptq act-order", "w8a8", "fp8 w8a16"])
def test_cached_layers_are_equal_and_outlive_their_file(tiny_llm, tmp_path, cache, packed, scheme):
    if scheme:
        copy_quantized(tiny_llm, SCHEMES[scheme], tiny_llm := tmp_path / "model")
    expected = logits(load(tiny_llm, cache))
    packed.clear()
    decoder = load(tiny_llm, cache)
    assert not packed
    os.truncate(*entries(cache), 0)
    shutil.rmtree(cache.folder)
    assert torch.equal(logits(decoder), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data[:9999] + bytes([data[9999] ^ 1]) + data[10000:],
        lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "a byte short", "half", "a bit of the weights", "a bit of the index", "zeros"],
)
def test_a_damaged_file_is_made_again(tiny_llm, cache, packed, caplog, damage):
    expected = logits(load(tiny_llm, cache))
    (file,) = entries(cache)
    file.write_bytes(damage(file.read_bytes()))
    assert torch.equal(logits(load(tiny_llm, cache)), expected)
    assert f"{file} is unusable" in caplog.text
    packed.clear()
    assert torch.equal(logits(load(tiny_llm, cache)), expected)
    assert not packed


def test_an_edit_in_place_is_noticed_though_size_and_time_are_kept(model, cache, monkeypatch):
    monkeypatch.setattr(cache_key, "SAMPLES", 0)
    before, file = logits(load(model, cache)), model / "model.safetensors"
    stamp = file.stat()
    with file.open("r+b") as opened:
        opened.seek(stamp.st_size * 3 // 4 & -4)
        opened.write(bytes(4096))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = logits(load(model, cache))
    assert torch.equal(after, logits(load(model, None))) and not torch.equal(after, before)


def test_a_file_that_changes_while_loading_is_not_kept(model, cache, monkeypatch):
    pack, file = Packer.pack, model / "model.safetensors"
    monkeypatch.setattr(Packer, "pack", lambda *x: os.utime(file, (1, 1)) or pack(*x))
    load(model, cache)
    assert not entries(cache)


def test_it_is_not_used_by_code_that_was_upgraded_under_it(tiny_llm, cache, monkeypatch):
    monkeypatch.setattr("psutil.Process.create_time", lambda _: 0)
    load(tiny_llm, cache)
    assert not entries(cache)


@pytest.mark.usefixtures("cache")
def test_all_that_decides_the_layers_is_in_the_key(model, tmp_path, monkeypatch):
    def key(numerics=CPU_INT8, isa=None, ranks=Ranks(), adapters=(), **options):  # noqa: B008
        checkpoint = Checkpoint.open(str(model))
        spec = read_spec(checkpoint, EngineConfig(**options))
        spec = replace(spec, adapters=adapters)
        return cache_key.cache_key(checkpoint, spec, CpuOps(numerics, 1, isa), ranks)

    keys = [key(isa=isa) for isa in supported_isas()]
    assert key() == keys[0]
    keys += [key(CPU_FLOAT32), key(ranks=Ranks(0, 2)), key(ranks=Ranks(1, 2))]
    keys.append(key(hf_overrides={"num_hidden_layers": 1}))
    file = tmp_path / "adapter_model.safetensors"
    adapter = AdapterSpec("tuned", str(file), 0, Scaling(), Checkpoint.open(str(tmp_path)))
    for layer in ("q_proj", "k_proj"):
        save_file({layer: torch.ones(1)}, file)
        keys.append(key(adapters=(adapter,)))
    save_config(model, load_config(model) | {"unknown": 1})
    keys.append(key())
    code = [*cache_key._code_files()]
    assert {"_library", "api", "packing", "linear"} <= {x.name.split(".")[0] for x in code}
    monkeypatch.setattr(cache_key, "_code_files", lambda: code[1:])
    keys.append(key())
    assert len({*keys}) == len(keys)


def test_a_file_for_other_layers_is_refused(tiny_llm, tiny_vlm, cache, caplog, monkeypatch):
    load(tiny_vlm, cache)
    (other,) = entries(cache)
    expected = logits(load(tiny_llm, cache))
    shutil.copy(other, *{*entries(cache)} - {other})
    assert torch.equal(logits(load(tiny_llm, cache)), expected)
    assert "its index is damaged" in caplog.text
    monkeypatch.setattr(weight_cache, "cache_key", lambda *_: other.stem)
    assert torch.equal(logits(load(tiny_llm, cache)), expected)
    assert "it lacks" in caplog.text


@pytest.mark.parametrize("fault", ["full", "no room", "not a folder", "in memory"])
def test_a_folder_that_cannot_take_it_is_harmless(tiny_llm, cache, caplog, monkeypatch, fault):
    def fill_disk(file, *_):
        file.write(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(weight_cache, "write_layers", fill_disk)
    elif fault == "no room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif fault == "not a folder":
        cache.folder.touch()
    else:
        mounts = [SimpleNamespace(mountpoint=cache.folder.resolve().parent, fstype="tmpfs")]
        monkeypatch.setattr("psutil.disk_partitions", lambda **_: mounts)
        monkeypatch.setattr(cache_folder, "MEMORY_FILE_SYSTEMS", ("tmpfs",))
    with caplog.at_level(logging.INFO, "vergence"):
        assert logits(load(tiny_llm, cache)).isfinite().all()
    assert "are not kept" in caplog.text and not entries(cache)


def test_the_exact_mode_is_not_kept(tiny_llm, cache):
    load(tiny_llm, cache, CPU_FLOAT32)
    assert not cache.folder.exists()


def test_the_least_recently_used_are_evicted_and_nothing_else(cache, monkeypatch):
    def add(key):
        assert cache.add(key, 100, lambda file: file.write(bytes(100)))

    monkeypatch.setattr(cache_folder, "MAX_BYTES", 250)
    a, b, c = (letter * 32 for letter in "abc")
    for age, key in enumerate([a, b]):
        add(key)
        os.utime(cache.path(key), (age, age))
    (foreign := cache.folder / "notes.txt").write_bytes(bytes(1000))
    Path(f"{cache.path(c)}.of_a_dead_writer").touch()
    cache.open(a).close()
    add(c)
    assert entries(cache) == [cache.path(a), cache.path(c)] and foreign.exists()


def test_of_several_writers_one_writes_and_readers_see_all_or_nothing(cache):
    def write(file):
        file.write(b"whole")
        assert cache.open("a" * 32) is None

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: cache.add("a" * 32, 5, write), range(4))) == 1
    assert [file.read_bytes() for file in entries(cache)] == [b"whole"]


def test_the_environment_places_it(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("VERGENCE_WEIGHT_CACHE", "off")
    assert CacheFolder.from_environment() is None
    monkeypatch.delenv("VERGENCE_WEIGHT_CACHE")
    assert CacheFolder.from_environment().folder == tmp_path / "vergence/weights"

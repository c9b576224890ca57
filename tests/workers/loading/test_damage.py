"""Damaged weights are named, and the zeros of sound checkpoints are left alone."""

import random
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.quantized_models import load
from support.quantized_writers import SCHEMES, copy_quantized
from vergence.engine.errors import StartupError
from vergence.kernels.reference import ReferenceOps

OPS = ReferenceOps()
FILES = ["model.safetensors", "pytorch_model.bin"]
EMBEDDING, LAYER = "model.embed_tokens.weight", "model.layers.0"


@pytest.fixture
def save(tiny_llm, tmp_path):
    """Saves the tiny model with its tensors changed in place, and returns the file."""

    def save(name=FILES[0], change=lambda tensors: None):
        shutil.copytree(tiny_llm, tmp_path / "m", ignore=shutil.ignore_patterns(FILES[0]))
        tensors = {key: x.clone() for key, x in load_file(f"{tiny_llm}/{FILES[0]}").items()}
        change(tensors)
        (torch.save if name.endswith(".bin") else save_file)(tensors, tmp_path / "m" / name)
        return tmp_path / "m" / name

    return save


@pytest.mark.parametrize("name", FILES)
def test_a_hole_gets_a_warning(save, caplog, name):
    file, chance = save(name), random.Random(0)
    data = file.read_bytes()
    for size in [4096, 16384, 65536, 262144] * 3:
        start = chance.randrange(16384, len(data) - 16384 - size)
        file.write_bytes(data[:start] + bytes(size) + data[start + size :])
        caplog.clear()
        try:
            load(file.parent, OPS)
            report = caplog.text
        except StartupError as error:  # the hole took one of a .bin's own headers
            report = str(error)
        assert str(file) in report, (start, size)


def test_zeros_that_begin_with_a_tensor_get_a_warning(save, caplog):
    def blank_a_layer(tensors):
        for name in tensors:
            if name.startswith(LAYER):
                tensors[name].zero_()

    load((file := save(change=blank_a_layer)).parent, OPS)
    assert f"{file} looks damaged: it holds only zeros from {LAYER}" in caplog.text


def test_values_that_are_not_finite_get_a_warning(save, caplog):
    file = save(change=lambda tensors: tensors[EMBEDDING][100:120, 5].fill_(torch.nan))
    load(file.parent, OPS)
    assert f"{file} looks damaged: {EMBEDDING} holds values that are not finite" in caplog.text


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_no_checkpoint_is_refused(save, name):
    file = save(name)
    data = file.read_bytes()
    for content, fix in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (data[: len(data) // 2], "Download it again"),
        (bytes(len(data)), "Download it again"),
        (b"", "Download it again"),
        (b"<!DOCTYPE html><title>Sign in</title>", "Download it again"),
    ]:
        file.write_bytes(content)
        with pytest.raises(StartupError, match=f"(?s){file}.*{fix}"):
            load(file.parent, OPS)


@pytest.mark.parametrize("name", FILES)
def test_the_zeros_of_a_sound_checkpoint_get_no_warning(save, caplog, name):
    def add_zeros(tensors):
        for key, tensor in tensors.items():
            if "norm" in key or "o_proj" in key or "down_proj" in key:
                tensor.zero_()
        tensors[EMBEDDING][0] = tensors[EMBEDDING][150:] = tensors["lm_head.weight"][150:] = 0
        padded, pruned = (tensors[f"{LAYER}.mlp.{part}_proj.weight"] for part in ("up", "gate"))
        padded[128:] = padded[:, 64:] = 0
        pruned *= torch.rand(pruned.shape, generator=torch.Generator().manual_seed(0)) < 0.1
        pruned[::3] = 0

    load(save(name, add_zeros).parent, OPS)
    assert caplog.text == ""


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_checkpoint_gets_a_warning_only_once_damaged(
    tiny_llm, tmp_path, caplog, scheme
):
    copy_quantized(tiny_llm, SCHEMES[scheme], tmp_path)
    load(tmp_path, OPS)
    assert caplog.text == ""
    data = (file := tmp_path / FILES[0]).read_bytes()
    file.write_bytes(data[:-30000].ljust(len(data), b"\0"))
    with suppress(StartupError):  # zeros in g_idx are refused for what they seem to say
        load(tmp_path, OPS)
    assert f"{file} looks damaged" in caplog.text

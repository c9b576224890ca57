"""Shards of quantized layers, unusual ways to store them, and checkpoints that are refused."""

import json
from contextlib import contextmanager
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.quantized_models import load, logprobs
from support.quantized_writers import SCHEMES, copy_quantized, load_config, save_config
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.errors import StartupError
from vergence.engine.specs import read_spec
from vergence.engine.specs.quantization import read_quantization
from vergence.kernels.reference import ReferenceOps
from vergence.workers.loading.linear_weights import read_matrix
from vergence.workers.loading.weights import Weights
from vergence.workers.ranks import Ranks

OPS = ReferenceOps()
MLP = "model.layers.0.mlp"
AWQ, GPTQ, W8A8 = (SCHEMES[name].settings() for name in ("awq", "gptq", "w8a8"))


@contextmanager
def edited_tensors(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def read_shard(folder, rows, columns):
    """Reads a shard of the first down projection, after deleting every other tensor."""
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if not name.startswith(f"{MLP}.down_proj")]:
            del tensors[name]
    checkpoint = Checkpoint.open(str(folder))
    with Weights(checkpoint, read_spec(checkpoint), OPS, Ranks(), lambda: None).open() as weights:
        return read_matrix(weights / f"{MLP}.down_proj", (96, 160), rows, columns)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_shard_may_split_words_and_groups(tiny_llm, tmp_path, name):
    whole = copy_quantized(tiny_llm, SCHEMES[name], tmp_path)[f"{MLP}.down_proj.weight"]
    cuts = [range(32, 96), range(48, 160), range(8, 136), range(35, 61)]
    for columns in [range(160), *([] if SCHEMES[name].act_order else cuts)]:
        part = read_shard(tmp_path, range(13, 70), columns)
        assert torch.equal(part.dequantize(), whole[13:70, columns])


@pytest.mark.parametrize(("name", "cause"), [("gptq act-order", "act-order"), ("awq", "finely")])
def test_a_shard_that_splits_groups_too_finely_is_refused(tiny_llm, tmp_path, name, cause):
    copy_quantized(tiny_llm, SCHEMES[name], tmp_path)
    with pytest.raises(StartupError, match=f"{cause}.*--tensor-parallel-size"):
        read_shard(tmp_path, range(96), range(81))


def test_one_scale_may_serve_a_whole_layer(tiny_llm, tmp_path):
    copy_quantized(tiny_llm, SCHEMES["w8a8"], tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{MLP}.down_proj.weight_scale"] = torch.tensor([0.25])
    part = read_shard(tmp_path, range(5, 9), range(160))
    assert torch.equal(part.dequantize(), tensors[f"{MLP}.down_proj.weight"][5:9] * 0.25)


def test_only_its_tensors_make_a_layer_quantized(tiny_llm, tmp_path):
    weights = copy_quantized(tiny_llm, SCHEMES["gptq"], tmp_path)
    expected = logprobs(tmp_path, OPS)

    def restore(layer):
        with edited_tensors(tmp_path) as tensors:
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                del tensors[f"{MLP}.{layer}.{part}"]
            tensors[f"{MLP}.{layer}.weight"] = weights[f"{MLP}.{layer}.weight"]
            tensors[f"{MLP}.gate_proj.bias"] = torch.zeros(160)  # as AutoGPTQ adds

    restore("down_proj")
    torch.testing.assert_close(logprobs(tmp_path, OPS), expected)
    restore("up_proj")
    with pytest.raises(StartupError, match="not quantized alike"):
        load(tmp_path, OPS)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bias", torch.ones(96), "has a bias"),
        ("g_idx", torch.full((160,), 5, dtype=torch.int32), "names a group that it lacks"),
        ("qzeros", torch.full((5, 24), -1, dtype=torch.int32), "beyond 8 bits"),
        ("qweight", torch.zeros(40, 96), "holds torch.float32"),
        ("scales", torch.ones(4, 96), r"implies \[5, 96\]"),
    ],
)
def test_a_damaged_layer_is_refused(tiny_llm, tmp_path, name, value, message):
    copy_quantized(tiny_llm, SCHEMES["gptq 8 bits"], tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{MLP}.down_proj.{name}"] = value
    with pytest.raises(StartupError, match=message):
        load(tmp_path, OPS)


def test_integer_weights_without_a_quantization_config_are_refused(tiny_llm, tmp_path):
    copy_quantized(tiny_llm, SCHEMES["w8a8"], tmp_path)
    save_config(tmp_path, load_config(tiny_llm))
    with pytest.raises(StartupError, match="no quantization_config"):
        load(tmp_path, OPS)


def test_pytorch_shards_load_but_run_no_code(tiny_llm, tmp_path):
    copy_quantized(tiny_llm, SCHEMES["awq"], tmp_path)
    expected, tensors = logprobs(tmp_path, OPS), load_file(tmp_path / "model.safetensors")
    files = {name: f"part-{len(name) % 2}.bin" for name in tensors}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    Checkpoint.open(str(tmp_path)).fetch_weights()
    assert torch.equal(logprobs(tmp_path, OPS), expected)
    torch.save({"object": Fraction(1, 3)}, tmp_path / "part-0.bin")
    with pytest.raises(StartupError, match="more than tensors"):
        load(tmp_path, OPS)


def test_settings_are_found_wherever_they_are_kept(tmp_path):
    checkpoint = Checkpoint.open(str(tmp_path))
    assert read_quantization({}, checkpoint, "auto") is None
    for key in ("llm_config", "text_config"):
        spec = read_quantization({key: {"quantization_config": AWQ}}, checkpoint, "awq")
        assert spec.name == "awq w4a16 g32"
    (tmp_path / "quantize_config.json").write_text('{"bits": 8, "group_size": -1}')
    assert read_quantization({}, checkpoint, "auto").name == "gptq w8a16"


def with_scheme(**changes):
    (group,) = W8A8["config_groups"].values()
    changed = {key: group[key] | change for key, change in changes.items()}
    return W8A8 | {"config_groups": {"group_0": group | changed}}


@pytest.mark.parametrize(
    ("settings", "requested", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "auto", "quant_method is bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "auto", "fmt is e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "auto", "weight_block_size"),
        (AWQ, "fp8", "--quantization is fp8, but .* is awq"),
        (AWQ | {"version": "gemv"}, "auto", "version is gemv"),
        (AWQ | {"group_size": 0}, "auto", "group_size"),
        (GPTQ | {"bits": 3}, "auto", "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "auto", "is marlin"),
        (W8A8 | {"format": "float-quantized"}, "auto", "float-quantized"),
        (W8A8 | {"kv_cache_scheme": {"num_bits": 8}}, "auto", "kv_cache_scheme"),
        (W8A8 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "auto", "sparsity"),
        (with_scheme(weights={"strategy": "block"}), "auto", "strategy is block"),
        (with_scheme(input_activations={"dynamic": False}), "auto", "dynamic"),
        (AWQ, "gptq", "--quantization is gptq, but .* is awq"),
        (AWQ, "none", "--quantization is none"),
        (None, "awq", "is not quantized"),
    ],
)
def test_refusals_need_no_weights(tiny_llm, tmp_path, settings, requested, message):
    save_config(tmp_path, load_config(tiny_llm) | {"quantization_config": settings})
    with pytest.raises(StartupError, match=f"{message}.*Supported: AWQ"):
        load(tmp_path, OPS, quantization=requested)

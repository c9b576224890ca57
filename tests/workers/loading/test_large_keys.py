"""The int8 KV cache, on models whose keys have Qwen's outlier channels."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from support.quantized_models import logprobs, mean_kl
from support.tiny import save_tiny_text_model
from vergence.bench.quality.accuracy import MAX_KL
from vergence.frontend import AsyncEngine
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, FLOAT32
from vergence.kernels.reference import ReferenceOps
from vergence.workers.layers import attention

HEAD_DIM = 64


@pytest.fixture(scope="module", params=["qwen2", "qwen3"])
def folder(request, tmp_path_factory):
    """Only its first layer has them, in the channels that RoPE turns least."""
    sizes = {"head_dim": HEAD_DIM, "rope_theta": 1e6}
    folder = save_tiny_text_model(tmp_path_factory.mktemp("keys"), request.param, **sizes)
    tensors, first = (
        load_file(file := Path(folder, "model.safetensors")),
        "model.layers.0.self_attn",
    )
    if request.param == "qwen2":
        tensors[f"{first}.k_proj.bias"][HEAD_DIM - 1 :: HEAD_DIM] = 300
    else:
        tensors[f"{first}.k_norm.weight"][-1] = 300
        tensors[f"{first}.q_norm.weight"][[HEAD_DIM // 2 - 1, -1]] = 0.01
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize("on_c", [True, False], ids=["C", "as on a GPU"])
def test_a_layer_with_large_keys_is_not_quantized(folder, monkeypatch, on_c):
    ops = CpuOps(CPU_FLOAT32.with_int8_kv(), 1) if on_c else ReferenceOps(FLOAT32.with_int8_kv())
    exact = logprobs(folder, ReferenceOps())
    divergence = mean_kl(exact, logprobs(folder, ops))
    assert divergence < MAX_KL / 10
    monkeypatch.setattr(attention, "MAX_INT8_KEY", 1e9)
    assert mean_kl(exact, logprobs(folder, ops)) > 10 * divergence


@pytest.mark.usefixtures("in_process")
async def test_the_plan_pays_for_that_layer(folder):
    async with AsyncEngine(folder, kv_cache_dtype="int8", kv_cache_gb=2**-10) as engine:
        tokens = 16 * engine.limits.kv_blocks
    bytes_per_token = 2 * 2 * (2 * HEAD_DIM + HEAD_DIM + 4)  # keys and values of two heads
    assert tokens == 2**20 // bytes_per_token // 16 * 16

"""The memory plan's estimate of the weights is what a worker really holds."""

from collections import Counter

import pytest

from support.quantized_models import load
from support.quantized_writers import SCHEMES, save_config
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.sizing.footprint import weights_bytes
from vergence.engine.sizing.precision import choose_precision, describe_cpu
from vergence.engine.specs import read_spec
from vergence.kernels.cpu import CpuOps

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "float32",
    "vocab_size": 2048,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "max_position_embeddings": 512,
}
LAYER_WEIGHTS = 7 * 2048 * 2048


class CountingOps(CpuOps):
    def __init__(self, numerics):
        super().__init__(numerics, threads=1)
        self.bytes_by_role = Counter()

    def pack_linear(self, spec):
        layer = super().pack_linear(spec)
        self.bytes_by_role[spec.role] += layer.memory.nbytes
        return layer


@pytest.mark.parametrize(
    ("settings", "dtype", "tied", "layer_bits"),
    [
        (None, "auto", True, 8.4),
        (None, "float32", False, 32),
        (SCHEMES["awq"].settings() | {"group_size": 128}, "auto", True, 4.3),
        (SCHEMES["gptq"].settings(), "float32", False, 5.1),
        (SCHEMES["w8a8"].settings(), "float32", True, 8.3),
    ],
)
def test_the_estimate_is_what_is_held(tmp_path, settings, dtype, tied, layer_bits):
    save_config(tmp_path, CONFIG | {"quantization_config": settings, "tie_word_embeddings": tied})
    spec = read_spec(Checkpoint.open(str(tmp_path)))
    precision = choose_precision(EngineConfig(dtype=dtype, device="cpu"), spec)
    ops = CountingOps(precision.numerics)
    table = load(tmp_path, ops, dummy=True).decoder.vocabulary.table
    assert (table is None) == tied
    estimate = weights_bytes(spec, describe_cpu(precision, 1, 0))
    held = ops.bytes_by_role.total() + (0 if tied else table.nbytes)
    assert estimate == pytest.approx(held, rel=0.02)
    assert 8 * ops.bytes_by_role["decoder"] / LAYER_WEIGHTS == pytest.approx(layer_bits, abs=0.1)

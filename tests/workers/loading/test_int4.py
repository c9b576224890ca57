"""--quantization int4, which rounds a float checkpoint's decoder as it loads."""

import msgspec
import pytest

from support.quantized_models import logprobs, mean_kl
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.engine.sizing.footprint import weights_bytes
from vergence.engine.sizing.precision import choose_precision, describe_cpu
from vergence.engine.specs import read_spec
from vergence.frontend import Engine, SamplingParams
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT4, CPU_INT8


def precision_of(spec, **options):
    return choose_precision(EngineConfig(**{"device": "cpu"} | options), spec)


@pytest.fixture(scope="module")
def spec(tiny_llm):
    return read_spec(Checkpoint.open(tiny_llm))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_plan_names_it_and_counts_fewer_bytes(spec, dtype):
    four, eight = precision_of(spec, quantization="int4", dtype=dtype), precision_of(spec)
    assert (four.name, four.numerics) == ("int4", CPU_INT4)
    saved = weights_bytes(spec, describe_cpu(eight, 1, 0)) - weights_bytes(
        spec, describe_cpu(four, 1, 0)
    )
    weights = sum(half.weight_count(0, 1) for half in spec.decoder.halves)
    assert saved == pytest.approx(weights / 2, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda"}, "int4 is for CPUs"), ({"dtype": "bfloat16"}, "Leave out --dtype")],
)
def test_what_cannot_run_it_is_refused(spec, options, message):
    with pytest.raises(StartupError, match=message):
        precision_of(spec, quantization="int4", **options)


def test_transformers_code_is_refused(spec):
    with pytest.raises(StartupError, match="needs a native family"):
        precision_of(msgspec.structs.replace(spec, hf=object()), quantization="int4")


def test_its_error_is_that_of_four_fewer_bits(tiny_llm):
    exact, eight, four = (
        logprobs(tiny_llm, CpuOps(mode, 1)) for mode in (CPU_FLOAT32, CPU_INT8, CPU_INT4)
    )
    # Four bits fewer make a step 16 times as long, and KL goes as its square.
    assert 4 < mean_kl(exact, four) / mean_kl(exact, eight) < 16**2


def test_an_engine_serves_it_the_same_alone_and_in_a_batch(tiny_llm):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    chats = [[{"role": "user", "content": f"Count to {count}."}] for count in range(9)]
    with Engine(str(tiny_llm), quantization="int4", enable_prefix_caching=False) as engine:
        alone = [engine.batch([chat], params)[0].token_ids for chat in chats]
        assert [answer.token_ids for answer in engine.batch(chats, params)] == alone
    assert {*map(len, alone)} == {12}

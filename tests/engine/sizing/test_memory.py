import pytest

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.engine.sizing.host import free_memory_bytes, usable_cores
from vergence.engine.sizing.memory import GIB, fit_media_budgets, plan_memory
from vergence.engine.sizing.precision import Precision, describe_cpu
from vergence.engine.specs import read_spec
from vergence.kernels.formats import Numerics


@pytest.fixture(scope="module")
def plan(tiny_vlm):
    """Plans for a decoder of 7B parameters with a context of 128K."""
    sizes = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 152064,
        "max_position_embeddings": 131072,
    }
    spec = read_spec(
        Checkpoint.open(tiny_vlm),
        EngineConfig(hf_overrides={"text_config": sizes, "dtype": "bfloat16"}),
    )

    def plan_for(free_gb, **options):
        device = describe_cpu(Precision(Numerics.unquantized("bfloat16")), 8, int(free_gb * GIB))
        config, _ = fit_media_budgets(EngineConfig(**options), device.free_bytes)
        return plan_memory(config, spec, device)

    return plan_for


@pytest.mark.parametrize("free_gb", [20, 24, 32, 200])
def test_everything_fits_and_the_cache_holds_a_whole_context(plan, free_gb):
    memory = plan(free_gb)
    parts = [memory.weights_bytes, memory.activation_bytes, memory.media_bytes, memory.kv_bytes]
    assert sum(parts) <= free_gb * GIB
    assert memory.limits.kv_blocks * 16 >= memory.limits.max_model_len
    assert memory.kv_bytes_per_token == 57344
    assert memory.weights_bytes == pytest.approx(15.23e9, rel=0.01)


def test_a_default_is_lowered_and_an_explicit_value_refused(plan):
    memory = plan(20)
    fits = memory.limits.max_model_len
    assert memory.adjustments == [f"Lowered --max-model-len from 131072 to {fits} to fit in memory"]
    assert plan(20, max_model_len=fits).adjustments == []
    with pytest.raises(StartupError, match=f"Use --max-model-len {fits} or less"):
        plan(20, max_model_len=fits + 1)


def test_an_explicit_step_is_kept_if_the_cache_can_fill_it(plan):
    memory = plan(24, max_num_batched_tokens=16000, max_num_seqs=100, max_model_len=4096)
    assert (memory.limits.step_tokens, memory.limits.step_sequences) == (16000, 100)
    assert memory.activation_bytes > (24 * GIB - memory.weights_bytes) / 4
    assert memory.adjustments == []


def test_an_explicit_step_that_cannot_fit_is_lowered(plan):
    memory = plan(24, max_num_batched_tokens=128000, max_model_len=4096)
    assert memory.limits.step_tokens == 16000
    assert "--max-num-batched-tokens from 128000 to 16000" in memory.adjustments[-1]


def test_weights_that_do_not_fit(plan):
    with pytest.raises(StartupError, match=r"does not fit in the 8\.00 GiB.* 14\.\d\d GiB of that"):
        plan(8)


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/memory.max": "1000000",
    "sys/fs/cgroup/pod/memory.current": "700000",
    "sys/fs/cgroup/pod/memory.stat": "anon 500000\ninactive_file 150000\nactive_file 50000\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "600000",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/hidden\n3:cpu,cpuacct:/docker/hidden\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700000",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1], ids=["v2", "v1"])
def test_container_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory_bytes(tmp_path) == 500000
    assert usable_cores(tmp_path) == 1

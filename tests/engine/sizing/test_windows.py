"""The plan of a model with sliding windows."""

import pytest

from support.tiny_qwen import write_json
from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.engine.sizing.memory import GIB
from vergence.frontend.startup import preflight

GEMMA3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    | {"num_attention_heads": 16, "image_size": 896, "patch_size": 14},
}


@pytest.fixture
def plan(tmp_path):
    write_json(tmp_path / "config.json", GEMMA3_4B)
    return lambda **options: (
        preflight(EngineConfig(model=str(tmp_path), device="cuda", **options), 16 * GIB).memory
    )


def test_the_whole_context_fits_since_most_layers_keep_only_a_window(plan):
    memory, context = plan(max_model_len=131_072), 131_072
    every_layer = memory.kv_bytes_per_token + memory.window_bytes_per_token
    assert (memory.kv_bytes_per_token, every_layer) == (5 * 4096, 34 * 4096)
    assert context * every_layer > memory.device.free_bytes
    limits = memory.limits
    assert limits.window_blocks >= limits.blocks_per_window + limits.window_blocks_per_step
    parts = [memory.weights_bytes, memory.activation_bytes, memory.media_bytes, memory.kv_bytes]
    assert sum(parts) <= memory.device.free_bytes


def test_a_step_is_raised_to_hold_an_image_and_says_so(plan):
    memory = plan(max_num_batched_tokens=64, max_num_seqs=8)
    assert memory.limits.step_tokens == 256 + 8
    assert any(
        note.startswith("Raised --max-num-batched-tokens to 264") for note in memory.adjustments
    )


def test_float16_is_refused(plan):
    with pytest.raises(StartupError, match="overflows float16"):
        plan(dtype="float16")

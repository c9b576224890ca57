"""What the config alone decides: the largest item, and what is refused."""

import shutil

import pytest

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.frontend import StartupError


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3_vl", {"architectures": ["Qwen3MoeForCausalLM"]}, "Supported: .*Qwen3ForCausalLM"),
        ("qwen3_vl", {"vision_config": {"depth": 1}}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"vision_config": {"hidden_act": "relu"}}, "relu. Supported: .*gelu"),
        ("qwen2_vl", {"rope_scaling": {"type": "longrope"}}, "longrope. Supported: .*yarn"),
        ("qwen2_vl", {"rope_scaling": {"type": "linear"}}, "lacks the key 'factor'"),
        ("qwen2_vl", {"rope_scaling": {"type": "linear", "factor": 0.5}}, "factor"),
        ("qwen2_vl", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "add up to 8"),
        ("qwen2_vl", {"rope_scaling": "yarn"}, "--hf-overrides has a bad value"),
        ("qwen2_vl", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2_vl", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2_vl", {"num_hidden_layers": 0}, "num_hidden_layers must be from 1"),
        ("qwen2_vl", {"num_hidden_layers": 2**31 - 1}, "num_hidden_layers must be from 1"),
        ("qwen2_vl", {"num_hidden_layers": "two"}, "num_hidden_layers must be from 1"),
        ("qwen2_vl", {"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ("qwen2_vl", {"vision_config": {"num_heads": 8}}, "multiple of 4"),
        ("qwen2_5_vl", {"vision_config": {"temporal_patch_size": 1}}, "temporal_patch_size"),
        ("internvl-llama-6B", {"select_layer": -4}, "select_layer"),
        ("internvl-llama-6B", {"force_image_size": 224}, "force_image_size"),
        (
            "internvl-llama-6B",
            {"llm_config": {"architectures": ["Phi3ForCausalLM"]}},
            "Phi3ForCausalLM. Supported: InternLM2ForCausalLM",
        ),
        ("internvl-hf", {"text_config": {"model_type": "qwen3_moe"}}, "qwen3_moe. Supported"),
        ("internvl-hf", {"vision_config": {"image_size": [48, 96]}}, "image_size"),
        ("internvl-hf", {"vision_config": {"use_mean_pooling": False}}, "use_mean_pooling"),
        ("cogvlm2", {"vocab_size": 32000}, "first CogVLM.*Supported: CogVLM2"),
    ],
)
def test_an_unsupported_setting_is_named(tiny, name, overrides, message):
    with pytest.raises(StartupError, match=message):
        read_spec(Checkpoint.open(tiny(name)), EngineConfig(hf_overrides=overrides))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_scaling_factor": 0.5}, "at least 1"),
        (
            {
                "rope_scaling_factor": 2,
                "hf_overrides": {"rope_scaling": {"type": "yarn", "factor": 4}},
            },
            "--hf-overrides",
        ),
        ({"mm_processor_kwargs": {"max_pixels": 100}}, "max_pixels .* from 784"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "max_pixels .* from 784"),
    ],
)
def test_a_bad_option_is_named(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        read_spec(Checkpoint.open(tiny("qwen2_vl")), EngineConfig(**options))


@pytest.mark.parametrize(
    ("name", "kwargs", "tokens"),
    [
        ("qwen2_vl", {}, 200),
        ("qwen3_vl", {}, 200),
        ("qwen2_vl", {"max_pixels": 500 * 28**2 + 1}, 500),
        ("qwen3_vl", {"size": {"longest_edge": 50 * 32**2}}, 50),
        ("internvl-hf", {"max_pixels": 1}, 36),
    ],
)
def test_the_largest_item_follows_the_pixel_limit(tiny, name, kwargs, tokens):
    spec = read_spec(Checkpoint.open(tiny(name)), EngineConfig(mm_processor_kwargs=kwargs))
    assert spec.vision.max_item_tokens == tokens


def test_the_published_pixel_limit_is_the_default(tiny, tmp_path):
    shutil.copy(f"{tiny('qwen2_vl')}/config.json", tmp_path)
    assert read_spec(Checkpoint.open(str(tmp_path))).vision.max_item_tokens == 16384

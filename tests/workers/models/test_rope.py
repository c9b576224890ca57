"""RoPE scaling, against transformers, and the context that each kind allows."""

import json

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from support.photos import ask
from support.reference import TINY_TOLERANCE, Reference, answer_of, assert_greedy_equal
from support.tiny import save_tiny_text_model
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.workers.layers.rotary import Rotary

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
TRAINED = {"original_max_position_embeddings": 2048}
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        (None, 8192),
        ({"type": "linear", "factor": 2.5}, 20480),
        ({"type": "dynamic", "factor": 3.0}, 24576),
        ({"type": "yarn", "factor": 4.0}, 32768),
        (YARN, 8192),
        (YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}, 8192),
        (YARN | {"attention_factor": 1.5}, 8192),
        (YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, 8192),
        (LLAMA3 | TRAINED, 8192),
    ],
)
def test_angles_and_context(tmp_path, scaling, context):
    config = LLAMA | {"rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = read_spec(Checkpoint.open(str(tmp_path))).decoder
    (rope,) = decoder.ropes
    assert decoder.max_positions == context
    for length in (100, context):
        positions = torch.tensor([0, 1, 7, 50, length - 1])
        reference = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(config))))
        expected = reference(torch.zeros(1), positions[None])
        ours = Rotary(rope, torch.device("cpu"))(positions, torch.full((5,), length))
        # A frequency may differ in its last bit, which the position multiplies.
        tolerance = 1e-6 + 2e-7 * positions[:, None]
        for half, whole in zip(ours, expected, strict=True):
            assert ((half - whole[0, :, :64]).abs() <= tolerance).all()


@pytest.mark.usefixtures("in_process")
async def test_qwen3_under_yarn_from_an_override(tmp_path):
    folder = save_tiny_text_model(tmp_path, "qwen3", head_dim=24, max_position_embeddings=64)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    question = "What is a cat? " * 14
    async with AsyncEngine(folder, dtype="float32", hf_overrides={"rope_scaling": yarn}) as engine:
        answer = await answer_of(engine, ask(question), GREEDY)
    assert answer.usage.prompt_tokens > 64
    reference = Reference(folder, rope_parameters=yarn | {"rope_theta": 10_000.0})
    expected = reference.logprobs(reference.inputs(question), answer.token_ids)
    assert_greedy_equal(answer, expected, TINY_TOLERANCE)


@pytest.mark.usefixtures("in_process")
async def test_each_long_prompt_gets_its_own_base_and_shares_no_blocks_across_bases(tmp_path):
    folder, factor, trained = save_tiny_text_model(tmp_path, max_position_embeddings=96), 4, 96
    questions = ["What is a cat? " * repeats for repeats in (5, 20, 30, 20)]
    async with AsyncEngine(folder, dtype="float32", rope_scaling_factor=factor) as engine:
        answers = [await answer_of(engine, ask(question), GREEDY) for question in questions]
    assert [answer.usage.prompt_tokens > trained for answer in answers] == [False, *[True] * 3]
    assert [answer.usage.cached_tokens > 0 for answer in answers] == [*[False] * 3, True]
    for question, answer in zip(questions, answers, strict=True):
        stretch = factor * max(answer.usage.prompt_tokens / trained, 1) - factor + 1
        rope = {"rope_type": "default", "rope_theta": 10_000 * stretch ** (16 / 14)}
        reference = Reference(folder, rope_parameters=rope)
        expected = reference.logprobs(reference.inputs(question), answer.token_ids)
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)


@pytest.mark.parametrize(("factor", "context"), [(None, 8192), (0, 8192), (1, 8192), (3, 12288)])
def test_the_scaling_factor_replaces_a_dynamic_one(tiny, factor, context):
    checkpoint = Checkpoint.open(tiny("internvl-llama-6B"))
    decoder = read_spec(checkpoint, EngineConfig(rope_scaling_factor=factor)).decoder
    assert (decoder.dynamic_rope_from, decoder.max_positions) == (4096, context)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "internvl-llama-6B", "internvl-hf"])
def test_an_override_reaches_the_decoder_however_it_is_spelled(tiny, name, kind, key):
    checkpoint = Checkpoint.open(tiny(name))
    options = EngineConfig(hf_overrides={key: {kind: "yarn", "factor": 4}})
    before, after = (read_spec(checkpoint, each).decoder for each in (None, options))
    (old,), (new,) = before.ropes, after.ropes
    assert (type(new.scaling).__name__, after.max_positions) == ("YarnScaling", 4 * 4096)
    assert (new.base, new.sections) == (old.base, old.sections)


def test_an_override_can_remove_the_scaling(tiny):
    options = EngineConfig(hf_overrides={"rope_scaling": None})
    decoder = read_spec(Checkpoint.open(tiny("internvl-llama-6B")), options).decoder
    assert ([rope.scaling for rope in decoder.ropes], decoder.max_positions) == ([None], 4096)

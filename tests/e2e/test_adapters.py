"""LoRA adapters equal peft, several in one batch, and what cannot be honoured stops the start."""

import asyncio
import json
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import adapted
from support.photos import ask, noise, photo
from support.quantized_writers import SCHEMES, copy_quantized
from support.reference import (
    TINY_TOLERANCE,
    Reference,
    answer_of,
    assert_greedy_equal,
    downloaded,
)
from support.rig import run_command, thread_server
from support.serving import sdk
from support.tiny import SMOLVLM
from support.tiny_families import PUBLISHED
from vergence.engine.config import EngineConfig
from vergence.frontend import AsyncEngine, InvalidValue, SamplingParams, StartupError
from vergence.frontend.startup import preflight

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=5)
# Of another rank, in some layers only, and with every way to scale an update.
UNEVEN = {"r": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]}
UNEVEN |= {"rank_pattern": {"v_proj": 9}, "alpha_pattern": {r"0\..*q_proj": 3}}
CASE = "What is in this photo? Describe the picture. " * 3, [noise(1, (130, 70))]


def modules(folder, references):
    return [f"{name}={folder / name}" for name in references if name]


async def assert_all_equal(engine, references, tolerance, case=CASE, **processor_kwargs):
    """In one batch, and then from the caches, which they must not share."""
    question, images = case
    for _ in range(2):
        asked = (answer_of(engine, ask(question, *images), PARAMS, adapter=x) for x in references)
        answers = await asyncio.gather(*asked)
        for reference, answer in zip(references.values(), answers, strict=True):
            inputs = reference.inputs(question, images, **processor_kwargs)
            assert_greedy_equal(answer, reference.logprobs(inputs, answer.token_ids), tolerance)
    firsts = sorted(answer.logprobs[0].logprob for answer in answers)
    assert min(b - a for a, b in pairwise(firsts)) > 3 * tolerance
    assert all(answer.usage.cached_tokens for answer in answers)
    assert engine.stats.batched_sequences > engine.stats.batches


@pytest.fixture(scope="module")
def tuned(tiny_vlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    seeing = {"target_modules": ["patch_embedding", "proj", "fc1"], "r": 4}
    return folder, {
        None: Reference(tiny_vlm),
        "all": adapted(tiny_vlm, folder / "all", 1),
        "uneven": adapted(tiny_vlm, folder / "uneven", 2, **UNEVEN),
        "seeing": adapted(tiny_vlm, folder / "seeing", 3, **seeing),
    }


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_patches": 20, "max_num_batched_tokens": 19}], ids=str
)
async def test_adapters_and_the_base_share_a_batch(tiny_vlm, tuned, options):
    async with AsyncEngine(
        tiny_vlm, dtype="float32", lora_modules=modules(*tuned), **options
    ) as engine:
        await assert_all_equal(engine, tuned[1], TINY_TOLERANCE)
        with pytest.raises(InvalidValue, match=r"no adapter 'other'. Use 'all' or"):
            await engine.batch(["Hi"], adapter="other")


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["weights", "data"])
async def test_under_tensor_parallelism(tiny_vlm, tuned, encoder):
    options = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": encoder, "dtype": "float32"}
    async with AsyncEngine(tiny_vlm, lora_modules=modules(*tuned), **options) as engine:
        await assert_all_equal(engine, tuned[1], TINY_TOLERANCE)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("qwen2_5_vl", "auto"),
        ("qwen3_5", "auto"),
        pytest.param("gemma3", "auto", marks=pytest.mark.slow),
        pytest.param("gemma4_e", "auto", marks=pytest.mark.slow),
        pytest.param("internvl-hf", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "transformers", marks=pytest.mark.slow),
    ],
)
async def test_every_linear_layer_of_other_families(name, implementation, tmp_path):
    base = PUBLISHED[name](tmp_path / "base")
    references = {None: Reference(base), "all": adapted(base, tmp_path / "all", 1, 0.5)}
    options = {"lora_modules": modules(tmp_path, references), "model_impl": implementation}
    async with AsyncEngine(base, dtype="float32", **options) as engine:
        await assert_all_equal(engine, references, TINY_TOLERANCE)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("scheme", ["awq", "gptq act-order", "fp8 w8a16"])
async def test_on_a_quantized_checkpoint(tiny_llm, scheme, tmp_path):
    twin = shutil.copytree(tiny_llm, tmp_path / "twin")
    dequantized = copy_quantized(tiny_llm, SCHEMES[scheme], base := tmp_path / "base")
    save_file({k: v.contiguous() for k, v in dequantized.items()}, twin / "model.safetensors")
    references = {None: Reference(twin), "all": adapted(twin, tmp_path / "all", 1)}
    options = {"lora_modules": modules(tmp_path, references), "dtype": "float32"}
    async with AsyncEngine(base, **options) as engine:
        await assert_all_equal(engine, references, 1e-3, (CASE[0], []))


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
async def test_on_real_weights(tmp_path):
    base, size = downloaded(SMOLVLM), {"size": {"longest_edge": 512}}
    references = {
        None: Reference(base),
        "all": adapted(base, tmp_path / "all", 1, 0.5),
        "uneven": adapted(base, tmp_path / "uneven", 2, 0.5, **UNEVEN),
    }
    options = {"lora_modules": modules(tmp_path, references), "mm_processor_kwargs": size}
    async with AsyncEngine(SMOLVLM, dtype="float32", **options) as engine:
        await assert_all_equal(engine, references, 1e-3, ("What?", [photo("coffee.png")]), **size)


def test_a_request_names_its_adapter_as_the_model_on_an_int8_base(tiny_vlm, tuned):
    folder, references = tuned
    flags = ["--enable-lora", "--lora-modules", f"all={folder / 'all'}"]
    flags += [json.dumps({"name": "uneven", "path": str(folder / "uneven")})]
    with thread_server(tiny_vlm, "--served-model-name", "tiny", *flags) as up, sdk(up) as client:
        listed = [(each.id, each.to_dict().get("parent")) for each in client.models.list()]
        assert listed == [("tiny", None), ("all", "tiny"), ("uneven", "tiny")]
        for name in (None, "all", "uneven"):
            reply = client.chat.completions.create(
                model=name or "tiny",
                messages=ask(CASE[0], *CASE[1]),
                max_tokens=20,
                logprobs=True,
                seed=1,
                extra_body={"return_token_ids": True, "ignore_eos": True},
            )
            (choice,), errors = reply.choices, {}
            served = torch.tensor([each.logprob for each in choice.logprobs.content])
            for other, reference in references.items():
                expected = reference.logprobs(reference.inputs(*CASE), choice.token_ids)
                errors[other] = (expected[range(20), choice.token_ids] - served).abs().mean()
            assert errors.pop(name) < min(errors.values()) / 5


def test_a_folder_is_asked_of_the_adapter_that_is_named(tiny_vlm, tuned, tmp_path, capfd):
    noise(1).save(tmp_path / "a.png")
    command = ["batch", tmp_path / "a.png", "-o", tmp_path / "out.jsonl", "--model", tiny_vlm]
    command += ["--prompt", "Hi", "--max-tokens", "2", "--adapters"]
    assert run_command(*command, f"a={tuned[0] / 'all'}") == 2
    assert run_command(*command, f"a={tuned[0] / 'all'}", "--adapter", "a") == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["model"] == "a"
    assert run_command(*command, f"a={tuned[0] / 'uneven'}", "--adapter", "a") == 1
    assert "from another model" in capfd.readouterr().err


def edited(source, target, tensors=lambda found: found, **settings):
    config = json.loads((source / "adapter_config.json").read_text())
    (target / "adapter_config.json").write_text(json.dumps(config | settings))
    name = "adapter_model.safetensors"
    save_file(tensors(load_file(source / name)), target / name)
    return [f"mine={target}"]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"peft_type": "IA3"},
        {"a_future_variant": {"on": 1}},
        {"r": "eight"},
    ],
    ids=str,
)
def test_a_variant_is_refused_before_any_weights_load(tiny_vlm, tuned, tmp_path, settings):
    config = EngineConfig(
        model=tiny_vlm, lora_modules=edited(tuned[0] / "all", tmp_path, **settings)
    )
    with pytest.raises(StartupError, match=f"adapter mine: .*{next(iter(settings))}"):
        preflight(config)


@pytest.mark.parametrize(
    ("trained_on", "is_same"),
    [
        ("unsloth/SmolVLM-256M-Instruct-bnb-4bit", True),
        ("/models/smol", True),
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", False),
    ],
)
def test_an_adapter_of_another_hub_model_is_refused(tuned, tmp_path, trained_on, is_same):
    adapters = edited(tuned[0] / "all", tmp_path, base_model_name_or_path=trained_on)
    config = EngineConfig(model=SMOLVLM, lora_modules=adapters)
    if is_same:
        assert preflight(config).spec.adapters[0].name == "mine"
    else:
        with pytest.raises(StartupError, match=f"trained on {trained_on}"):
            preflight(config)


HEAD = {"base_model.model.lm_head.lora_A.weight": torch.ones(16, 96)}


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found | HEAD, "take no adapter here: lm_head"),
        (lambda found: found | {"base_model.model.norm.weight": torch.ones(1)}, "is no LoRA"),
        (lambda found: {k.replace(".1.", ".7."): v for k, v in found.items()}, "this model lacks"),
        (lambda found: {k: v.T.contiguous() for k, v in found.items()}, "for another model"),
        (lambda found: {k: v for k, v in found.items() if "lora_A" in k}, "for another model"),
        (lambda found: {k: v / 0 for k, v in found.items()}, "not finite"),
        (lambda found: {}, "holds no tensors"),
    ],
)
async def test_no_tensor_is_skipped(tiny_vlm, tuned, tmp_path, change, words):
    engine = AsyncEngine(tiny_vlm, lora_modules=edited(tuned[0] / "all", tmp_path, change))
    with pytest.raises(StartupError, match=f"adapter mine: .*{words}"):
        await engine.start()

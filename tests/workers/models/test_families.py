"""Each family, through the whole engine, equals a reference that shares no code with it."""

import asyncio
from typing import NamedTuple

import pytest

from support.clips import ask_about_video, clip, panning
from support.photos import ask, noise
from support.reference import TINY_TOLERANCE, Reference, answer_of, assert_greedy_equal
from support.tiny_cogvlm2 import CogVLM2Reference
from support.tiny_families import PUBLISHED
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.protocol import BLOCK_SIZE
from vergence.engine.sizing import memory
from vergence.engine.specs import read_spec
from vergence.frontend import AsyncEngine, SamplingParams, VergenceError
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import FLOAT32
from vergence.workers.hardware.buckets import decode_shapes, mixed_shapes
from vergence.workers.hardware.devices import Cpu

FRAME_RATE = 7
MIN_PATCHES = 128  # in an item of the wide image, in any family


class Case(NamedTuple):
    messages: list
    inputs: dict  # the reference's
    max_tokens: int = 12

    @property
    def prompt(self):
        return self.inputs["input_ids"][0].tolist()

    async def run(self, engine):
        greedy = {"temperature": 0, "max_tokens": self.max_tokens, "ignore_eos": True}
        return await answer_of(engine, self.messages, SamplingParams(logprobs=5, **greedy))


def cases_for(name, reference):
    """The first two differ only after their image."""

    def case(question, *images, **options):
        return Case(ask(question, *images), reference.inputs(question, images), **options)

    wide, tall = noise(1, (252, 140)), noise(2, (100, 230))
    cases = [
        case("What is this?", wide),
        case("Describe the picture.", wide),
        case("And here?", *([tall] if name == "cogvlm2" else [tall, wide])),
        case("No picture at all?"),
        # These start together and outgrow the KV cache, which forces preemption.
        *(case(f"{n} cats", noise(n, (70, 70)), max_tokens=100) for n in range(3, 7)),
    ]
    if name.startswith("gemma"):  # an answer may end before the next image is encoded
        cases += [case(f"{n} dogs", max_tokens=130) for n in range(4)]
    if name.startswith("gemma4"):
        video = clip(panning(31, (120, 84)), FRAME_RATE)
        inputs = reference.video_inputs("What happens?", video, FRAME_RATE)
        cases.append(Case(ask_about_video("What happens?", video), inputs))
    if name.startswith("qwen"):
        # The frames need no resizing, which the engine and the reference do differently.
        cell = 32 if name.startswith("qwen3") else 28
        video = clip(panning(31, (3 * cell, 2 * cell)), FRAME_RATE)
        inputs = reference.video_inputs("What happens?", video, FRAME_RATE, fps=2)
        cases.append(Case(ask_about_video("What happens?", video), inputs))
    return cases


def cache_gb_for(folder, tokens):
    decoder = read_spec(Checkpoint.open(folder)).decoder
    return tokens * sum(each.kv_bytes(FLOAT32, 0, 1) for each in decoder.attentions) / 2**30


def small_steps(name):
    """A step grows to hold a whole image of Gemma's, and a token of every other request."""
    options = {"max_num_batched_tokens": 19} | ({"max_num_seqs": 6} if "gemma" in name else {})
    return options | (
        {"mm_processor_kwargs": {"max_soft_tokens": 70, "num_frames": 3}}
        if "gemma4" in name
        else {}
    )


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", PUBLISHED)
async def test_chunked_cached_and_preempted(tiny, name, monkeypatch):
    monkeypatch.setattr(memory, "USUAL_WINDOWS", 1)  # or the windows' pool admits one at a time
    folder = tiny(name)
    reference = (CogVLM2Reference if name == "cogvlm2" else Reference)(folder)
    cases = cases_for(name, reference)
    room = max(len(case.prompt) + case.max_tokens for case in cases) + 2 * BLOCK_SIZE
    room += 2 * BLOCK_SIZE * name.startswith("gemma")  # for the window blocks of a step
    async with AsyncEngine(
        folder,
        dtype="float32",
        **small_steps(name),
        max_num_batched_patches=20,
        kv_cache_gb=cache_gb_for(folder, room),
    ) as engine:
        answers = [await case.run(engine) for case in cases[:2]]
        answers += await asyncio.gather(*(case.run(engine) for case in cases[2:]))
        stats, limits = engine.stats, engine.limits

    for case, answer in zip(cases, answers, strict=True):
        assert answer.usage.prompt_tokens == len(case.prompt)
        expected = reference.logprobs(case.inputs, answer.token_ids)
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)
    prompt, cached = cases[1].prompt, answers[1].usage.cached_tokens
    assert prompt[cached - 1] == prompt[cached] == reference.image_token_id
    assert stats.preemptions > 0
    assert limits.step_patches < MIN_PATCHES  # so the encoder ran in pieces


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe", "gemma4_moe", "gemma4_e", "cogvlm2"])
async def test_mixed_steps_padded_as_for_a_gpu_s_graphs(tiny, name, monkeypatch):
    replayed = set()

    def record(ops, forward):
        return lambda: replayed.add(len(result := forward())) or result

    def as_on_a_gpu(cpu, limits):
        return decode_shapes(limits) + mixed_shapes(limits, rank_weights=1)

    monkeypatch.setattr(CpuOps, "record", record)
    monkeypatch.setattr(Cpu, "recorded_shapes", as_on_a_gpu)
    reference = (CogVLM2Reference if name == "cogvlm2" else Reference)(folder := tiny(name))
    cases = [case._replace(max_tokens=12) for case in cases_for(name, reference)]
    options = small_steps(name) | {"max_num_batched_tokens": 70}
    async with AsyncEngine(folder, dtype="float32", **options) as engine:
        answers = await asyncio.gather(*(case.run(engine) for case in cases))
    for case, answer in zip(cases, answers, strict=True):
        expected = reference.logprobs(case.inputs, answer.token_ids)
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)
    assert replayed & {32, 64, 70}


@pytest.mark.usefixtures("in_process")
async def test_a_server_that_takes_no_media_answers_text_the_same(tiny):
    reference = Reference(folder := tiny("qwen3_vl"))
    image, _, _, text, *_ = cases_for("qwen3_vl", reference)
    no_media = {"image": 0, "video": 0}
    async with AsyncEngine(folder, dtype="float32", limit_mm_per_prompt=no_media) as engine:
        answer = await text.run(engine)
        with pytest.raises(VergenceError, match="limit-mm-per-prompt"):
            await image.run(engine)
    assert_greedy_equal(answer, reference.logprobs(text.inputs, answer.token_ids), TINY_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "step_patches"),
    [
        ("cogvlm2", "weights", None),  # only rank 0 updates its slices of hidden states in place
        ("internvl-qwen2-6B", "weights", 20),  # its QK norm spans the ranks' heads
        ("internvl-qwen2-6B", "data", 20),
        ("qwen2_5_vl", "weights", 20),  # three heads, so one rank has fewer
        ("qwen2_5_vl", "data", 20),  # the ranks divide the windows of one image
        ("qwen3_vl", "data", 20),
        ("qwen3_5_moe", "data", 20),
        ("gemma4_moe", "data", 20),
        ("gemma4_e", "weights", 20),
    ],
)
async def test_two_ranks_share_the_encoder(tiny, name, mode, step_patches):
    reference = (CogVLM2Reference if name == "cogvlm2" else Reference)(folder := tiny(name))
    cases = cases_for(name, reference)[:3]
    async with AsyncEngine(
        folder,
        dtype="float32",
        tensor_parallel_size=2,
        mm_encoder_tp_mode=mode,
        **small_steps(name),
        max_num_batched_patches=step_patches,
    ) as engine:
        answers = await asyncio.gather(*(case.run(engine) for case in cases))
    for case, answer in zip(cases, answers, strict=True):
        expected = reference.logprobs(case.inputs, answer.token_ids)
        assert_greedy_equal(answer, expected, TINY_TOLERANCE)

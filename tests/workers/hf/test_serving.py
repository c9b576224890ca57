"""A model on transformers' own code has the engine's features, and its guarantees."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from support.pdfs import file_part, scan
from support.photos import ask, noise, photo
from support.reference import answer_of, downloaded
from support.tiny import SMOLVLM
from vergence.frontend import AsyncEngine, SamplingParams, VergenceError
from vergence.frontend.cli import main

GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}
PARAMS = SamplingParams(**GREEDY, max_tokens=4)
PUBLISHED = Path(os.environ.get("VERGENCE_CHECKPOINTS", "unset"), "GLM-OCR/config.json")


@pytest.mark.usefixtures("in_process")
async def test_caches_pages_and_bad_prompts_in_the_default_precision(tiny_type):
    page, text = noise(1, (280, 224)), {"type": "text", "text": "Read it."}
    async with AsyncEngine(str(tiny_type("glm_ocr")), max_model_len=400) as engine:
        first = await answer_of(engine, ask(text["text"], page), PARAMS)
        as_pdf = [{"role": "user", "content": [file_part(scan(page)), text]}]
        again = await answer_of(engine, as_pdf, PARAMS)
        assert again.logprobs == first.logprobs
        assert again.usage.cached_tokens > first.usage.prompt_tokens - 17

        moved = [{"role": "system", "content": [text]}, *ask("And now?", page)]
        assert (await answer_of(engine, moved, PARAMS)).usage.cached_tokens == 0
        assert engine.stats.encoded_items == 1

        with pytest.raises(VergenceError, match="context length is 400 tokens"):
            await answer_of(engine, ask("Both?", *[noise(2, (560, 448))] * 2), PARAMS)
        with pytest.raises(VergenceError, match="placeholder"):
            await answer_of(engine, ask("<|image_token|>" * 2, page), PARAMS)


@pytest.mark.slow
async def test_a_stream_resumes_after_its_worker_is_killed(tiny_type):
    params, others = SamplingParams(**GREEDY, max_tokens=600), {*psutil.Process().children(True)}
    messages = ask("What is this?", noise(1))
    async with AsyncEngine(str(tiny_type("llava"))) as engine:
        expected = await answer_of(engine, messages, params)
        ours = {*psutil.Process().children(True)} - others
        (worker,) = (each for each in ours if "worker 0" in " ".join(each.cmdline()))
        async with engine.open_chat(messages, params) as generation:
            tokens = []
            async for delta in generation:
                if not tokens:
                    worker.kill()
                tokens += delta.token_ids
        assert tokens == expected.token_ids
        assert engine.restarts == 1


@pytest.mark.usefixtures("in_process")
@pytest.mark.skipif(not PUBLISHED.exists(), reason="VERGENCE_CHECKPOINTS names no folder")
def test_plan_counts_the_weights_of_a_published_config(tiny_type, tmp_path, capsys):
    """The processor and its token ids are the tiny model's."""
    folder = shutil.copytree(tiny_type("glm_ocr"), tmp_path / "model")
    ids = {k: v for k, v in json.loads((folder / "config.json").read_text()).items() if "_id" in k}
    (folder / "config.json").write_text(json.dumps(json.loads(PUBLISHED.read_text()) | ids))
    flags = ["--dtype", "bfloat16", "--device", "cuda", "--memory-gb", "24", "--json"]
    assert main(["plan", str(folder), *flags]) == 0
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    plan = json.loads(capsys.readouterr().out)
    assert plan["weights_bytes"] == pytest.approx(2 * count, rel=0.03)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("model", [SMOLVLM, "ibm-granite/granite-docling-258M"])
async def test_real_weights_equal_the_native_family(model):
    options = {"dtype": "float32", "mm_processor_kwargs": {"size": {"longest_edge": 512}}}
    messages, params = (
        ask("What is this?", photo("page.png")),
        SamplingParams(**GREEDY, max_tokens=8),
    )
    answers = []
    for implementation in ("auto", "transformers"):
        async with AsyncEngine(downloaded(model), model_impl=implementation, **options) as engine:
            answers.append(await answer_of(engine, messages, params))
    native, generic = ([token.logprob for token in each.logprobs] for each in answers)
    assert answers[1].token_ids == answers[0].token_ids
    assert generic == pytest.approx(native, abs=1e-3)

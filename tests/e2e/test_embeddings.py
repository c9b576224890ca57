"""Embeddings equal transformers' hidden state, and sentence-transformers' where it has files."""

import json
import warnings
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from tokenizers import processors

from support.adapters import adapted
from support.photos import ask, encoded, noise, photo
from support.reference import Reference, downloaded
from support.rig import run_command, thread_server
from support.serving import http, sdk
from support.tiny import SMOLVLM, save_tiny_text_model
from support.tiny_families import PUBLISHED
from vergence.engine.config import EngineConfig
from vergence.frontend import (
    AsyncEngine,
    Engine,
    InvalidImage,
    StartupError,
    UnsupportedParameter,
)
from vergence.frontend.startup import preflight

TEXT, IMAGE = "It is a cat on the table. " * 5, noise(1, (130, 70))
EMBED = {"convert": "embed", "dtype": "float32"}


def assert_equal(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.array(actual), np.array(expected), atol=tolerance)


@torch.no_grad()
def last_state(reference, inputs):
    return reference.model.model(**inputs).last_hidden_state[0, -1].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def with_end_token(tokenizer):
    """As Qwen's embedding models have it."""
    end = [("<|im_end|>", tokenizer.convert_tokens_to_ids("<|im_end|>"))]
    tokenizer._tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", None, end)


def sentence_model(folder, target, mode, normalize=True, prompts=None, **transformer):
    """Saves the model as sentence-transformers does: without its head."""
    with warnings.catch_warnings(action="ignore"):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        first = modules.Transformer(str(folder), **transformer)
        with_end_token(first.tokenizer)
        stages = [first, modules.Pooling(first.get_embedding_dimension(), pooling_mode=mode)]
        model = SentenceTransformer(
            modules=stages + [modules.Normalize()] * normalize,
            prompts=prompts,
            default_prompt_name=prompts and "default",
            device="cpu",
        )
        model.save(str(target), create_model_card=False)
    return model.eval()


@pytest.fixture(scope="module")
def reference(tiny_vlm):
    return Reference(tiny_vlm)


@pytest.fixture(scope="module")
def embedding_server(tiny_vlm):
    flags = ["--runner", "pooling", "--dtype", "float32", "--served-model-name", "tiny"]
    flags += ["--max-model-len", "256", "--max-num-batched-tokens", "40"]
    with thread_server(tiny_vlm, *flags) as server:
        yield server


@pytest.fixture
def embed(embedding_server):
    with sdk(embedding_server) as client:
        yield lambda text, **fields: client.embeddings.create(
            model="tiny", input=text, extra_body=fields
        )


def test_texts_in_each_of_openai_s_forms(embed, reference):
    texts = [TEXT, "A cat", TEXT + "And a dog."]
    inputs = [reference.processor.tokenizer(text, return_tensors="pt") for text in texts]
    states = [last_state(reference, each) for each in inputs]
    ids = [each["input_ids"][0].tolist() for each in inputs]
    reply = embed(texts)  # the SDK asks for base64
    assert_equal([each.embedding for each in reply.data], [*map(unit, states)])
    assert reply.usage.total_tokens == sum(map(len, ids))
    assert reply.usage.prompt_tokens_details["cached_tokens"]
    assert_equal(embed(ids).data[1].embedding, unit(states[1]))
    assert_equal(embed(ids[1], dimensions=8).data[0].embedding, unit(states[1][:8]))
    assert_equal(
        embed("A cat", normalize=False, encoding_format="float").data[0].embedding, states[1]
    )
    assert embed("<|im_end|><image>").usage.total_tokens > 10  # it stays text
    assert embed([1] * 256).data


def test_images_come_as_messages_and_use_both_caches(embedding_server, reference):
    def embed(messages):
        body = {"messages": messages, "add_generation_prompt": True}
        return web.post("/v1/embeddings", json=body).raise_for_status().json()

    with http(embedding_server) as web:
        for text in ("What?", "And what else?"):
            reply = embed(ask(text, IMAGE))
            expected = last_state(reference, reference.inputs(text, [IMAGE]))
            assert_equal(reply["data"][0]["embedding"], unit(expected))
        details = reply["usage"]["prompt_tokens_details"]
        assert details["cached_tokens"] > details["image_tokens"] - 16 > 0
        refusal = web.post("/v1/chat/completions", json={"messages": ask("Hi")})
        assert (refusal.status_code, "/v1/embeddings" in refusal.text) == (400, True)
        health = web.get("/health").json()
        assert health["open_requests"] == health["used_kv_blocks"] == 0


@pytest.mark.parametrize(
    ("given", "fields", "param", "words"),
    [
        ("", {}, "input", "not empty"),
        ([], {}, "input", "not empty"),
        (["Hi", ""], {}, "input[1]", "empty"),
        (["Hi", None], {}, "input", "must be a text"),
        ([[1] * 257], {}, "input[0]", r"is 256 tokens.* has 257 input tokens\. To make it fit"),
        ([10**6], {}, "input[0]", "this model's ids"),
        (None, {"messages": [{"role": "user", "content": []}]}, "messages", "nothing to embed"),
        ("Hi", {"dimensions": 97}, "dimensions", "from 1 to 96"),
        ("Hi", {"embed_dtype": "float16"}, "embed_dtype", "not supported"),
    ],
)
def test_a_refusal_names_the_cause(embed, given, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        embed(given, **fields)
    assert refusal.value.param == param


@pytest.mark.usefixtures("in_process")
def test_python_takes_images_texts_and_adapters(tiny_vlm, reference, tmp_path):
    tuned = adapted(tiny_vlm, tmp_path / "tuned", 1)
    IMAGE.save(path := tmp_path / "a.png")
    items = [IMAGE, path, encoded(IMAGE), ask("", IMAGE), b"no image", ("What?", IMAGE)]
    with Engine(tiny_vlm, **EMBED, lora_modules=[f"tuned={tmp_path / 'tuned'}"]) as engine:
        for model, adapter in [(reference, None), (tuned, "tuned")]:
            *alone, failed, both = engine.embed(
                iter(items), add_generation_prompt=True, adapter=adapter
            )
            assert_equal(alone, [unit(last_state(model, model.inputs("", [IMAGE])))] * 4)
            assert_equal(both, unit(last_state(model, model.inputs("What?", [IMAGE]))))
            assert isinstance(failed, InvalidImage)
        stats = engine._engine.stats
    assert stats.batched_sequences > stats.batches
    assert stats.encoded_items == 2 * reference.inputs("", [IMAGE])["pixel_values"].shape[1]


@pytest.mark.usefixtures("in_process")
async def test_qwen3_vl_embedding_s_layout_needs_no_flag(tmp_path):
    base, prompts = PUBLISHED["qwen3_vl"](tmp_path / "base"), {"default": "Represent the input."}
    template = {"chat_template": {"add_generation_prompt": True}}
    model = sentence_model(
        base, tmp_path / "st", "lasttoken", True, prompts, processing_kwargs=template
    )
    image = noise(1, (128, 96))  # of a size that is not changed, since that is done differently
    async with AsyncEngine(tmp_path / "st", dtype="float32") as engine:
        vectors = await engine.embed([TEXT, image, (TEXT, image)])
    assert_equal(vectors, [model.encode(x) for x in (TEXT, image, {"image": image, "text": TEXT})])


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("mode", ["mean", "lasttoken"])
async def test_a_text_model_without_a_head_pools_as_its_files_say(tmp_path, mode):
    base = save_tiny_text_model(tmp_path / "base", "qwen3", tie_word_embeddings=False)
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    settings = {"modality_config": text, "module_output_name": "token_embeddings"}
    model = sentence_model(base, tmp_path / "st", mode, False, {"default": "Query: "}, **settings)
    texts = [TEXT, TEXT + "Yes.", "A cat"]
    async with AsyncEngine(tmp_path / "st", dtype="float32", max_num_batched_tokens=19) as engine:
        assert_equal(await engine.embed(texts), model.encode(texts))


@pytest.mark.parametrize(
    ("modules", "pooling", "words"),
    [
        (["Pooling", "Dense"], {"pooling_mode_lasttoken": True}, "a Dense module"),
        (["Pooling"], {"pooling_mode_cls_token": True, "pooling_mode_lasttoken": False}, "cls"),
        (["Pooling"], {"pooling_mode": ["mean", "max"]}, "mean, max"),
    ],
)
def test_other_pooling_is_refused(tiny_llm, tmp_path, modules, pooling, words):
    (tmp_path / "config.json").write_text(Path(tiny_llm, "config.json").read_text())
    listed = [{"type": f"sentence_transformers.models.{x}", "path": x} for x in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text(json.dumps(pooling))
    with pytest.raises(StartupError, match=words):
        preflight(EngineConfig(model=str(tmp_path)))
    assert not preflight(EngineConfig(model=str(tmp_path), convert="none")).spec.pooling


@pytest.mark.usefixtures("in_process")
async def test_a_model_that_generates_names_the_flag(tiny_llm):
    async with AsyncEngine(tiny_llm) as engine:
        with pytest.raises(UnsupportedParameter, match="--convert embed"):
            await engine.embed(["Hi"])


def test_the_batch_command_embeds_a_folder_or_its_own_lines(tiny_vlm, tmp_path):
    (tmp_path / "photos").mkdir()
    IMAGE.save(tmp_path / "photos/a.png")
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": "photos/a.png"}]}]
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": ["Hi", messages]}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    vectors = []
    for name in ("photos", "in.jsonl"):
        out, flags = tmp_path / f"{name}.out", ["--model", tiny_vlm, "--convert", "embed"]
        assert run_command("batch", tmp_path / name, "-o", out, *flags) == 0
        vectors.append(json.loads(out.read_text())["response"]["body"]["data"][-1]["embedding"])
    assert vectors[0] == vectors[1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"model_impl": "transformers"}])
async def test_on_two_ranks_and_on_transformers_own_code(tmp_path, options):
    reference = Reference(folder := PUBLISHED["qwen3_vl"](tmp_path))
    async with AsyncEngine(folder, **EMBED, **options) as engine:
        (vector,) = await engine.embed([(TEXT, IMAGE)], add_generation_prompt=True)
    assert_equal(vector, unit(last_state(reference, reference.inputs(TEXT, [IMAGE]))))


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
async def test_on_real_weights():
    reference, size = Reference(downloaded(SMOLVLM)), {"size": {"longest_edge": 512}}
    image = photo("coffee.png")
    async with AsyncEngine(SMOLVLM, **EMBED, mm_processor_kwargs=size) as engine:
        (vector,) = await engine.embed([("What?", image)], add_generation_prompt=True)
    assert_equal(vector, unit(last_state(reference, reference.inputs("What?", [image], **size))))

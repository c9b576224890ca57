"""Command lines from real LMDeploy and vLLM deployments, with only the program's name changed.

The test servers append a free port on loopback, which overrides the address in the line.
"""

import json
import re

import pytest

from support.photos import ask, noise
from support.quantized_writers import SCHEMES, copy_quantized, load_config, save_config
from support.rig import thread_server
from support.serving import CHAT, http, sdk
from support.tiny_families import PUBLISHED
from vergence.bench.server import LocalServer
from vergence.frontend.cli import main

FOUR_TOKENS = {"max_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = PUBLISHED["qwen2_vl"](tmp_path_factory.mktemp("qwen"))
    save_config(folder, load_config(folder) | {"max_position_embeddings": 131072})
    return folder


def context_lengths(server):
    with sdk(server) as client:
        return {model.id: model.max_model_len for model in client.models.list()}


def usage(server, model, messages):
    with sdk(server) as client:
        reply = client.chat.completions.create(model=model, messages=messages, **FOUR_TOKENS)
    assert (reply.model, reply.usage.completion_tokens) == (model, 4)
    return reply.usage


def histogram(server, name):
    """The sum and the count of a Prometheus histogram."""
    with http(server) as web:
        metrics = web.get("/metrics").text
    found = dict(re.findall(rf"^vergence:{name}_(sum|count)\S* (\S+)$", metrics, re.MULTILINE))
    return float(found["sum"]), float(found["count"])


def assert_prefill_is_not_chunked(server, model):
    """With the default token budget, prefill would take six steps, and decode three more."""
    assert usage(server, model, ask("z" * 3000, noise(1))).prompt_tokens_details.image_tokens
    tokens, steps = histogram(server, "iteration_tokens_total")
    assert tokens > 3000
    assert steps < 6


def worker_count(server):
    return sum(name.startswith("worker") for name in server.processes())


@pytest.mark.slow
def test_lmdeploy_with_awq_on_four_ranks(qwen, tmp_path):
    copy_quantized(qwen, SCHEMES["awq"], tmp_path)
    flags = (
        "--backend turbomind --model-format awq --tp 4 --server-name 0.0.0.0 --server-port 8086 "
        "--model-name m --session-len 32776 --num-tokens-per-iter 8192"
    ).replace("0.0.0.0", "127.0.0.1")
    with LocalServer("api_server", str(tmp_path), *flags.split()) as server:
        assert_prefill_is_not_chunked(server, "m")
        assert context_lengths(server) == {"m": 32776}
        assert worker_count(server) == 4
        assert "Ignoring --backend" in server.log
        assert "awq w4a16" in server.log


def test_lmdeploy_with_a_small_cache_a_long_context_and_a_template(tiny_vlm, tmp_path, capsys):
    pieces = {"model_name": "mine", "user": "[U]", "eoh": "<|im_end|>", "assistant": "[A]"}
    (template := tmp_path / "t.json").write_text(json.dumps(pieces))
    flags = (
        "--quant-policy 8 --cache-max-entry-count 0.5 --rope-scaling-factor 3.0 "
        "--enable-prefix-caching --vision-max-batch-size 128 --log-level INFO --chat-template"
    )
    line = ["api_server", tiny_vlm, *flags.split(), str(template)]
    assert main(["plan", *line, "--memory-gb", "4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    taken = plan["weights_bytes"] + plan["activation_bytes"] + plan["media_bytes"]
    assert plan["kv_cache_bytes"] == pytest.approx((0.9 * 2**32 - taken) / 2, rel=0.01)
    assert plan["kv_bytes_per_token"] < 2 * 2 * 2 * 16 * 2  # what a 16-bit KV cache would take

    with thread_server(*line) as server, http(server) as web:
        assert context_lengths(server) == {tiny_vlm: 3 * 4096}
        templated = web.post("/tokenize", json={"messages": ask("Hi")}).json()
        raw = web.post("/tokenize", json={"prompt": "[U]Hi<|im_end|>[A]"}).json()
        assert templated["tokens"] == raw["tokens"]
        long_prompt = ask("z" * 4200, *map(noise, range(4)))
        first, again = usage(server, tiny_vlm, long_prompt), usage(server, tiny_vlm, long_prompt)
        assert first.prompt_tokens_details.cached_tokens == 0
        assert again.prompt_tokens_details.cached_tokens > 4096
        assert histogram(server, "vision_batch_size") == (
            20,
            1,
        )  # the default limit is 16


@pytest.mark.slow
def test_vllm_with_two_names_on_two_ranks(qwen):
    flags = (
        "--trust-remote-code --max-model-len 128000 --max-num-batched-tokens 128000 "
        "--max-seq-len-to-capture 128000 --gpu-memory-utilization 0.95 --max-num-seqs 64 "
        "--served-model-name A B --limit-mm-per-prompt image=50,video=2 -tp 2 "
        "--disable-mm-preprocessor-cache"
    )
    with LocalServer(qwen, *flags.split()) as server, http(server) as web:
        assert context_lengths(server) == {"A": 128000, "B": 128000}
        assert worker_count(server) == 2
        assert_prefill_is_not_chunked(server, "A")
        assert re.findall(r"Ignoring (\S+)\.", server.log) == [
            "--trust-remote-code",
            "--max-seq-len-to-capture",
        ]
        images = [noise(seed) for seed in range(51)]
        one, fifty = (
            usage(server, "A", ask("?", images[0])),
            usage(server, "B", ask("?", *images[1:])),
        )
        assert (
            fifty.prompt_tokens_details.image_tokens == 50 * one.prompt_tokens_details.image_tokens
        )
        refused = web.post(CHAT, json={"model": "A", "messages": ask("?", *images)})
        assert refused.json()["error"]["code"] == "too_many_images"

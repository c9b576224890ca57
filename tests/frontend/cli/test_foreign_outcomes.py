"""A flag of vLLM or LMDeploy is honoured, harmless, warned of, or refused with a way forward."""

import os

import pytest

pytestmark = pytest.mark.regression


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--quant-policy int8 --async 0", {"quant_policy": 8, "async_scheduling": False}),
        ("--quant-policy none --generation-config lmdeploy", {"generation_config": "none"}),
        ("--revision v2 --tokenizer-revision v2", {"revision": "v2"}),
        ("--max-num-queued-reqs 9 -sc.method ngram", {"max_queued_requests": 9}),
    ],
)
def test_newer_names_are_honoured(read, flags, expected):
    assert read(flags) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--disable-metrics",
        "--enable-abort-handling",
        "--cudagraph-capture-batch-sizes 1 2 4",
        "--kv-cache-dtype bfloat16",
        "--disable-sliding-window",
        "--stream-interval 4",
        "--scheduling-policy priority",
        "--safetensors-load-strategy eager",
    ],
)
def test_a_harmless_flag_gets_a_notice(read, capsys, flags):
    assert read(flags) == {}
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "way_forward"),
    [
        ("--device-ids 2,3", "CUDA_VISIBLE_DEVICES"),
        ("--trust-request-chat-template", "--chat-template"),
        ("--dllm-block-length 4", "Keep the other engine"),
        ("-dpl 2", "Use -dp"),
    ],
)
def test_a_flag_that_changes_results_is_refused_with_a_way_forward(refusal, flags, way_forward):
    message = refusal(flags)
    assert f"Cannot honour {flags.split()[0]}" in message
    assert way_forward in message


@pytest.mark.parametrize(
    ("flag", "same", "other", "effect"),
    [
        ("--tool-call-parser", "llama3_json", "mistral", "stay in content"),
        ("--reasoning-parser", "qwen3", "granite", "stay in content"),
        ("--guided-decoding-backend", "auto", "xgrammar:disable-any-whitespace", "may differ"),
    ],
)
def test_a_parser_that_we_lack_gets_a_warning(read, capsys, flag, same, other, effect):
    assert read(f"{flag} {other}") == {}
    warning = capsys.readouterr().err
    assert f"Warning: Cannot honour {flag}" in warning
    assert effect in warning
    assert read(f"{flag} {same}") == {}
    assert capsys.readouterr().err == ""


def test_a_bare_hf_token_means_the_stored_login(read):
    os.environ["HF_TOKEN"] = "stored"
    for line in ("a/b --hf-token", "--hf-token --model a/b", "a/b --hf-token=True"):
        assert (read(line), os.environ["HF_TOKEN"]) == ({"model": "a/b"}, "stored")
    assert (read("--hf-token given a/b"), os.environ["HF_TOKEN"]) == ({"model": "a/b"}, "given")

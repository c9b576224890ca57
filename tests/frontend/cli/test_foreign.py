"""Whole command lines of vLLM and LMDeploy."""

import os
import shutil
import subprocess
import sys

import pytest

from vergence.frontend.cli.foreign import split_rows
from vergence.frontend.cli.foreign_flags import IGNORED, REFUSED

LINES = [
    (
        "Qwen/Qwen2.5-VL-72B-Instruct-AWQ --dtype float16 --tensor_parallel_size 8 "
        "--cpu-offload-gb 0 --gpu-memory-utilization 0.80 --api-key abc --enable-prefix-caching "
        "--enable-auto-tool-choice --tool-call-parser hermes --data-parallel-size 1 -pp 1 -O3 "
        "--tokenizer Qwen/Qwen2.5-VL-72B-Instruct-AWQ/ --tokenizer-mode auto --task generate",
        {
            "model": "Qwen/Qwen2.5-VL-72B-Instruct-AWQ",
            "dtype": "float16",
            "tensor_parallel_size": 8,
            "gpu_memory_utilization": 0.8,
            "api_key": ["abc"],
            "convert": "none",
        },
    ),
    (
        "--model q --mm-encoder-tp-mode data --limit-mm-per-prompt.video 0 --async-scheduling "
        "--mm-processor-cache-type shm --enable-chunked-prefill False --no-enable-lora --seed 0 "
        """--no-enable-log-requests --revision main --allowed-methods '["*"]' -cc.mode=3 """
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 5}' """
        "--kv-cache-memory-bytes 2G",
        {
            "model": "q",
            "mm_encoder_tp_mode": "data",
            "limit_mm_per_prompt": {"video": 0},
            "disable_log_requests": True,
            "num_speculative_tokens": 5,
            "kv_cache_gb": 2,
            "revision": "main",
        },
    ),
    (
        """q --rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --rope-theta 1e6 """
        """--hf-overrides '{"a": 1}' --language-model-only --limit-mm-per-prompt image=1""",
        {
            "model": "q",
            "hf_overrides": {
                "rope_scaling": {"rope_type": "yarn", "factor": 4},
                "rope_theta": 1e6,
                "a": 1,
            },
            "limit_mm_per_prompt": {"image": 1, "video": 0},
        },
    ),
    (
        "api_server OpenGVLab/InternVL3-8B --chat-template internvl2_5 --server-port 23333 --tp 1 "
        "--backend pytorch --eager-mode --cache-block-seq-len 64 --max-prefill-token-num 2048 "
        "--max-concurrent-requests 9 --max-batch-size 4 --allow-headers * --quant-policy 0",
        {
            "model": "OpenGVLab/InternVL3-8B",
            "chat_template": "internvl2_5",
            "port": 23333,
            "enforce_eager": True,
            "max_num_batched_tokens": 2048,
            "max_num_seqs": 4,
        },
    ),
    (
        "api_server i --backend turbomind --model-format awq --tp 4 --server-name 0.0.0.0 "
        "--server-port 8086 --model-name m --session-len 32776 --num-tokens-per-iter 8192",
        {
            "model": "i",
            "quantization": "awq",
            "tensor_parallel_size": 4,
            "host": "0.0.0.0",
            "port": 8086,
            "served_model_name": ["m"],
            "max_model_len": 32776,
            "max_num_batched_tokens": 8192,
        },
    ),
]


@pytest.mark.parametrize(("line", "expected"), LINES, ids=range(len(LINES)))
def test_whole_command_lines_are_translated(read, line, expected):
    assert read(line) == expected


def with_dummy_value(name, value):
    return f"{name} 7" if value else name


def test_an_ignored_flag_changes_nothing_and_says_so(read, capsys):
    flags = list(split_rows(IGNORED.values()))
    assert read(" ".join(with_dummy_value(*flag) for flag in flags) + " a/b") == {"model": "a/b"}
    notices = capsys.readouterr().err.replace(",", " ").replace(". ", " ").split()
    assert {name for name, _ in flags} <= set(notices)


def test_one_error_names_every_refused_flag(refusal):
    flags = list(split_rows(REFUSED.values()))
    message = refusal("a/b " + " ".join(with_dummy_value(*flag) for flag in flags))
    assert {name for name, _ in flags} <= set(message.replace(",", " ").replace(". ", " ").split())


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--lora-target-modules a b", "An adapter is applied whole"),
        ("--uds /run/socket", "reverse proxy"),
        ("--allow-methods GET", "reverse proxy"),
        ("--tokenizer c/d", "Put the files you want in its folder"),
        ("--tokenizer-mode mistral", "Cannot honour --tokenizer-mode"),
        ("--revision v2 --tokenizer-revision main", "Cannot honour --tokenizer-revision"),
        ("--pipeline-parallel-size 2", "Use -tp"),
        ("--enable-prompt-embeds", "Only text, a token at a time"),
        ("--kv-cache-dtype fp8", "int8 is as small"),
        ("--quant-policy 4", "not one of 0, 8. There is no 4-bit"),
        ("--quantization bitsandbytes", "serve a checkpoint that is already"),
        ("--rope-scaling yarn", "Bad value for --rope-scaling"),
    ],
)
def test_what_would_change_answers_or_access_is_refused(refusal, flags, phrase):
    assert phrase in refusal(f"a/b {flags}")


def test_an_unknown_speculation_method_and_lmdeploys_port_get_notices(read, capsys):
    assert read("""api_server --speculative-config '{"method": "eagle", "model": "e"}'""") == {}
    notices = capsys.readouterr().err
    assert "Ignoring --speculative-config" in notices
    assert "--server-port 23333" in notices


def test_the_download_folder_is_the_hubs_cache(tiny_llm, tmp_path):
    commit, repository = "0" * 40, tmp_path / "models--owner--name"
    shutil.copytree(tiny_llm, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    command = [sys.executable, "-m", "vergence.frontend.cli", "plan", "owner/name"]
    command += ["--download-dir", str(tmp_path), "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "4096" in subprocess.check_output(command, env=offline, text=True, timeout=120)

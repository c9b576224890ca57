"""Our own flags: their names, the forms of their values, and the help."""

import os
import re

import pytest

from vergence.frontend.cli import main

# Each promised flag: its names, a value as typed, and the option that results.
PROMISED = [
    ("--host --server-name", "::1", "::1"),
    ("--port --server-port", "9", 9),
    ("--api-key --api-keys", "a b", ["a", "b"]),
    ("--served-model-name --model-name", "A B", ["A", "B"]),
    ("--allowed-origins --allow-origins", "*", ["*"]),
    ("--model", "a/b", "a/b"),
    ("--device", "cpu", "cpu"),
    ("--dtype", "bfloat16", "bfloat16"),
    ("--quantization --model-format -q", "awq", "awq"),
    ("--max-model-len --session-len", "99", 99),
    ("--max-num-seqs --max-batch-size", "3", 3),
    ("--max-num-batched-tokens --num-tokens-per-iter", "77", 77),
    ("--vision-max-batch-size", "5", 5),
    ("--gpu-memory-utilization", ".5", 0.5),
    ("--cache-max-entry-count", "0.25", 0.25),
    ("--kv-cache-gb", "3", 3),
    ("--kv-cache-dtype", "int8", "int8"),
    ("--quant-policy", "8", 8),
    ("--rope-scaling-factor", "2.5", 2.5),
    ("--hf-overrides", """'{"a_b": [1]}'""", {"a_b": [1]}),
    ("--generation-config", "none", "none"),
    ("--tensor-parallel-size -tp --tp", "2", 2),
    ("--distributed-executor-backend", "ray", "ray"),
    ("--enforce-eager --eager-mode", "", True),
    ("--enable-prefix-caching", "false", False),
    ("--limit-mm-per-prompt", "image=50,video=2", {"image": 50, "video": 2}),
    ("--mm-processor-kwargs", """'{"max_pixels": 9}'""", {"max_pixels": 9}),
    ("--disable-mm-preprocessor-cache", "", True),
    ("--chat-template", "t_1.json", "t_1.json"),
    ("--truncation", "auto", "auto"),
    ("--literal-placeholders", "", True),
    ("--stall-timeout", "5", 5),
    ("--request-timeout", "6", 6),
    ("--max-queued-requests", "7", 7),
    ("--drain-timeout --shutdown-timeout", "0", 0),
    ("--allowed-media-domains", "a.test b.test", ["a.test", "b.test"]),
    ("--allowed-local-media-path", "photos", "photos"),
    ("--data-dir", "jobs", "jobs"),
    ("--log-level", "debug", "DEBUG"),
]


@pytest.mark.parametrize(("names", "typed", "value"), PROMISED, ids=[row[0] for row in PROMISED])
def test_each_name_sets_its_option_and_no_other(read, names, typed, value):
    option = names.split()[0][2:].replace("-", "_")
    for name in (*names.split(), f"--{option}"):
        assert read(f"{name} {typed}") == {option: value}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-model-len 32k", {"max_model_len": 32000}),
        ("--max-model-len=32K", {"max_model_len": 32768}),
        ("--max-model-len 25.6k -tp=2", {"max_model_len": 25600, "tensor_parallel_size": 2}),
        ("--max-model-len -1 --num-tokens-per-iter 0 --chat-template hf", {}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype float --log-level warn", {"dtype": "float32", "log_level": "WARNING"}),
        ("-q awq_marlin --load-format safetensors", {"quantization": "awq"}),
        ("--generation-config vllm", {"generation_config": "none"}),
        ("--mm-processor-cache-gb 0", {"mm_processor_cache_gb": 0}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enforce-eager=True a/b", {"enforce_eager": True, "model": "a/b"}),
        ("--enforce-eager a/b", {"enforce_eager": True, "model": "a/b"}),
        ("""--allowed-origins '["a", "b"]'""", {"allowed_origins": ["a", "b"]}),
        ("--api-key 123 --api-key [1]", {"api_key": ["123", "[1]"]}),
        (
            "--limit-mm-per-prompt.image 4 --limit_mm_per_prompt.video=0",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}},
        ),
        (
            """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "audio": 0}'""",
            {"limit_mm_per_prompt": {"image": 2}},
        ),
        (
            "--hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor 4",
            {"hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}},
        ),
    ],
)
def test_forms_of_values(read, line, expected):
    assert read(line) == expected


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("--max-model-length 9", "try --max-model-len"),
        ("--tensor-parallel 2", "try --tensor-parallel-size"),
        ("-port 9", "try --port"),
        ("-host 0.0.0.0", "try --host"),
        ("--zzzzz", "unknown flag --zzzzz (see"),
        ("--max-model-len 1.5", "not a whole number"),
        ("--max-num-seqs 0", "Check --max-num-seqs"),
        ("--gpu-memory-utilization nan", "Check --gpu-memory-utilization"),
        ("--api-key ''", "Check --api-key"),
        ("--host ''", "Check --host"),
        ("--limit-mm-per-prompt imgae=3", "Check --limit-mm-per-prompt"),
        ("--limit-mm-per-prompt 3", "neither JSON nor name=value"),
        ("--limit-mm-per-prompt.image --port 9", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "inside a value"),
        ("a/b --model c/d", "Two models"),
    ],
)
def test_mistakes_are_named(refusal, line, phrase):
    assert phrase in refusal(line)


def test_the_command_line_overrides_the_config_file(read, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: a/b\nport: 9\napi-key: [old, older]\nmax_model_len: 8K\nenforce-eager: true\n"
        "enable-prefix-caching: false\nlimit-mm-per-prompt: {image: 3}\ndata-dir:\nswap-space: 4\n"
    )
    saved = read(f"--config {file}")
    assert saved == {
        "model": "a/b",
        "port": 9,
        "api_key": ["old", "older"],
        "max_model_len": 8192,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 3},
    }
    changed = read(f"c/d --server-port 7 --config {file} --api-keys new")
    assert changed == saved | {"model": "c/d", "port": 7, "api_key": ["new"]}


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "cannot read"),
        ("a: [", "cannot read"),
        ("- port", "must have lines such as"),
        ("config: other.yaml", "no `config`"),
        ("prot: 9", "try --port"),
        ("enable-sleep-mode: true", "Cannot honour --enable-sleep-mode"),
    ],
)
def test_a_bad_config_file_is_refused(refusal, tmp_path, content, phrase):
    if content:
        (tmp_path / "f").write_text(content)
    assert phrase in refusal(f"--config {tmp_path / 'f'}")


def test_keys_in_the_environment(read):
    os.environ["VLLM_API_KEY"] = "theirs"
    assert read("") == {"api_key": ["theirs"]}
    assert read("--api-key given") == {"api_key": ["given"]}
    os.environ["VERGENCE_API_KEY"] = "ours"
    assert read("--api-key given") == {"api_key": ["given", "ours"]}


def test_an_unknown_command_is_named(capsys):
    assert main(["srve"]) == 2
    assert "unknown command srve" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["serve", "batch", "plan"])
def test_help_is_grouped_and_fits_80_columns(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    topics = dict(re.findall(r"^(\w+).*:\n((?:  .*\n)+)", text, re.MULTILINE))
    assert "--server-port" in topics["server"]
    assert "--kv-cache-gb" in topics["memory"]
    assert "--max-num-seqs" in topics["batching"]
    assert "-tp" in topics["parallelism"]
    assert "--log-level" in topics["logging"]
    assert all(name in text.replace("[no-]", "") for row in PROMISED for name in row[0].split())

"""How the flags of vLLM and LMDeploy are handled, apart from plain aliases of ours.

A row lists flags as they are typed. A word in capitals stands for any value, and ... for several.
"""

from collections.abc import Callable
from typing import Any

from ...engine.sizing.memory import GIB
from .values import mapping, whole_number

# What these control is automatic here, or does not apply. The key is the reason that is printed.
IGNORED = {
    "A checkpoint's code is never run": "--trust-remote-code, --code-revision REV",
    "There is one engine, and it picks its own kernels": (
        "--backend NAME, --attention-backend NAME, --mm-encoder-attn-backend NAME, "
        "--disable-cascade-attn, --disable-custom-all-reduce, --communicator NAME"
    ),
    "Decode steps are recorded at every length, unless --enforce-eager is given": (
        "--max-seq-len-to-capture N, --compilation-config JSON, -cc JSON, -O N, "
        "--cuda-graph-sizes ..., --cudagraph-capture-sizes ..., --max-cudagraph-capture-size N"
    ),
    "Tool calls are always on, and read in the Hermes format": (
        "--enable-auto-tool-choice, --tool-call-parser NAME"
    ),
    "Reasoning is recognised by itself": "--reasoning-parser NAME, --enable-reasoning",
    "Structured output always uses llguidance": (
        "--guided-decoding-backend NAME, --structured-outputs-config JSON"
    ),
    "Prefill is always chunked, to --max-num-batched-tokens": (
        "--enable-chunked-prefill, --disable-chunked-mm-input, --max-prefill-iters N, "
        "--max-num-partial-prefills N, --long-prefill-token-threshold N, --num-scheduler-steps N"
    ),
    "KV blocks have 16 tokens, and --kv-cache-gb sizes the cache": (
        "--block-size N, --cache-block-seq-len N, --num-gpu-blocks-override N, "
        "--use-v2-block-manager, --prefix-caching-hash-algo NAME"
    ),
    "Nothing is moved to host memory; a preempted request is recomputed": (
        "--swap-space GB, --cpu-offload-gb GB, --preemption-mode NAME"
    ),
    "Speculation is by prompt lookup, up to --num-speculative-tokens": (
        "--speculative-model NAME, --ngram-prompt-lookup-max N, --ngram-prompt-lookup-min N, "
        "--speculative-algorithm NAME, --speculative-draft-model NAME, "
        "--speculative-num-draft-tokens N"
    ),
    "The ranks always share out the images, and no supported model has experts": (
        "--mm-encoder-tp-mode NAME, --enable-expert-parallel"
    ),
    "Images stay where a message puts them, and their memory is always planned": (
        "--interleave-mm-strings, --skip-mm-profiling, --mm-processor-cache-type NAME"
    ),
    "Processes and threads are sized by themselves": (
        "--api-server-count N, -asc N, --disable-frontend-multiprocessing, "
        "--tokenizer-pool-size N, --max-parallel-loading-workers N, --disable-async-output-proc"
    ),
    "Give a request its own seed to make its answer repeatable": "--seed N",
    "A request may always ask for up to 20 logprobs": "--max-logprobs N",
    "Metrics, request ids and token details are always on": (
        "--enable-metrics, --enable-request-id-headers, --enable-prompt-tokens-details"
    ),
    "There is one log, set by --log-level, and it holds no prompts": (
        "--uvicorn-log-level NAME, --disable-uvicorn-access-log, --max-log-len N, "
        "--enable-log-outputs, --use-tqdm-on-load"
    ),
    "There is no Swagger page, and /openapi.json needs the API key": "--disable-fastapi-docs",
    "Keys travel in a header, so browsers need send no cookies": "--allow-credentials",
}

# Ignoring these would change answers, access or capacity. The key is the error message.
# A literal value, as in `--revision main`, matches what Vergence does anyway and is accepted.
REFUSED = {
    "There are no adapters. Merge yours into the weights, and serve that folder": (
        "--enable-lora, --lora-modules ..., --max-loras N, --max-lora-rank N, --max-cpu-loras N, "
        "--adapters ..."
    ),
    "The server speaks plain HTTP on a TCP port. Put a reverse proxy in front of it for this": (
        "--ssl, --ssl-keyfile FILE, --ssl-certfile FILE, --ssl-ca-certs FILE, --ssl-cert-reqs 0, "
        "--uds PATH, --root-path PATH, --middleware NAME, --allowed-methods *, --allow-methods *, "
        "--allowed-headers *, --allow-headers *"
    ),
    "The tokenizer and settings are the checkpoint's. Put the files you want in its folder": (
        "--tokenizer MODEL, --hf-config-path MODEL, --tokenizer-mode auto|hf|slow, "
        "--config-format auto|hf, --skip-tokenizer-init"
    ),
    "Only the main branch is fetched. Run `hf download MODEL --revision REV --local-dir DIR`, "
    "and serve DIR": "--revision main, --tokenizer-revision main",
    "A model is split only by tensor. Use -tp, over several hosts with "
    "--distributed-executor-backend ray": (
        "--pipeline-parallel-size 1, -pp 1, --nnodes 1, --node-rank 0, --ep 1, --cp 1, "
        "--decode-context-parallel-size 1"
    ),
    "A server is one whole replica. Start several, behind a load balancer": (
        "--data-parallel-size 1, -dp 1, --dp 1, --proxy-url URL, --role Hybrid, "
        "--kv-transfer-config JSON, --headless"
    ),
    "Only text generation is served. Keep the other engine for this": (
        "--task auto|generate, --runner auto|generate, --convert auto|none, "
        "--enable-prompt-embeds, --enable-mm-embeds"
    ),
    "No plug-in code is run. See structured_outputs and logit_bias among the request's fields": (
        "--logits-processors ..., --tool-parser-plugin FILE, --model-impl auto|vllm"
    ),
    "Sampling defaults are the checkpoint's. Edit its generation_config.json, or send the values "
    "with each request": "--override-generation-config JSON",
    "Send chat_template_kwargs with each request, or set them in a --chat-template": (
        "--default-chat-template-kwargs JSON"
    ),
    "A template gets a message's parts in order if it can read them. Leave this out": (
        "--chat-template-content-format auto|openai"
    ),
    "Choose frames with fps, max_frames or num_frames in --mm-processor-kwargs": (
        "--media-io-kwargs JSON, --video-pruning-rate 0"
    ),
    "Requests run in order of arrival, and batch jobs last. Use /v1/batches for what can wait": (
        "--scheduling-policy fcfs"
    ),
    "Replies have OpenAI's form, with raw logprobs. Leave this out, and adapt the client": (
        "--response-role assistant, --logprobs-mode raw_logprobs, --return-tokens-as-token-ids, "
        "--enable-force-include-usage"
    ),
    "The server is not controlled over HTTP. Stop it with SIGTERM": (
        "--enable-sleep-mode, --allow-terminate-by-client"
    ),
    "No traces are sent. Read /metrics, and each request's log line": "--otlp-traces-endpoint URL",
}


def _speculation(text: str) -> dict[str, Any] | None:
    settings = mapping(text)
    if not str(settings.get("method") or settings.get("model")).startswith(("ngram", "[ngram]")):
        return None
    return {key: settings[key] for key in settings.keys() & {"num_speculative_tokens"}}


# Each maps its value to our options, or to None to be ignored. Our own flags override these.
TRANSLATED: dict[str, Callable[[Any], dict[str, Any] | None]] = {
    "--rope-scaling JSON": lambda text: {"hf_overrides": {"rope_scaling": mapping(text)}},
    "--rope-theta N": lambda text: {"hf_overrides": {"rope_theta": float(text)}},
    "--kv-cache-memory-bytes N": lambda text: {"kv_cache_gb": whole_number(text) / GIB},
    "--kv-cache-memory N": lambda text: {"kv_cache_gb": whole_number(text) / GIB},
    "--max-prefill-token-num N": lambda text: {"max_num_batched_tokens": whole_number(text)},
    "--max-concurrent-requests N": lambda text: {"max_num_seqs": whole_number(text)},
    "--speculative-config JSON": _speculation,
    "--enable-log-requests": lambda on: {"disable_log_requests": not on},
    "--worker-use-ray": lambda on: {"distributed_executor_backend": "ray" if on else "mp"},
    "--language-model-only": lambda on: (
        {"limit_mm_per_prompt": {"image": 0, "video": 0}} if on else {}
    ),
}
UNTRANSLATED_REASON = (
    "Speculation is by prompt lookup, and no other method would change the answers"
)

# These set environment variables that huggingface_hub reads.
ENVIRONMENT = {"--download-dir DIR": "HF_HUB_CACHE", "--hf-token TOKEN": "HF_TOKEN"}

# Other engines' names for our options' values.
VALUE_ALIASES: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "quantization": {"awq_marlin": "awq", "gptq_marlin": "gptq", "None": "auto"},
    "load_format": {"safetensors": "auto", "fastsafetensors": "auto", "pt": "auto", "hf": "auto"},
    "generation_config": {"vllm": "none"},
    "distributed_executor_backend": {"uni": "mp"},
    "max_model_len": {"-1": None, "auto": None},
    "max_num_batched_tokens": {"0": None},
    "chat_template": {"hf": None},
}

# Added to the error when an option gets a value that only other engines support.
UNSUPPORTED_VALUE_HINTS = {
    "kv_cache_dtype": "auto follows --dtype, and int8 is as small as fp8",
    "quant_policy": "There is no 4-bit or fp8 KV cache",
    "quantization": "On a GPU, serve a checkpoint that is already in one of these formats",
    "load_format": "Weights are read from safetensors or .bin files",
    "generation_config": "Put your generation_config.json in the model's folder",
}

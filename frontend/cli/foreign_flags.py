"""How the flags of vLLM and LMDeploy are handled, apart from plain aliases of ours.

A row lists flags as they are typed. A word in capitals stands for any value, and ... for several.
A value in brackets may be left out.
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
        "--disable-cascade-attn, --disable-custom-all-reduce, --communicator NAME, "
        "--attention-config JSON, -ac JSON, --kernel-config JSON, --linear-backend NAME, "
        "--ir-op-priority JSON, --enable-flashinfer-autotune, --performance-mode NAME, "
        "--use-fp64-gumbel, --enable-batch-sharded-sampling, --enable-dbo, --ubatch-size N, "
        "--dbo-decode-token-threshold N, --dbo-prefill-token-threshold N, --enable-microbatch"
    ),
    "Decode steps are recorded at every length, unless --enforce-eager is given": (
        "--max-seq-len-to-capture N, --compilation-config JSON, -cc JSON, -O N, "
        "--cuda-graph-sizes ..., --cudagraph-capture-sizes ..., --max-cudagraph-capture-size N, "
        "--cudagraph-capture-batch-sizes ..., --optimization-level N"
    ),
    "Tool calls are always on, and tool_choice none hides the tools": (
        "--enable-auto-tool-choice, --exclude-tools-when-tool-choice-none"
    ),
    "Reasoning is recognised by itself": "--enable-reasoning",
    "Prefill is always chunked, to --max-num-batched-tokens": (
        "--enable-chunked-prefill, --disable-chunked-mm-input, --max-prefill-iters N, "
        "--max-num-partial-prefills N, --long-prefill-token-threshold N, --num-scheduler-steps N, "
        "--max-long-partial-prefills N, --long-prefill-token-threshold-adaptive, "
        "--max-num-scheduled-tokens N, --prefill-schedule-interval N, "
        "--scheduler-reserve-full-isl, --scheduler-delay-factor N, --multi-step-stream-outputs"
    ),
    "KV blocks have 16 tokens, and --kv-cache-gb sizes the cache": (
        "--block-size N, --cache-block-seq-len N, --num-gpu-blocks-override N, "
        "--use-v2-block-manager, --prefix-caching-hash-algo NAME, --kernel-block-size N, "
        "--watermark N, --prefix-match-unit N, --prefix-cache-retention-interval N, "
        "--enable-extensible-kv-cache, --enable-cumem-allocator, --calculate-kv-scales"
    ),
    "Nothing is moved to host memory; a preempted request is recomputed": (
        "--swap-space GB, --cpu-offload-gb GB, --preemption-mode NAME, --cpu-offload-params ..., "
        "--offload-backend NAME, --offload-group-size N, --offload-num-in-group N, "
        "--offload-prefetch-step N, --offload-params ..., --kv-offloading-size GB, "
        "--kv-offloading-backend NAME"
    ),
    "Speculation is by prompt lookup, up to --num-speculative-tokens": (
        "--speculative-model NAME, --ngram-prompt-lookup-max N, --ngram-prompt-lookup-min N, "
        "--speculative-algorithm NAME, --speculative-draft-model NAME, "
        "--speculative-num-draft-tokens N, --spec-method NAME, --spec-model NAME, --spec-tokens N, "
        "--num-lookahead-slots N"
    ),
    "Images stay where a message puts them, and their memory is always planned": (
        "--interleave-mm-strings, --skip-mm-profiling, --mm-processor-cache-type NAME, "
        "--mm-shm-cache-max-object-size-mb N, --mm-hasher-algorithm NAME, --mm-tensor-ipc NAME, "
        "--mm-ipc-gpu-memory-gb GB, --mm-processor-device NAME, --mm-device-do-normalize"
    ),
    "Processes and threads are sized by themselves": (
        "--api-server-count N, -asc N, --disable-frontend-multiprocessing, "
        "--tokenizer-pool-size N, --max-parallel-loading-workers N, --disable-async-output-proc, "
        "--renderer-num-workers N, --numa-bind"
    ),
    "Give a request its own seed to make its answer repeatable": "--seed N",
    "Requests run by their priority field, then in order of arrival": "--scheduling-policy NAME",
    "A request may always ask for up to 20 logprobs": "--max-logprobs N",
    "/metrics, request ids and token details are always on, with fixed contents": (
        "--enable-metrics, --enable-request-id-headers, --enable-prompt-tokens-details, "
        "--disable-metrics, --enable-server-load-tracking, --show-hidden-metrics-for-version N, "
        "--kv-cache-metrics, --kv-cache-metrics-sample N, --cudagraph-metrics, "
        "--enable-mfu-metrics, --custom-histogram-buckets JSON"
    ),
    "There is one log, set by --log-level, and it holds no prompts": (
        "--uvicorn-log-level NAME, --disable-uvicorn-access-log, --max-log-len N, "
        "--enable-log-outputs, --use-tqdm-on-load, --enable-log-deltas, --log-config-file FILE, "
        "--logging-config JSON, --log-error-stack, --disable-access-log-for-endpoints PATHS, "
        "--aggregate-engine-logging, --enable-logging-iteration-details, --jit-monitor-mode NAME, "
        "--jit-monitor-verbose"
    ),
    "There is no Swagger page, and /openapi.json needs the API key": (
        "--disable-fastapi-docs, --enable-offline-docs"
    ),
    "Keys travel in a header, so browsers need send no cookies": "--allow-credentials",
    "No supported model has experts": (
        "--enable-expert-parallel, -ep, --moe-backend NAME, --all2all-backend NAME, --enable-eplb, "
        "--eplb-config JSON, --expert-placement-strategy NAME, --enable-ep-weight-filter"
    ),
    "No supported decoder has a sliding window, recurrent state or shared KV layers": (
        "--disable-sliding-window, --disable-hybrid-kv-cache-manager, --kv-sharing-fast-prefill, "
        "--mamba-backend NAME, --mamba-block-size N, --mamba-cache-dtype NAME, "
        "--mamba-cache-mode NAME, --mamba-ssm-cache-dtype NAME, --gdn-prefill-backend NAME, "
        "--kda-prefill-backend NAME, --kda-decode-backend NAME, --prefix-cache-state-budget N, "
        "--prefix-cache-decode-state-interval N"
    ),
    "Weights are memory-mapped, and only the files that are needed are downloaded": (
        "--safetensors-load-strategy NAME, --safetensors-prefetch-num-threads N, "
        "--safetensors-prefetch-block-size N, --model-loader-extra-config JSON, "
        "--pt-load-map-location NAME, --allow-deprecated-quantization"
    ),
    "Workers find each other by themselves, and restart after --stall-timeout": (
        "--master-addr HOST, --master-port N, --dist-init-addr HOST, "
        "--distributed-timeout-seconds N, --cpu-distributed-timeout-seconds N, "
        "--enable-fault-tolerance, --fault-tolerance-config JSON, --watchdog-config JSON"
    ),
    "Tokens are streamed as they come, and closing a connection aborts its request": (
        "--stream-interval N, --enable-abort-handling"
    ),
    "Every adapter of --lora-modules is loaded at start-up, and any may share a batch": (
        "--enable-lora, --max-loras N, --max-lora-rank N, --max-cpu-loras N, --lora-dtype NAME, "
        "--lora-extra-vocab-size N, --fully-sharded-loras, --enable-tower-connector-lora, "
        "--specialize-active-lora"
    ),
    "The limits on headers are fixed": (
        "--h11-max-incomplete-event-size N, --h11-max-header-count N"
    ),
    "Of vLLM's variables, only VLLM_API_KEY is read": "--fail-on-environ-validation",
}

# Ignoring these would change answers, access or capacity. The key is the error message.
# A literal value, as in `-pp 1`, matches what Vergence does anyway and is accepted. So is the
# server's own MODEL or REVISION.
REFUSED = {
    "An adapter is applied whole, to the requests that name it as their model": (
        "--lora-target-modules ..., --default-mm-loras JSON"
    ),
    "For TLS, give --ssl-certfile and --ssl-keyfile, which are read once": (
        "--ssl, --enable-ssl-refresh"
    ),
    "The server listens on a TCP port. Put a reverse proxy in front of it for this": (
        "--uds PATH, --middleware NAME, --allowed-methods *, --allow-methods *, "
        "--allowed-headers *, --allow-headers *"
    ),
    "The tokenizer and settings are the checkpoint's. Put the files you want in its folder": (
        "--tokenizer MODEL, --hf-config-path MODEL, --tokenizer-mode auto|hf|slow, "
        "--config-format auto|hf, --skip-tokenizer-init, --tokenizer-revision REVISION, "
        "--ignore-patterns ..., --tokens-only"
    ),
    "A model is split only by tensor. Use -tp, over several hosts with "
    "--distributed-executor-backend ray": (
        "--pipeline-parallel-size 1, -pp 1, --nnodes 1, --node-rank 0, --ep 1, --cp 1, "
        "--decode-context-parallel-size 1, -n 1, -r 0, -dcp 1, --prefill-context-parallel-size 1, "
        "-pcp 1, --dcp-comm-backend NAME, --dcp-kv-cache-interleave-size 1, "
        "--cp-kv-cache-interleave-size 1"
    ),
    "One server runs all its replicas. Use -dp, over several hosts with "
    "--distributed-executor-backend ray": (
        "--proxy-url URL, --role Hybrid, "
        "--kv-transfer-config JSON, --headless, --data-parallel-size-local 1, -dpl 1, "
        "--data-parallel-rank 0, -dpn 0, --data-parallel-start-rank 0, -dpr 0, "
        "--data-parallel-address HOST, -dpa HOST, --data-parallel-rpc-port N, -dpp N, "
        "--data-parallel-hybrid-lb, -dph, "
        "--data-parallel-external-lb, -dpe, --data-parallel-multi-port-external-lb, -dpm, "
        "--enable-elastic-ep, --kv-events-config JSON, --ec-transfer-config JSON, "
        "--mm-encoder-only, --migration-backend DLSlime"
    ),
    "Only text, a token at a time, and pooled embeddings are served. Keep the other engine": (
        "--enable-prompt-embeds, --enable-mm-embeds, --pooler-config JSON, "
        "--override-pooler-config JSON, --diffusion-config JSON, --dllm-block-length N, "
        "--dllm-unmasking-strategy NAME, --dllm-denoising-steps N, --dllm-confidence-threshold N"
    ),
    "No plug-in code is run. See structured_outputs and logit_bias among the request's fields": (
        "--logits-processors ..., --tool-parser-plugin FILE, "
        "--logits-processor-pattern REGEX, --reasoning-parser-plugin FILE, "
        "--io-processor-plugin NAME, --scheduler-cls NAME, --worker-cls auto, "
        "--worker-extension-cls NAME, --model-class-overrides JSON, --additional-config JSON, "
        "--tool-server HOST, --watermark-config JSON"
    ),
    "Sampling defaults are the checkpoint's. Edit its generation_config.json, or send the "
    "values with each request": "--override-generation-config JSON",
    "Send chat_template_kwargs with each request, or set them in a --chat-template": (
        "--default-chat-template-kwargs JSON"
    ),
    "A template gets a message's parts in order if it can read them. Leave this out": (
        "--chat-template-content-format auto|openai"
    ),
    "Choose frames with fps, max_frames or num_frames in --mm-processor-kwargs, or send "
    "media_io_kwargs with each request": (
        "--media-io-kwargs JSON, --video-pruning-rate 0, --video-pruning-method NAME"
    ),
    "Replies have OpenAI's form, with raw logprobs. Leave this out, and adapt the client": (
        "--response-role assistant, --logprobs-mode raw_logprobs, --return-tokens-as-token-ids, "
        "--enable-force-include-usage, --enable-return-routed-experts, --return-sampling-mask, "
        "--aux-output-config JSON, --enable-per-request-metrics, --fingerprint-mode none, "
        "--fingerprint-value TEXT"
    ),
    "The server is not controlled over HTTP. Stop it with SIGTERM": (
        "--enable-sleep-mode, --allow-terminate-by-client, --weight-transfer-config JSON"
    ),
    "No traces or profiles are made. Read /metrics, and each request's log line": (
        "--otlp-traces-endpoint URL, --collect-detailed-traces ..., --profiler-config JSON, "
        "--enable-layerwise-nvtx-tracing, --ray-workers-use-nsight"
    ),
    "The template is the server's. Give it with --chat-template, and see its tokens at /tokenize": (
        "--trust-request-chat-template, --enable-tokenizer-info-endpoint"
    ),
    "Reasoning is what lies between <think> tags. Leave this out": "--reasoning-config JSON",
    "Number formats are set for the whole model. Use --dtype, --quantization and "
    "--kv-cache-dtype": (
        "--quantization-config JSON, --kv-cache-dtype-skip-layers ..., "
        "--mm-encoder-attn-dtype NAME, --mm-encoder-fp8-scale-path FILE"
    ),
    "Choose GPUs with CUDA_VISIBLE_DEVICES, and cores with taskset or numactl": (
        "--device-ids IDS, --numa-bind-nodes ..., --numa-bind-cpus ..."
    ),
    "The queue is bounded in requests. Use --max-queued-requests": "--max-num-queued-tokens N",
}

# These change only the answers that use one feature, so the server starts. The key is the warning.
# Literal values are accepted in silence.
WARNED = {
    "Tool calls are parsed in the format of the chat template, if that is Hermes', Qwen3.5's, "
    "Gemma 4's, Llama 3's or InternLM2's, and any others stay in content. A tool_choice that is "
    "required, or names a function, forces a format that is parsed": (
        "--tool-call-parser hermes|qwen|qwen2d5|qwen3|qwen3_coder|qwen3coder|qwen3_xml|gemma4"
        "|llama3|llama3_json|internlm|intern-s1"
    ),
    "Reasoning is always split off at <think> tags or Gemma 4's, and at no others, "
    "which stay in content": (
        "--reasoning-parser default|deepseek_r1|deepseek-r1|intern-s1|qwen3|qwen-qwq|gemma4"
    ),
    "Structured output always uses llguidance with its own settings, so whitespace may differ. "
    "A request's regex or grammar can fix it": (
        "--guided-decoding-backend auto|guidance, --structured-outputs-config JSON, "
        "--guided-decoding-disable-any-whitespace, "
        "--guided-decoding-disable-additional-properties, --guided-decoding-disable-fallback"
    ),
}


def _speculation(text: str) -> dict[str, Any] | None:
    settings = mapping(text)
    if not str(settings.get("method") or settings.get("model")).startswith(("ngram", "[ngram]")):
        return None
    return {key: settings[key] for key in settings.keys() & {"num_speculative_tokens"}}


def _replica_backend(text: str) -> dict[str, Any]:
    return {} if text == "mp" else {"distributed_executor_backend": text}


def _task(text: str) -> dict[str, Any]:
    choices = {"auto": "auto", "generate": "none", "pooling": "embed", "embed": "embed"}
    if text not in choices:
        raise ValueError(f"{text} is not one of {', '.join(choices)}")
    return {"convert": choices[text]}


# Each maps its value to our options, or to None to be ignored. Our own flags override these.
TRANSLATED: dict[str, Callable[[Any], dict[str, Any] | None]] = {
    "--rope-scaling JSON": lambda text: {"hf_overrides": {"rope_scaling": mapping(text)}},
    "--rope-theta N": lambda text: {"hf_overrides": {"rope_theta": float(text)}},
    "--kv-cache-memory-bytes N": lambda text: {"kv_cache_gb": whole_number(text) / GIB},
    "--kv-cache-memory N": lambda text: {"kv_cache_gb": whole_number(text) / GIB},
    "--max-prefill-token-num N": lambda text: {"max_num_batched_tokens": whole_number(text)},
    "--max-concurrent-requests N": lambda text: {"max_num_seqs": whole_number(text)},
    "--max-num-active-seqs N": lambda text: {"max_num_seqs": whole_number(text)},
    "--max-num-queued-reqs N": lambda text: {"max_queued_requests": whole_number(text)},
    "--device-memory-utilization N": lambda text: {"gpu_memory_utilization": float(text)},
    "--async N": lambda text: {"async_scheduling": bool(whole_number(text))},
    "--data-parallel-backend NAME": _replica_backend,
    "-dpb NAME": _replica_backend,
    "--runner NAME": _task,
    "--task NAME": _task,
    "--speculative-config JSON": _speculation,
    "-sc JSON": _speculation,
    "--enable-log-requests": lambda on: {"disable_log_requests": not on},
    "--worker-use-ray": lambda on: {"distributed_executor_backend": "ray" if on else "mp"},
    "--language-model-only": lambda on: (
        {"limit_mm_per_prompt": {"image": 0, "video": 0}} if on else {}
    ),
}
UNTRANSLATED_REASON = (
    "Speculation is by prompt lookup, and no other method would change the answers"
)

# These set environment variables that huggingface_hub reads. A bare --hf-token asks for the stored
# login, which is used anyway.
ENVIRONMENT = {"--download-dir DIR": "HF_HUB_CACHE", "--hf-token [TOKEN]": "HF_TOKEN"}

# Other engines' names for our options' values.
VALUE_ALIASES: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "quantization": {"awq_marlin": "awq", "gptq_marlin": "gptq", "None": "auto"},
    "load_format": dict.fromkeys(
        ["safetensors", "fastsafetensors", "runai_streamer", "pt", "hf"], "auto"
    ),
    "generation_config": {"vllm": "none", "lmdeploy": "none"},
    "quant_policy": {"none": 0, "int8": 8},
    "kv_cache_dtype": {"float16": "auto", "bfloat16": "auto"},
    "distributed_executor_backend": {"uni": "mp"},
    "max_model_len": {"-1": None, "auto": None},
    "max_num_batched_tokens": {"0": None},
    "chat_template": {"hf": None},
}

# Printed when one of those names is used, if ours may not mean quite the same.
ALIAS_NOTICES = {
    "kv_cache_dtype": "Unless it is int8, the KV cache has the dtype that --dtype sets."
}

# Added to the error when an option gets a value that only other engines support.
UNSUPPORTED_VALUE_HINTS = {
    "kv_cache_dtype": "auto follows --dtype, and int8 is as small as fp8",
    "quant_policy": "There is no 4-bit or fp8 KV cache",
    "quantization": "On a GPU, serve a checkpoint that is already in such a format, or use fp8",
    "convert": "There is no classification or reranking",
    "load_format": "Weights are read from safetensors or .bin files",
    "generation_config": "Put your generation_config.json in the model's folder",
}

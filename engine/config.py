"""The engine's options. Each is defined once, here, as a keyword and a flag."""

import difflib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from .errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MEDIA_LIMITS = {"image": 64, "video": 4}
DEFAULT_ENCODER_CACHE_GB = 0.25

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Amount = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(gt=0, le=1)]
Options = TypeVar("Options", bound=msgspec.Struct)


def flag(description: str, *aliases: str, value: str = "") -> Meta:
    """An option's help text, its command-line aliases, and its metavar."""
    return Meta(description=description, extra={"aliases": aliases, "value": value})


def topic(title: str) -> Meta:
    """Starts a section of --help, which holds this option and those after it."""
    return Meta(extra={"topic": title})


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str, topic("model"), flag("A hub name or a folder", value="MODEL")] = (
        DEFAULT_MODEL
    )
    revision: Annotated[
        str | None, flag("A branch, tag or commit of a hub model (default: main)", value="REV")
    ] = None
    model_impl: Annotated[
        Literal["auto", "transformers", "vllm"],
        flag("auto (or vllm) takes a native family if there is one, else transformers' own code"),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed"],
        flag("embed serves embeddings; auto does if the model has sentence-transformers' files"),
    ] = "auto"
    lora_modules: Annotated[
        list[str],
        flag(
            "PEFT adapters, which a request chooses as its model", "--adapters", value="NAME=PATH"
        ),
    ] = []
    device: Annotated[Literal["auto", "cpu", "cuda"], flag("Where the model runs")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        flag("An explicit dtype adds no quantization; float32 is the exact mode"),
    ] = "auto"
    quantization: Annotated[
        Literal["auto", "int8", "int4", "fp8", "none", "hf", "awq", "gptq", "compressed-tensors"],
        flag(
            "auto is the checkpoint's format, and int8 on a CPU with --dtype auto; "
            "int4 (on a CPU) and fp8 quantize a float checkpoint as it loads",
            "-q",
            "--model-format",
        ),
    ] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], flag("dummy uses random weights")] = "auto"
    max_model_len: Annotated[
        Count | None,
        flag(
            "Context length, such as 8192 or 32K; by default the model's, or what memory holds",
            "--session-len",
        ),
    ] = None
    rope_scaling_factor: Annotated[
        Annotated[float, Meta(ge=0, le=1024)] | None,
        flag("Stretch the context by this factor, with dynamic NTK scaling"),
    ] = None
    hf_overrides: Annotated[dict[str, Any], flag("Merged over config.json")] = {}
    generation_config: Annotated[
        Literal["auto", "none"], flag("Whether the checkpoint's sampling defaults apply")
    ] = "auto"

    gpu_memory_utilization: Annotated[
        Share, topic("memory"), flag("The share of each GPU's memory to use")
    ] = 0.9
    kv_cache_gb: Annotated[Amount | None, flag("Size of each worker's KV cache, in GiB")] = None
    cache_max_entry_count: Annotated[
        Share | None, flag("Size of the KV cache, as a share of the memory that the model leaves")
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "int8"], flag("int8 halves the KV cache")] = "auto"
    quant_policy: Annotated[Literal[0, 8], flag("8 means --kv-cache-dtype int8")] = 0
    enable_prefix_caching: Annotated[bool, flag("Reuse the KV cache of a shared prefix")] = True
    encoder_cache_gb: Annotated[
        Amount, flag("Size of the cache of image embeddings; the default may grow")
    ] = DEFAULT_ENCODER_CACHE_GB
    mm_processor_cache_gb: Annotated[
        float, Meta(ge=0, le=1e9), flag("Size of the cache of decoded images")
    ] = 0.125
    disable_mm_preprocessor_cache: Annotated[bool, flag("Decode every image anew")] = False
    media_memory_gb: Annotated[Amount, flag("Most decoded pixels held for open requests")] = 1.0

    max_num_seqs: Annotated[
        Count | None,
        topic("batching"),
        flag("Most requests in a step: 64, or 256 on a GPU", "--max-batch-size"),
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None, flag("Most tokens in a step: 512, or 4096 on a GPU", "--num-tokens-per-iter")
    ] = None
    vision_max_batch_size: Annotated[Count, flag("Most tiles or images encoded in a step")] = 16
    max_num_batched_patches: Annotated[
        Count | None,
        flag("Most image patches encoded between two tokens of a stream; by default per model"),
    ] = None
    num_speculative_tokens: Annotated[
        int, Meta(ge=0, le=32), flag("Most draft tokens from prompt lookup; 0 for none")
    ] = 15
    async_scheduling: Annotated[bool, flag("Schedule the next step while one runs")] = True
    enforce_eager: Annotated[
        bool, flag("Use no CUDA graphs, or recorded steps on a CPU", "--eager-mode")
    ] = False

    tensor_parallel_size: Annotated[
        Count, topic("parallelism"), flag("Workers that share the model", "-tp", "--tp")
    ] = 1
    data_parallel_size: Annotated[
        int, Meta(ge=1, le=1024), flag("Replicas, each with that many workers", "-dp", "--dp")
    ] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], flag("Workers as local processes, or on a Ray cluster")
    ] = "mp"
    mm_encoder_tp_mode: Annotated[
        Literal["auto", "weights", "data"],
        flag("What workers divide: the vision encoder's weights (auto, if it is large), or images"),
    ] = "auto"

    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "video"], Annotated[int, Meta(ge=0)]],
        topic("media"),
        flag("Most media in a request; by default image=64,video=4"),
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], flag("Preprocessing settings, such as max_pixels")
    ] = {}
    pdf_dpi: Annotated[int, Meta(ge=18, le=1200), flag("Resolution of a PDF's pages")] = 144
    allowed_media_domains: Annotated[
        list[str] | None,
        flag("The only hosts to fetch from; by default any public address", value="HOST"),
    ] = None
    allowed_local_media_path: Annotated[
        str | None, flag("A folder whose files requests may name with file: URLs", value="DIR")
    ] = None

    chat_template: Annotated[
        str | None,
        topic("prompts"),
        flag("A file of Jinja or of LMDeploy's JSON, or a name such as internvl2_5", value="FILE"),
    ] = None
    truncation: Annotated[
        Literal["disabled", "auto"], flag("Whether an overlong chat loses its oldest turns")
    ] = "disabled"
    literal_placeholders: Annotated[bool, flag("Treat a typed <image> as plain text")] = False

    stall_timeout: Annotated[
        Amount, topic("limits"), flag("Seconds without progress before a restart")
    ] = 60.0
    request_timeout: Annotated[Amount, flag("Seconds that a request may take in all")] = 3600.0
    max_queued_requests: Annotated[Count, flag("Most open requests; more get a 429")] = 1024

    disable_log_stats: Annotated[bool, topic("logging"), flag("Log no periodic statistics")] = False
    disable_log_requests: Annotated[bool, flag("Log no line for each request")] = False

    @property
    def total_workers(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size

    @property
    def adapter_paths(self) -> dict[str, str]:
        """By name, in the order of their slots."""
        pairs = [*map(_named_path, self.lora_modules)]
        if len(paths := dict(pairs)) < len(pairs):
            raise StartupError("Two of --lora-modules have one name. Give each its own.")
        return paths

    def media_limit(self, kind: Literal["image", "video"]) -> int:
        return self.limit_mm_per_prompt.get(kind, DEFAULT_MEDIA_LIMITS[kind])


def _named_path(text: str) -> tuple[str, str]:
    """From NAME=PATH, or vLLM's JSON, or a bare path, which LMDeploy names "default"."""
    if text.lstrip().startswith("{"):
        try:
            fields = msgspec.json.decode(text, type=dict[str, Any])
        except msgspec.DecodeError:
            fields = {}
        name, path = fields.get("name"), fields.get("path")
    else:
        name, path = text.split("=", 1) if "=" in text else ("default", text)
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise StartupError(f"{text!r:.200} is no adapter. Write --lora-modules NAME=PATH.")
    return name, path


def parse_options(kind: type[Options], values: dict[str, Any]) -> Options:
    """Checks keyword options against their declared names, types and ranges."""
    for name in values.keys() - kind.__struct_fields__:
        nearest = difflib.get_close_matches(name, kind.__struct_fields__, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise StartupError(f"Unknown option {name}.{hint}")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Bad option: {str(error).replace('`$.', '`')}.") from None

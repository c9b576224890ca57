"""What happens before the workers get a model: the cheap checks first, then the download."""

import asyncio
import logging
from dataclasses import dataclass
from importlib.metadata import version

from msgspec.structs import replace

from ..engine.checkpoint import Checkpoint
from ..engine.config import EngineConfig
from ..engine.errors import StartupError
from ..engine.ipc.process import Child, ProcessFailed
from ..engine.protocol import Probe, Probed, Start, Vocabulary
from ..engine.sizing.host import free_memory_bytes, has_gpu, usable_cores, usable_gpu_bytes
from ..engine.sizing.memory import MemoryPlan, fit_media_budgets, plan_memory
from ..engine.sizing.precision import choose_precision, describe_cpu, describe_gpu
from ..engine.specs import ModelSpec, is_native, read_spec
from ..engine.specs.adapters import MERGE, read_adapters
from ..engine.specs.pooling import read_pooling
from .media.loader import MediaLoader
from .params.resolver import SamplingResolver
from .prompts import PromptFormat
from .telemetry.stages import Stages

PROBE_MODULE, PROBE_TIMEOUT_S = "vergence.workers.hf.probe.main", 600.0

logger = logging.getLogger("vergence")


@dataclass(frozen=True)
class Preflight:
    config: EngineConfig  # with its device chosen, and its budgets fitted to the host
    checkpoint: Checkpoint
    spec: ModelSpec
    # A forecast, where the memory is known; the core plans again from what its workers find.
    memory: MemoryPlan | None
    notes: list[str]

    @property
    def served_spec(self) -> ModelSpec:
        return _served(self.spec, self.config)


def preflight(config: EngineConfig, device_bytes: int | None = None) -> Preflight:
    """Reads only the model's settings, and raises StartupError if it cannot be served here.

    `device_bytes` overrides the memory of each GPU, or of the host.
    """
    if config.device == "auto":
        config = replace(config, device="cuda" if has_gpu() else "cpu")
    on_gpu, ranks = config.device == "cuda", config.tensor_parallel_size
    checkpoint = Checkpoint.open(config.model, config.revision)
    spec = (read_spec if is_native(checkpoint, config) else _probe)(checkpoint, config)
    spec = replace(
        spec, pooling=read_pooling(checkpoint, config), adapters=read_adapters(config, checkpoint)
    )
    if spec.adapters and spec.family == "cogvlm2":
        raise spec.adapters[0].refusal(f"CogVLM2 is served without adapters. {MERGE}")
    spec.decoder.check_tensor_parallel_size(ranks)
    precision = choose_precision(config, spec)
    host_bytes = (None if on_gpu else device_bytes) or free_memory_bytes()
    served = _served(spec, config)
    config, notes = fit_media_budgets(config, host_bytes) if served.vision else (config, [])
    if spec.pooling and spec.pooling.mode == "mean" and config.enable_prefix_caching:
        config = replace(config, enable_prefix_caching=False)
        notes.append("Prefix caching is off, since a mean needs every token's hidden state")

    device = None
    if on_gpu and device_bytes:
        usable = usable_gpu_bytes(device_bytes, device_bytes, config.gpu_memory_utilization)
        device = describe_gpu(precision, "GPU", usable)
    elif not on_gpu and (device_bytes or config.distributed_executor_backend == "mp"):
        workers = config.total_workers
        device = describe_cpu(precision, max(usable_cores() // workers, 1), host_bytes // workers)
    memory = device and plan_memory(config, served, device)
    return Preflight(config, checkpoint, spec, memory, notes)


def _probe(checkpoint: Checkpoint, config: EngineConfig) -> ModelSpec:
    """Has a child process find out how transformers runs the model, since that takes torch."""
    logger.info("Checking whether transformers' own code for %s can be served", checkpoint.name)

    async def ask() -> ModelSpec:
        child = await Child[Probed].start(PROBE_MODULE, "probe", Probed)
        try:
            child.send(Probe(config, checkpoint))
            return (await child.receive(PROBE_TIMEOUT_S)).spec
        finally:
            await child.stop()

    try:
        return asyncio.run(ask())
    except ProcessFailed as error:
        raise StartupError(f"Cannot check {checkpoint.name}: {error}.") from None


def _served(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """What the workers load: no vision encoder, if requests may hold no images or videos."""
    takes_media = config.media_limit("image") or config.media_limit("video")
    return spec if takes_media else replace(spec, vision=None)


@dataclass(frozen=True)
class PreparedModel:
    start: Start  # for the core
    prompt_format: PromptFormat
    media: MediaLoader | None  # not yet started; None for a text-only model
    sampling: SamplingResolver


def prepare(config: EngineConfig, stages: Stages) -> PreparedModel:
    """Checks the model and downloads its weights. It blocks, so run it in a thread."""
    logger.info("Loading %s with Vergence %s", config.model, version("vergence"))
    stages.begin("checking the model's settings and tokenizer")
    found = preflight(config)
    for note in found.notes:
        logger.info(note)
    config, checkpoint, spec = found.config, found.checkpoint, found.spec
    if checkpoint.commit:
        logger.info("%s is at commit %s", checkpoint.name, checkpoint.commit)
    prompt_format = PromptFormat(config, checkpoint, spec)
    media = MediaLoader(config, prompt_format.preprocessor) if found.served_spec.vision else None
    tokenizer = prompt_format.tokenizer
    sampling = SamplingResolver(
        config, checkpoint, tokenizer.eos_token_ids, spec.decoder.vocab_size
    )
    if config.load_format != "dummy":
        checkpoint.fetch_weights(stages.downloaded if stages.visible else None)
    for adapter in spec.adapters:
        adapter.source.use_offline()
    vocabulary = Vocabulary(tokenizer.to_json(), sorted(sampling.end_tokens))
    start = Start(config, checkpoint, found.served_spec, vocabulary)
    return PreparedModel(start, prompt_format, media, sampling)

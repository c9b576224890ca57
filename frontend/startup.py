"""All that comes before a process is started, with the cheap checks before the download."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from ..engine.checkpoint import Checkpoint
from ..engine.config import EngineConfig
from ..engine.protocol import Start, Vocabulary
from ..engine.sizing.host import free_memory_bytes, has_gpu, usable_cores
from ..engine.sizing.memory import MemoryPlan, fit_media_budgets, plan_memory
from ..engine.sizing.precision import choose_precision, describe_cpu, describe_gpu
from ..engine.sizing.shards import head_share
from ..engine.specs import ModelSpec, read_spec
from .params.sampling import SamplingResolver
from .prompts import PromptBuilder
from .telemetry.stages import Stages

logger = logging.getLogger("vergence")


@dataclass(frozen=True)
class Survey:
    config: EngineConfig  # with its device chosen, and its budgets fitted to the host
    checkpoint: Checkpoint
    spec: ModelSpec
    # A forecast, where the memory is known; the core plans again from what its workers find.
    memory: MemoryPlan | None
    notes: list[str]


def survey(config: EngineConfig, device_bytes: int | None = None) -> Survey:
    """Reads only the model's settings, and raises StartupError if it cannot be served here.

    `device_bytes` stands in for each GPU's memory, or for the host's.
    """
    if config.device == "auto":
        config = replace(config, device="cuda" if has_gpu() else "cpu")
    on_gpu, ranks = config.device == "cuda", config.tensor_parallel_size
    checkpoint = Checkpoint.open(config.model)
    spec = read_spec(checkpoint, config)
    head_share(spec.decoder, 0, ranks)
    precision = choose_precision(config, spec)
    host_bytes = (None if on_gpu else device_bytes) or free_memory_bytes()
    config, notes = fit_media_budgets(config, host_bytes) if spec.vision else (config, [])

    device = None
    if on_gpu and device_bytes:
        device = describe_gpu(precision, "GPU", int(device_bytes * config.gpu_memory_utilization))
    elif not on_gpu and (device_bytes or config.distributed_executor_backend == "mp"):
        device = describe_cpu(precision, max(usable_cores() // ranks, 1), host_bytes // ranks)
    return Survey(config, checkpoint, spec, device and plan_memory(config, spec, device), notes)


def prepare(config: EngineConfig, stages: Stages) -> tuple[Start, PromptBuilder, SamplingResolver]:
    """Blocks."""
    logger.info("Loading %s", config.model)
    stages.begin("checking the model's settings and tokenizer")
    found = survey(config)
    for note in found.notes:
        logger.info(note)
    config, checkpoint, spec = found.config, found.checkpoint, found.spec
    prompts = PromptBuilder(config, checkpoint, spec)
    tokenizer = prompts.tokenizer
    sampling = SamplingResolver(
        config, checkpoint, tokenizer.eos_token_ids, spec.decoder.vocab_size
    )
    if config.load_format != "dummy":
        checkpoint.fetch_weights(stages.downloaded if stages.visible else None)
    vocabulary = Vocabulary(tokenizer.to_json(), sorted(sampling.end_tokens))
    return Start(config, checkpoint, spec, vocabulary), prompts, sampling

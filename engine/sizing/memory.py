"""Shares out memory, so that whatever is admitted can also be finished."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..config import EngineConfig
from ..errors import StartupError
from ..protocol import BLOCK_SIZE, Device, Limits
from ..scheduler.blocks import blocks_for
from ..specs import ModelSpec
from .footprint import activation_bytes, kv_bytes_per_token, weights_bytes

GIB = 1 << 30
HEADROOM_SHARE = 0.1  # of free memory, for allocators, decoders and request bodies
ACTIVATION_SHARE = 0.25  # at most, of what the weights leave
CACHE_SHARE = 1 / 16  # at most, of free memory, for each budget of pixels or embeddings
DEFAULT_KV_BYTES = 2 * GIB  # or one whole context if that is more: a host has other tenants
MAX_STEP_PATCHES = 1 << 16
IDLE_VISION_FACTOR = 4  # with no stream to keep moving, a step may take this much longer
# A CPU decodes some fifty times faster than it encodes a piece, so these cost images little.
CPU_STEPS_BETWEEN_ENCODES = 3
# Each device's ratio of compute to memory bandwidth: tokens computed while the weights are read.
CPU_STEP_COST_TOKENS, GPU_STEP_COST_TOKENS = 12, 128
MIN_CONTEXT = 64


@dataclass(frozen=True)
class MemoryPlan:
    device: Device
    limits: Limits
    weights_bytes: int  # like all these figures, on the fullest rank
    activation_bytes: int
    media_bytes: int
    kv_bytes_per_token: int
    longest_context: int  # that the model and the memory allow
    adjustments: list[str]

    @property
    def kv_bytes(self) -> int:
        return self.limits.kv_blocks * BLOCK_SIZE * self.kv_bytes_per_token

    def describe(self) -> list[str]:
        device, limits = self.device, self.limits
        return [
            f"Device: {device.name}; precision: {device.precision}; kernels: {device.kernels}",
            f"Memory: {size(self.weights_bytes)} weights, {size(self.activation_bytes)} "
            f"activations, {size(self.media_bytes)} images, {size(self.kv_bytes)} KV cache "
            f"({limits.kv_blocks * BLOCK_SIZE} tokens), of {size(device.free_bytes)} free",
            f"Context length: {limits.max_model_len} tokens",
            *self.adjustments,
        ]


def size(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB / 10 else f"{count / (1 << 20):.1f} MiB"


def fit_media_budgets(config: EngineConfig, free_bytes: int) -> tuple[EngineConfig, list[str]]:
    """Lowers the budgets of pixels and embeddings to what a small host can spare."""
    most = round(free_bytes * CACHE_SHARE / GIB, 3)
    names = ("media_memory_gb", "mm_processor_cache_gb", "encoder_cache_gb")
    lowered = {name: most for name in names if getattr(config, name) > most}
    notes = [_lowered(name, getattr(config, name), most) for name in lowered]
    return replace(config, **lowered), notes


def plan_memory(
    config: EngineConfig, spec: ModelSpec, device: Device, measured_bytes: int | None = None
) -> MemoryPlan:
    """For the fullest rank. `measured_bytes` replaces the forecast of weights and activations."""
    decoder, ranks = spec.decoder, config.tensor_parallel_size
    if (config.max_model_len or 0) > decoder.max_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is beyond the model's own limit. "
            f"Use --max-model-len {decoder.max_positions} or less."
        )
    weights = max(weights_bytes(spec, device, rank, ranks) for rank in range(ranks))
    # --gpu-memory-utilization leaves a GPU its headroom.
    room = int(device.free_bytes * (1 if device.is_gpu else 1 - HEADROOM_SHARE)) - weights
    limits, adjustments = _fit_step(config, spec, device, room * ACTIVATION_SHARE)
    activations = (
        measured_bytes - weights if measured_bytes else activation_bytes(spec, device, limits)
    )
    media = limits.encoder_cache_tokens * spec.embedding_width * device.activation_bytes
    if spec.vision and not device.is_gpu:  # the frontend and the core each hold a request's pixels
        media += int((2 * config.media_memory_gb + config.mm_processor_cache_gb) * GIB / ranks)
    room -= activations + media

    per_token = kv_bytes_per_token(spec, device, 0, ranks)
    if room < MIN_CONTEXT * per_token:
        raise StartupError(
            f"{config.model} does not fit in the {size(device.free_bytes)} of free memory: in "
            f"{device.precision} it needs {size(device.free_bytes - room)} before any KV cache, "
            f"{size(weights)} of that for weights. Free some memory, use more devices (-tp), or "
            "use a smaller or quantized model; or lower max_pixels in --mm-processor-kwargs."
        )
    most_blocks = _kv_allowance(config, room) // (per_token * BLOCK_SIZE)
    longest = min(decoder.max_positions, most_blocks * BLOCK_SIZE)
    context = config.max_model_len or longest
    if not longest:
        raise StartupError(
            f"The KV cache is too small for one block of {size(per_token * BLOCK_SIZE)}. "
            "Raise --kv-cache-gb or --cache-max-entry-count."
        )
    if context > longest:
        raise StartupError(
            f"--max-model-len {context} needs {size(context * per_token)} of KV cache, and there "
            f"is {size(longest * per_token)}. Use --max-model-len {longest} or less, or make room."
        )
    if not config.max_model_len and longest < decoder.max_positions:
        adjustments.append(_lowered("max_model_len", decoder.max_positions, longest))

    blocks = most_blocks
    if not (config.kv_cache_gb or config.cache_max_entry_count):
        # This bound keeps a small model from getting millions of blocks.
        usual = 2 * limits.step_sequences * context
        if not device.is_gpu:
            usual = min(usual, DEFAULT_KV_BYTES // per_token)
        blocks = min(most_blocks, blocks_for(max(usual, context)))
    limits = replace(limits, max_model_len=context, kv_blocks=blocks)
    return MemoryPlan(device, limits, weights, activations, media, per_token, longest, adjustments)


def _kv_allowance(config: EngineConfig, room: int) -> int:
    if not config.kv_cache_gb:
        return int(room * (config.cache_max_entry_count or 1))
    if config.kv_cache_gb * GIB > room:
        raise StartupError(
            f"--kv-cache-gb {config.kv_cache_gb:g} is more than the model leaves free. "
            f"Use --kv-cache-gb {room * 100 // GIB / 100} or less."
        )
    return int(config.kv_cache_gb * GIB)


def _fit_step(
    config: EngineConfig, spec: ModelSpec, device: Device, most_bytes: float
) -> tuple[Limits, list[str]]:
    """The budgets of a step, halved until its activations fit."""
    wanted = limits = _wanted_step(config, spec, device)
    while activation_bytes(spec, device, limits) > most_bytes and limits.step_tokens > BLOCK_SIZE:
        tokens, patches = limits.step_tokens // 2, -(-limits.step_patches // 2)
        limits = replace(
            limits,
            step_tokens=tokens,
            step_sequences=min(limits.step_sequences, tokens),
            step_patches=patches,
            step_patches_while_streaming=min(limits.step_patches_while_streaming, patches),
        )
    changes = [
        ("max_num_batched_tokens", wanted.step_tokens, limits.step_tokens),
        ("max_num_seqs", wanted.step_sequences, limits.step_sequences),
    ]
    return limits, [_lowered(name, old, new) for name, old, new in changes if new < old]


def _wanted_step(config: EngineConfig, spec: ModelSpec, device: Device) -> Limits:
    tokens = config.max_num_batched_tokens or (4096 if device.is_gpu else 512)
    limits = Limits(
        max_model_len=0,
        kv_blocks=0,
        step_tokens=tokens,
        step_sequences=min(config.max_num_seqs or (256 if device.is_gpu else 64), tokens),
        draft_tokens=config.num_speculative_tokens,
        step_cost_tokens=GPU_STEP_COST_TOKENS if device.is_gpu else CPU_STEP_COST_TOKENS,
        dynamic_rope_from=spec.decoder.rope.dynamic_from,
    )
    if not (vision := spec.vision):
        return limits
    flops = device.step_flops * config.tensor_parallel_size
    patches = config.max_num_batched_patches or int(flops / (2 * vision.parameters))
    embedding_bytes = spec.embedding_width * device.activation_bytes
    cache_tokens = int(config.encoder_cache_gb * GIB / embedding_bytes)
    return replace(
        limits,
        step_items=config.vision_max_batch_size,
        step_patches=min(patches * IDLE_VISION_FACTOR, MAX_STEP_PATCHES),
        step_patches_while_streaming=min(patches, MAX_STEP_PATCHES),
        steps_between_encodes=0 if device.is_gpu else CPU_STEPS_BETWEEN_ENCODES,
        vision_layers=vision.layers,
        encoder_cache_tokens=max(cache_tokens, vision.max_item_tokens),
    )


def _lowered(option: str, old: float, new: float) -> str:
    return f"Lowered --{option.replace('_', '-')} from {old} to {new} to fit in memory"

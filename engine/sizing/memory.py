"""Divides memory between weights, activations and caches, so that every admitted request fits."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..config import EngineConfig
from ..errors import StartupError
from ..protocol import BLOCK_SIZE, Device, Limits
from ..scheduler.blocks import blocks_for
from ..specs import ModelSpec
from .footprint import activation_bytes, kv_bytes_per_token, weights_bytes
from .step_limits import requested_limits

GIB = 1 << 30
HEADROOM_SHARE = 0.1  # of free memory, for allocators, media processes and request bodies
ACTIVATION_SHARE = 0.25  # at most, of the memory left after the weights
CACHE_SHARE = 1 / 16  # at most, of free memory, for each of the three media budgets
# Pixels may take --media-memory-gb, and kept files a share of that. Each budget has a spare share
# more, for small requests while large ones wait. Together that is just under twice the flag.
KEPT_MEDIA_SHARE, SPARE_MEDIA_SHARE = 3 / 4, 1 / 8
DEFAULT_KV_BYTES = 2 * GIB  # on a CPU, whose memory is shared; raised to hold one whole context
USABLE_TOKENS, USABLE_SEQUENCES = 1024, 64  # a step goes below either only if both are too many
MIN_CONTEXT = 64  # a model does not fit if the KV cache cannot hold this many tokens


@dataclass(frozen=True)
class MemoryPlan:
    device: Device
    limits: Limits
    weights_bytes: int  # like all these figures, on the rank that holds the most
    activation_bytes: int
    media_bytes: int
    kv_bytes_per_token: int
    longest_context: int  # that the model and the memory allow
    adjustments: list[str]  # a message for each default that was lowered to fit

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
    """Lowers the pixel and embedding budgets on a small host. Also returns messages for the log."""
    cap = round(free_bytes * CACHE_SHARE / GIB, 3)
    names = ("media_memory_gb", "mm_processor_cache_gb", "encoder_cache_gb")
    lowered = {name: cap for name in names if getattr(config, name) > cap}
    notes = [_lowered(name, getattr(config, name), cap) for name in lowered]
    return replace(config, **lowered), notes


def plan_memory(
    config: EngineConfig, spec: ModelSpec, device: Device, measured_bytes: int | None = None
) -> MemoryPlan:
    """`measured_bytes`, from a profiling run, replaces the estimate of weights plus activations."""
    decoder, ranks = spec.decoder, config.tensor_parallel_size
    if (config.max_model_len or 0) > decoder.max_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is beyond the model's own limit. "
            f"Use --max-model-len {decoder.max_positions} or less."
        )
    weights = max(weights_bytes(spec, device, rank, ranks) for rank in range(ranks))
    # On a GPU, --gpu-memory-utilization has already set headroom aside.
    room = int(device.free_bytes * (1 if device.is_gpu else 1 - HEADROOM_SHARE)) - weights
    limits, adjustments = _fit_step(config, spec, device, room * ACTIVATION_SHARE)
    activations = activation_bytes(spec, device, limits, ranks)
    if measured_bytes:
        activations = measured_bytes - weights
    media = limits.encoder_cache_tokens * spec.embedding_width * device.numerics.activation_bytes
    if spec.vision and not device.is_gpu:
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
    max_blocks = _kv_allowance(config, room) // (per_token * BLOCK_SIZE)
    longest = min(decoder.max_positions, max_blocks * BLOCK_SIZE)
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

    blocks = max_blocks
    if not (config.kv_cache_gb or config.cache_max_entry_count):
        # This bound keeps a small model from getting millions of blocks.
        enough = 2 * limits.step_sequences * context
        if not device.is_gpu:
            enough = min(enough, DEFAULT_KV_BYTES // per_token)
        blocks = min(max_blocks, blocks_for(max(enough, context)))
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
    config: EngineConfig, spec: ModelSpec, device: Device, max_bytes: float
) -> tuple[Limits, list[str]]:
    """Halves whichever of a step's budgets frees most, until its activations fit.

    No budget lowers what the largest image needs, so the step may always take as much.
    """

    def step_bytes(limits: Limits) -> int:
        return activation_bytes(spec, device, limits, config.tensor_parallel_size)

    requested = limits = requested_limits(config, spec, device)
    image_bytes = step_bytes(replace(limits, step_tokens=0, step_sequences=0, step_patches=0))
    for min_tokens, min_sequences in [(USABLE_TOKENS, USABLE_SEQUENCES), (BLOCK_SIZE, BLOCK_SIZE)]:
        while step_bytes(limits) > max(max_bytes, image_bytes):
            smaller = min(_halved(limits, min_tokens, min_sequences), key=step_bytes)
            if step_bytes(smaller) == step_bytes(limits):
                break
            limits = smaller
    changes = [
        ("max_num_batched_tokens", requested.step_tokens, limits.step_tokens),
        ("max_num_seqs", requested.step_sequences, limits.step_sequences),
    ]
    return limits, [_lowered(name, old, new) for name, old, new in changes if new < old]


def _halved(limits: Limits, min_tokens: int, min_sequences: int) -> list[Limits]:
    """The limits with each budget halved in turn, as far as its minimum."""

    def half(count: int, least: int) -> int:
        return min(count, max(count // 2, least))

    tokens, patches = half(limits.step_tokens, min_tokens), half(limits.step_patches, 1)
    streaming = min(limits.step_patches_while_streaming, patches)
    return [
        replace(limits, step_tokens=tokens, step_sequences=min(limits.step_sequences, tokens)),
        replace(limits, step_sequences=half(limits.step_sequences, min_sequences)),
        replace(limits, step_patches=patches, step_patches_while_streaming=streaming),
    ]


def _lowered(option: str, old: float, new: float) -> str:
    return f"Lowered --{option.replace('_', '-')} from {old} to {new} to fit in memory"

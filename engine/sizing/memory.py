"""Divides memory between weights, activations and caches, so that every admitted request fits."""

from bisect import bisect
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..config import DEFAULT_ENCODER_CACHE_GB, EngineConfig
from ..errors import StartupError
from ..protocol import BLOCK_SIZE, Device, Limits
from ..scheduler.blocks import blocks_for
from ..specs import ModelSpec
from .footprint import (
    activation_bytes,
    kv_bytes_per_token,
    table_bytes,
    weights_bytes,
    window_bytes_per_token,
    with_max_item,
)
from .lowering import Goals, describe_lowered, lower_limits, lowered
from .step_limits import requested_limits

GIB = 1 << 30
HEADROOM_SHARE = 0.1  # of free memory, for allocators, media processes and request bodies
ACTIVATION_SHARE = 0.25  # at most, of the memory left after the weights
CACHE_SHARE = 1 / 16  # at most, of free memory, for each of the three media budgets
# Pixels may take --media-memory-gb, and kept files a share of that. Each budget has a spare share
# more, for small requests while large ones wait. Together that is just under twice the flag.
KEPT_MEDIA_SHARE, SPARE_MEDIA_SHARE = 3 / 4, 1 / 8
DEFAULT_KV_BYTES = 2 * GIB  # on a CPU, whose memory is shared; raised to hold one whole context
SCREENSHOTS_TOKENS = 16384  # eight of 1920x1080 on Qwen3-VL
USABLE_CONTEXT = 8192
# The two pools of a sliding-window model run out together when requests are this many windows long.
USUAL_WINDOWS = 2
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
    window_bytes_per_token: int = 0

    @property
    def kv_bytes(self) -> int:
        windows = self.limits.window_blocks * self.window_bytes_per_token
        return (self.limits.kv_blocks * self.kv_bytes_per_token + windows) * BLOCK_SIZE

    def describe(self) -> list[str]:
        device, limits = self.device, self.limits
        windows = f", {limits.window_blocks * BLOCK_SIZE} in sliding windows" * bool(limits.window)
        return [
            f"Device: {device.name}; precision: {device.precision}; kernels: {device.kernels}",
            f"Memory: {size(self.weights_bytes)} weights, {size(self.activation_bytes)} "
            f"activations, {size(self.media_bytes)} images, {size(self.kv_bytes)} KV cache "
            f"({limits.kv_blocks * BLOCK_SIZE} tokens{windows}), of {size(device.free_bytes)} free",
            f"Context length: {limits.max_model_len} tokens",
            f"A step: up to {limits.step_tokens} tokens and {limits.step_sequences} sequences",
            *self.adjustments,
        ]


def size(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB / 10 else f"{count / (1 << 20):.1f} MiB"


def fit_media_budgets(config: EngineConfig, free_bytes: int) -> tuple[EngineConfig, list[str]]:
    """Lowers the pixel and embedding budgets on a small host. Also returns messages for the log."""
    cap = round(free_bytes * CACHE_SHARE / GIB, 3)
    names = ("media_memory_gb", "mm_processor_cache_gb", "encoder_cache_gb")
    capped = {name: cap for name in names if getattr(config, name) > cap}
    notes = [lowered(f"--{name.replace('_', '-')}", getattr(config, name), cap) for name in capped]
    return replace(config, **capped), notes


def plan_memory(
    config: EngineConfig,
    spec: ModelSpec,
    device: Device,
    measured_bytes: int | None = None,
    extra_kv_bytes: int = 0,
) -> MemoryPlan:
    """`measured_bytes`, from a profiling run, replaces the estimate of weights plus activations.

    It and `extra_kv_bytes`, for each token, are known only once the weights are loaded. They change
    only the KV cache and the context, since the step that was measured must be kept.
    """
    max_positions = spec.decoder.max_positions
    if (config.max_model_len or 0) > max_positions:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is beyond the model's own limit. "
            f"Use --max-model-len {max_positions} or less."
        )
    memory, requested = _Memory(config, spec, device), requested_limits(config, spec, device)
    limits = lower_limits(config, spec, device, requested, memory.goals(), memory.step_bytes)
    adjustments = describe_lowered(spec, requested, limits)
    limits = memory.with_room_for_screenshots(limits)
    if limits.step_tokens > (config.max_num_batched_tokens or limits.step_tokens):
        adjustments.append(
            f"Raised --max-num-batched-tokens to {limits.step_tokens}, since this model takes all "
            f"the tokens of {'a prompt' if limits.two_way_prompts else 'an image'} in one step"
        )
    if extra_kv_bytes:
        memory.per_token += extra_kv_bytes
        adjustments.append(
            f"Layers with large keys keep a 16-bit KV cache: {extra_kv_bytes} more bytes a token"
        )
    weights, per_token, media = memory.weights, memory.per_token, memory.media_bytes(limits)
    activations = measured_bytes - weights if measured_bytes else memory.activation_bytes(limits)
    room = memory.room - activations - media

    if room < memory.least_kv_bytes(limits, blocks_for(MIN_CONTEXT)) + table_bytes(
        limits, MIN_CONTEXT
    ):
        raise StartupError(
            f"{config.model} does not fit in the {size(device.free_bytes)} of free memory: in "
            f"{device.precision} it needs {size(device.free_bytes - room)} before any KV cache, "
            f"{size(weights)} of that for weights. Free some memory, use more devices (-tp), or "
            "use a smaller or quantized model; or lower max_pixels in --mm-processor-kwargs."
        )
    longest = memory.longest_context(limits, room)
    context = config.max_model_len or longest
    if not longest:
        raise StartupError(
            f"The KV cache is too small for one block of {size(memory.least_kv_bytes(limits, 1))}. "
            "Raise --kv-cache-gb or --cache-max-entry-count."
        )
    if context > longest:
        needed, there = (memory.least_kv_bytes(limits, blocks_for(n)) for n in (context, longest))
        raise StartupError(
            f"--max-model-len {context} needs {size(needed)} of KV cache, and there "
            f"is {size(there)}. Use --max-model-len {longest} or less, or make room."
        )
    if not config.max_model_len and longest < max_positions:
        adjustments.append(lowered("--max-model-len", max_positions, longest))

    tables = table_bytes(limits, context)
    if config.kv_cache_gb and config.kv_cache_gb * GIB > room - tables:
        raise StartupError(
            f"--kv-cache-gb {config.kv_cache_gb:g} is more than the model leaves free. "
            f"Use --kv-cache-gb {max(room - tables, 0) * 100 // GIB / 100} or less."
        )
    blocks = memory.kv_blocks(limits, room - tables)
    if not (config.kv_cache_gb or config.cache_max_entry_count):
        blocks = min(blocks, blocks_for(memory.enough_kv_tokens(limits, context)))
    limits = replace(limits, max_model_len=context, kv_blocks=blocks)
    limits = replace(limits, window_blocks=memory.window_blocks(limits, room - tables))
    activations += tables
    return MemoryPlan(
        device,
        limits,
        weights,
        activations,
        media,
        per_token,
        longest,
        adjustments,
        memory.per_window_token,
    )


class _Memory:
    """What the weights leave of one rank's memory, and what that allows with given limits."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, device: Device) -> None:
        self._config, self._spec, self._device = config, spec, device
        self._ranks = ranks = config.tensor_parallel_size
        self.weights = max(weights_bytes(spec, device, rank, ranks) for rank in range(ranks))
        self.per_token = kv_bytes_per_token(spec, device, 0, ranks)
        self.per_window_token = window_bytes_per_token(spec, device, 0, ranks)
        # On a GPU, the worker has already set headroom aside.
        usable = device.free_bytes * (1 if device.is_gpu else 1 - HEADROOM_SHARE)
        self.room = int(usable) - self.weights

    def activation_bytes(self, limits: Limits) -> int:
        return activation_bytes(self._spec, self._device, limits, self._ranks)

    def media_bytes(self, limits: Limits) -> int:
        config, spec, device = self._config, self._spec, self._device
        cached = limits.encoder_cache_tokens * spec.embedding_width
        in_frontend = (2 * config.media_memory_gb + config.mm_processor_cache_gb) * GIB
        shared = in_frontend / config.total_workers if spec.vision and not device.is_gpu else 0
        return cached * device.numerics.activation_bytes + int(shared)

    def with_room_for_screenshots(self, limits: Limits) -> Limits:
        """The default encoder cache holds only three for a wide model, so it grows if it can."""
        if not self._spec.vision or self._config.encoder_cache_gb != DEFAULT_ENCODER_CACHE_GB:
            return limits
        token_bytes = self._spec.embedding_width * self._device.numerics.activation_bytes
        tokens = min(SCREENSHOTS_TOKENS, int(self.room * CACHE_SHARE / token_bytes))
        larger = replace(limits, encoder_cache_tokens=max(limits.encoder_cache_tokens, tokens))
        return larger if self.goals().ample(larger) else limits

    def step_bytes(self, limits: Limits) -> int:
        return self.activation_bytes(limits) + self.media_bytes(limits)

    def least_kv_bytes(self, limits: Limits, blocks: int, usual: bool = False) -> int:
        """For these blocks, and the window blocks that one request needs, or that usual ones do."""
        windows = max(min(blocks, limits.blocks_per_window), usual * blocks // USUAL_WINDOWS)
        windows += limits.window_blocks_per_step
        return (blocks * self.per_token + windows * self.per_window_token) * BLOCK_SIZE

    def kv_blocks(self, limits: Limits, room: int) -> int:
        allowed = self._allowed_kv_bytes(room)
        counts = range(1, allowed // (self.per_token * BLOCK_SIZE) + 1)
        most, balanced = (
            bisect(counts, allowed, key=partial(self.least_kv_bytes, limits, usual=usual))
            for usual in (False, True)
        )
        return max(balanced, min(most, blocks_for(self._config.max_model_len or 0)))

    def window_blocks(self, limits: Limits, room: int) -> int:
        """What `limits.kv_blocks` leave room for, and no more than could be of use."""
        if not limits.window:
            return 0
        config, block_bytes = self._config, self.per_window_token * BLOCK_SIZE
        left = self._allowed_kv_bytes(room) - limits.kv_blocks * BLOCK_SIZE * self.per_token
        useful = min(limits.kv_blocks, 2 * limits.step_sequences * limits.blocks_per_window)
        if not (self._device.is_gpu or config.kv_cache_gb or config.cache_max_entry_count):
            useful = min(useful, max(DEFAULT_KV_BYTES // block_bytes, limits.blocks_per_window))
        return min(left // block_bytes, useful + limits.window_blocks_per_step)

    def _allowed_kv_bytes(self, room: int) -> int:
        config = self._config
        return int((config.kv_cache_gb or 0) * GIB or room * (config.cache_max_entry_count or 1))

    def longest_context(self, limits: Limits, room: int) -> int:
        """The longest whose KV blocks fit in `room` beside the tables for that length."""

        def too_long(blocks: int) -> bool:
            return blocks > self.kv_blocks(limits, room - table_bytes(limits, blocks * BLOCK_SIZE))

        most = self._spec.decoder.max_positions
        return min(bisect(range(1, blocks_for(most) + 1), False, key=too_long) * BLOCK_SIZE, most)

    def enough_kv_tokens(self, limits: Limits, context: int) -> int:
        """The default KV cache is no larger, or a small model would get millions of blocks."""
        enough = 2 * limits.step_sequences * context
        if not self._device.is_gpu:
            enough = min(enough, DEFAULT_KV_BYTES // self.per_token)
        return max(enough, context)

    def goals(self) -> Goals:
        config, spec = self._config, self._spec
        longest = config.max_model_len or spec.decoder.max_positions
        usable = config.max_model_len or min(USABLE_CONTEXT, longest)

        def holds(limits: Limits, context: int, kv_tokens: int = 0) -> bool:
            room = self.room - self.step_bytes(limits) - table_bytes(limits, context)
            if config.kv_cache_gb:
                return room >= config.kv_cache_gb * GIB
            return self.kv_blocks(limits, room) >= blocks_for(max(context, kv_tokens))

        def ample(limits: Limits) -> bool:
            if holds(limits, longest, self.enough_kv_tokens(limits, longest)):
                return True  # more room would go unused
            vision = with_max_item(spec, limits.max_item_patches).vision
            two_images = min(2 * vision.max_item_tokens, longest) if vision else 0
            modest = self.activation_bytes(limits) <= self.room * ACTIVATION_SHARE
            return modest and holds(limits, max(usable, two_images))

        return Goals(
            ample=ample,
            usable=lambda limits: holds(limits, usable),
            # A step cannot be filled unless the KV cache holds its tokens.
            possible=lambda limits: holds(limits, MIN_CONTEXT, limits.step_tokens),
        )

"""The bytes that a model takes on one rank, computed from its spec without loading it."""

from msgspec.structs import replace

from ...kernels.formats import Numerics, Role, WeightFormat
from ..protocol import BLOCK_SIZE, Device, Limits
from ..specs import ModelSpec, VisionSpec

# The logits, in a graph's buffer too; in float32; and two more copies for logprobs and the sampler.
SAMPLER_BYTES_PER_LOGIT = 16


def weights_bytes(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    decoder, numerics = spec.decoder, device.numerics
    layer_weights = sum(half.weight_count(rank, ranks) for half in decoder.halves)
    gate_weights = sum(half.gate_weight_count(rank, ranks) for half in decoder.halves)
    table = decoder.vocab_size * decoder.width // ranks
    stored_bytes = 4 if spec.stored_dtype == "float32" else 2
    head_bytes = numerics.weights["head"].bytes_per_weight
    embedding_bytes = 0 if decoder.tied_head else stored_bytes
    if spec.pooling and not spec.hf:
        embedding_bytes, head_bytes = stored_bytes, 0
    # At most, since a file may hold 16 bits a weight.
    adapter_bytes = sum(each.file_bytes for each in spec.adapters) * (1 + numerics.is_exact)
    return int(
        layer_weights * _format(spec, numerics, "decoder").bytes_per_weight
        + gate_weights * numerics.weights["gate"].bytes_per_weight
        + table * (embedding_bytes + head_bytes)
        + adapter_bytes
        + decoder.vocab_size * decoder.layer_inputs_width // ranks * stored_bytes
        + (_vision_bytes(spec, spec.vision, numerics, rank) if spec.vision else 0)
    )


def kv_bytes_per_token(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    return sum(half.bytes_per_token(device.numerics, rank, ranks) for half in spec.decoder.halves)


def window_bytes_per_token(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    halves = spec.decoder.halves
    return sum(half.bytes_per_window_token(device.numerics, rank, ranks) for half in halves)


def activation_bytes(spec: ModelSpec, device: Device, limits: Limits, ranks: int = 1) -> int:
    """All that grows with a step's budgets, at its peak on rank 0, which has the largest shards.

    The decoder needs its widest layer's activations and the sampler's memory. The encoder runs
    before it, so only the images that it has paused are there at the same time.
    """
    spec = with_max_item(spec, limits.max_item_patches)
    decoder, vision, numerics = spec.decoder, spec.vision, device.numerics
    values = limits.step_tokens * max(layer.activations_per_token for layer in decoder.layers)
    values += limits.step_tokens * 3 * decoder.layer_inputs_width
    peak = values * numerics.activation_bytes
    if not spec.pooling:
        peak += limits.step_sequences * decoder.vocab_size * SAMPLER_BYTES_PER_LOGIT
    if vision:
        batch = min(limits.step_patches, limits.step_items * vision.max_item_patches)
        encoder = max(batch, vision.max_item_patches) * vision.activations_per_patch
        peak = max(encoder * numerics.activation_bytes, paused_bytes(vision, numerics) + peak)
    per_row = sum(half.bytes_per_row(numerics, 0, ranks) for half in decoder.halves)
    return peak + (limits.step_sequences + limits.recurrent + limits.state_snapshots) * per_row


def table_bytes(limits: Limits, context: int) -> int:
    """Each row's token ids and block table, in int32, for a context of this length."""
    tables = 2 if limits.window else 1
    return (limits.step_sequences + 1) * 4 * (context + tables * (context // BLOCK_SIZE + 1))


def with_max_item(spec: ModelSpec, patches: int) -> ModelSpec:
    """The model as it is served, once the plan has chosen its largest encoder item."""
    return replace(spec, vision=spec.vision and replace(spec.vision, max_item_patches=patches))


def paused_bytes(vision: VisionSpec, numerics: Numerics) -> int:
    """The most that half-encoded images hold between steps. See EncoderPlanner."""
    whole = vision.max_item_patches * vision.activations_per_patch * numerics.activation_bytes
    return whole * 2 // 3


def _format(spec: ModelSpec, numerics: Numerics, role: Role) -> WeightFormat:
    if (stored := spec.quantization) is None or role not in stored.roles:
        return numerics.weights[role]
    group = stored.group_size or spec.decoder.width
    if stored.fp8:
        return numerics.fp8_format(role, group)
    return numerics.codes_format(stored.bits, group)


def _vision_bytes(spec: ModelSpec, vision: VisionSpec, numerics: Numerics, rank: int) -> float:
    return (
        vision.shard_parameters(rank) * _format(spec, numerics, "vision").bytes_per_weight
        + vision.outer_parameters * numerics.weights["connector"].bytes_per_weight
    )

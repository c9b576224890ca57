"""The bytes that a model takes on one rank, from its sizes alone."""

from ...kernels.formats import Numerics, WeightFormat
from ..protocol import Device, Limits
from ..specs import ModelSpec, VisionSpec
from ..specs.model import block_parameters
from .shards import head_share, mlp_share


def weights_bytes(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    """The head counts even if it is tied: the kernels pack their own copy of the token table."""
    decoder, numerics = spec.decoder, device.numerics
    query, kv = head_share(decoder, rank, ranks)
    attention = 2 * (len(query) + len(kv)) * decoder.head_dim
    mlp = 3 * len(mlp_share(decoder.mlp_width, rank, ranks))
    blocks = decoder.experts * decoder.layers * decoder.width * (attention + mlp)
    table = decoder.vocab_size * decoder.width // ranks
    stored_bytes = 4 if spec.stored_dtype == "float32" else 2
    return int(
        blocks * _decoder_format(spec, numerics).bytes_per_weight
        + table * (stored_bytes + numerics.weights["head"].bytes_per_weight)
        + (_vision_bytes(spec.vision, numerics) if spec.vision else 0)
    )


def kv_bytes_per_token(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    decoder = spec.decoder
    per_head = device.numerics.kv_head_bytes(decoder.head_dim)
    return 2 * decoder.layers * len(head_share(decoder, rank, ranks).kv) * per_head


def activation_bytes(spec: ModelSpec, device: Device, limits: Limits) -> int:
    """What one full step holds at its peak: a block's tensors, and the sampler's copies."""
    decoder, vision = spec.decoder, spec.vision
    values = limits.step_tokens * (8 * decoder.width + 4 * decoder.mlp_width)
    if vision:
        batch = min(limits.step_patches, limits.step_items * vision.max_item_patches)
        values += max(batch, vision.max_item_patches) * (8 * vision.width + 2 * vision.mlp_width)
    return values * device.activation_bytes + limits.step_sequences * decoder.vocab_size * 32


def _decoder_format(spec: ModelSpec, numerics: Numerics) -> WeightFormat:
    """Published checkpoints quantize the decoder's blocks, and nothing else."""
    if spec.quantization is None:
        return numerics.weights["decoder"]
    group = spec.quantization.group_size or spec.decoder.width
    return numerics.codes_format(spec.quantization.bits, group)


def _vision_bytes(vision: VisionSpec, numerics: Numerics) -> float:
    """All that is outside the transformer layers is counted in the connector's format."""
    gated = vision.activation == "silu"
    blocks = vision.layers * block_parameters(vision.width, vision.mlp_width, gated)
    blocks = min(blocks, vision.parameters)
    return (
        blocks * numerics.weights["vision"].bytes_per_weight
        + (vision.parameters - blocks) * numerics.weights["connector"].bytes_per_weight
    )

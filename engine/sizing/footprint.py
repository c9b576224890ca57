"""The bytes that a model takes on one rank, from its sizes alone."""

from ..protocol import Device, Limits
from ..specs import ModelSpec, VisionSpec
from ..specs.model import block_parameters
from .shards import head_share, mlp_share

KV_SCALE_BYTES = 4  # for each head of each token in an int8 cache
GROUP_BYTES = 4  # for the scale and zero point of a group of quantized weights
LONGEST_CPU_GROUP = 128  # the C kernels repeat the scale of a longer one


def weights_bytes(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    """The head counts even if it is tied: the kernels pack their own copy of the token table."""
    decoder = spec.decoder
    query, kv = head_share(decoder, rank, ranks)
    attention = 2 * (len(query) + len(kv)) * decoder.head_dim
    mlp = 3 * len(mlp_share(decoder.mlp_width, rank, ranks))
    blocks = decoder.experts * decoder.layers * decoder.width * (attention + mlp)
    table = decoder.vocab_size * decoder.width // ranks
    stored_bytes = 4 if spec.stored_dtype == "float32" else 2
    return int(
        blocks * _bytes_per_block_weight(spec, device)
        + table * (stored_bytes + device.weight_bytes)
        + (_vision_bytes(spec.vision, device) if spec.vision else 0)
    )


def kv_bytes_per_token(spec: ModelSpec, device: Device, rank: int = 0, ranks: int = 1) -> int:
    decoder = spec.decoder
    per_head = decoder.head_dim * device.kv_bytes + (KV_SCALE_BYTES if device.kv_bytes == 1 else 0)
    return 2 * decoder.layers * len(head_share(decoder, rank, ranks).kv) * per_head


def activation_bytes(spec: ModelSpec, device: Device, limits: Limits) -> int:
    """What one full step holds at its peak: a block's tensors, and the sampler's copies."""
    decoder, vision = spec.decoder, spec.vision
    values = limits.step_tokens * (8 * decoder.width + 4 * decoder.mlp_width)
    if vision:
        batch = min(limits.step_patches, limits.step_items * vision.max_item_patches)
        values += max(batch, vision.max_item_patches) * (8 * vision.width + 2 * vision.mlp_width)
    return values * device.activation_bytes + limits.step_sequences * decoder.vocab_size * 32


def _bytes_per_block_weight(spec: ModelSpec, device: Device) -> float:
    """Published checkpoints quantize the decoder's blocks, and nothing else."""
    if spec.quantization is None:
        return device.weight_bytes
    group = spec.quantization.group_size or spec.decoder.width
    if not device.is_gpu and device.activation_bytes == 4:
        group = min(group, LONGEST_CPU_GROUP)
    return spec.quantization.bits / 8 + GROUP_BYTES / group


def _vision_bytes(vision: VisionSpec, device: Device) -> float:
    """Only the blocks are ever rounded to int8."""
    gated = vision.activation == "silu"
    blocks = vision.layers * block_parameters(vision.width, vision.mlp_width, gated)
    blocks = min(blocks, vision.parameters)
    return blocks * device.weight_bytes + (vision.parameters - blocks) * device.activation_bytes

"""The scheduler's budgets for one step, before the memory plan lowers them to fit."""

from msgspec.structs import replace

from ..config import EngineConfig
from ..protocol import Device, Limits
from ..specs import DecoderSpec, ModelSpec, MoeSpec

# The defaults of --max-num-batched-tokens and --max-num-seqs.
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096
CPU_STEP_SEQUENCES, GPU_STEP_SEQUENCES = 64, 256
# The ratio of compute to memory bandwidth: the tokens computed in the time it takes to read the
# weights. It sets the cost of a draft token.
CPU_STEP_COST_TOKENS, GPU_STEP_COST_TOKENS = 12, 128
MIN_CPU_PREFILL_TOKENS = 4 * CPU_STEP_COST_TOKENS  # with fewer, reading the weights would dominate
CPU_ATTENTION_SLOWDOWN = 2  # for each operation: it is in float32, and linear layers in integers
MAX_STEP_PATCHES = 1 << 16
IDLE_VISION_FACTOR = 4  # when no request is decoding, a step may do this much more vision work
# Decode-only steps between encoder steps. Each is some 50 times shorter, so images barely slow.
CPU_STEPS_BETWEEN_ENCODES = 3


def requested_limits(config: EngineConfig, spec: ModelSpec, device: Device) -> Limits:
    """From the options and the device's defaults. The memory plan sets the context and blocks."""
    on_gpu = device.is_gpu
    tokens = config.max_num_batched_tokens or (GPU_STEP_TOKENS if on_gpu else CPU_STEP_TOKENS)
    sequences = config.max_num_seqs or (GPU_STEP_SEQUENCES if on_gpu else CPU_STEP_SEQUENCES)
    decoder, flops = spec.decoder, device.step_flops * config.tensor_parallel_size
    token_flops = 2 * decoder.active_weight_count
    position_flops = 4 * sum(
        each.heads * each.head_dim for each in decoder.attentions if not each.window
    )
    position_cost = position_flops * (1 if on_gpu else CPU_ATTENTION_SLOWDOWN)
    prefill_tokens = max(int(flops / token_flops), MIN_CPU_PREFILL_TOKENS)
    limits = Limits(
        max_model_len=0,
        kv_blocks=0,
        step_tokens=tokens,
        step_sequences=min(sequences, tokens),
        draft_tokens=config.num_speculative_tokens,
        step_cost_tokens=_step_cost_tokens(decoder, on_gpu),
        recurrent=decoder.is_recurrent,
        window=decoder.window,
        dynamic_rope_from=decoder.dynamic_rope_from,
        prefill_tokens_while_streaming=(
            None if on_gpu or config.max_num_batched_tokens else prefill_tokens
        ),
        costly_positions=max(token_flops // position_cost, tokens),
    )
    if not (vision := spec.vision):
        return limits
    patches = config.max_num_batched_patches or int(flops / (2 * vision.parameters))
    full_attention_layers = (
        len(vision.full_attention_layers) if vision.window_size else vision.layers
    )
    if decoder.two_way_prompts:
        longest = config.max_model_len or decoder.max_positions
        limits = replace(limits, two_way_tokens=longest, two_way_prompts=True)
    elif decoder.is_two_way:
        limits = replace(limits, two_way_tokens=vision.max_item_tokens)
    return replace(
        limits,
        step_tokens=max(tokens, limits.least_step_tokens),
        step_items=config.vision_max_batch_size,
        step_patches=min(patches * IDLE_VISION_FACTOR, MAX_STEP_PATCHES),
        step_patches_while_streaming=min(patches, MAX_STEP_PATCHES),
        steps_between_encodes=0 if on_gpu else CPU_STEPS_BETWEEN_ENCODES,
        vision_layers=vision.layers,
        costly_patches=vision.parameters // (2 * vision.width * max(full_attention_layers, 1)),
        max_item_patches=vision.max_item_patches,
        encoder_cache_tokens=encoder_cache_tokens(config, spec, device),
    )


def _step_cost_tokens(decoder: DecoderSpec, on_gpu: bool) -> int:
    """A further token reads experts of its own, so it is cheap only in the other weights."""
    dense = GPU_STEP_COST_TOKENS if on_gpu else CPU_STEP_COST_TOKENS
    routed = sum(half.routed_weight_count for half in decoder.halves if isinstance(half, MoeSpec))
    share = routed / (decoder.active_weight_count + decoder.vocab_size * decoder.width)
    return round(dense * (1 - share) / (1 + dense * share))


def encoder_cache_tokens(config: EngineConfig, spec: ModelSpec, device: Device) -> int:
    """What --encoder-cache-gb holds, and at least the largest item."""
    assert spec.vision
    embedding_bytes = spec.embedding_width * device.numerics.activation_bytes
    return max(int(config.encoder_cache_gb * 2**30 / embedding_bytes), spec.vision.max_item_tokens)

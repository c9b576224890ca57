"""Reads the layers that later Qwen decoders add to Qwen3's: experts, and delta nets."""

from msgspec.structs import replace

from .decoder import DecoderSpec, DeltaNetSpec, DenseMlpSpec, MoeSpec
from .llama import layer_types
from .settings import Settings, require


def with_experts(decoder: DecoderSpec, text: Settings) -> DecoderSpec:
    """Replaces the MLPs of a dense decoder, but for those that the config keeps."""
    require(text, "norm_topk_prob", True)
    dense = decoder.layers[0].mlp
    assert isinstance(dense, DenseMlpSpec)
    shared_width = text.get("shared_expert_intermediate_size")
    moe = MoeSpec(
        width=dense.width,
        norm_eps=dense.norm_eps,
        experts=text.get("num_local_experts") or text["num_experts"],
        top_k=text["num_experts_per_tok"],
        expert=replace(dense, intermediate_width=text["moe_intermediate_size"]),
        shared=replace(dense, intermediate_width=shared_width) if shared_width else None,
    )
    step, kept = text.get("decoder_sparse_step", 1), text.get("mlp_only_layers") or ()
    layers = tuple(
        layer if index in kept or (index + 1) % step else replace(layer, mlp=moe)
        for index, layer in enumerate(decoder.layers)
    )
    return replace(decoder, layers=layers)


def with_delta_nets(decoder: DecoderSpec, text: Settings) -> DecoderSpec:
    """Replaces the attention of the layers whose type is linear_attention."""
    require(text, "attn_output_gate", True)
    require(text, "output_gate_type", "swish", "silu")
    delta_net = DeltaNetSpec(
        width=decoder.width,
        norm_eps=decoder.norm_eps,
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )
    kinds = layer_types(text, "linear_attention", text.get("full_attention_interval", 4))
    layers = tuple(
        layer if kind == "full_attention" else replace(layer, mixer=delta_net)
        for layer, kind in zip(decoder.layers, kinds, strict=True)
    )
    return replace(decoder, layers=layers)

"""Reads the configs of Gemma 3 and Gemma 4."""

import math
from typing import Any

from msgspec.structs import replace

from ..errors import StartupError
from .decoder import (
    AttentionSpec,
    DecoderSpec,
    DenseMlpSpec,
    LayerInputSpec,
    LayerSpec,
    NormedMoeSpec,
)
from .llama import layer_types
from .model import ModelSpec, VisionSpec
from .rope import RopeSpec, read_proportional_rope, read_rope
from .settings import ACTIVATIONS, Settings, decoder_section, read_activation, require

SLIDING, FULL = "sliding_attention", "full_attention"
IMAGE_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # those on which Gemma 4 was trained

# transformers' defaults, which published configs leave out.
TEXT = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
}
GEMMA3_TEXT = TEXT | {
    "vocab_size": 262_208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GEMMA4_TEXT = TEXT | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "global_head_dim": 512,
}
VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
VISION |= {"patch_size": 16}
SIGLIP = VISION | {"num_hidden_layers": 12, "image_size": 224, "hidden_act": "gelu_pytorch_tanh"}
GEMMA4_VISION = VISION | {"num_hidden_layers": 16, "pooling_kernel_size": 3}
GEMMA4_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def read_gemma3(config: Settings) -> ModelSpec:
    text = GEMMA3_TEXT | decoder_section(config)
    require(text, "use_bidirectional_attention", False, None)
    sees = "vision_config" in config
    details = {"scale": text["query_pre_attn_scalar"] ** -0.5, "two_way": sees}
    layers = [
        LayerSpec(_attention(text, kind, **details), _mlp(text, text["intermediate_size"]))
        for kind in layer_types(text, SLIDING, text.get("sliding_window_pattern", 6))
    ]
    if sees:  # transformers caps only the logits of a text model
        text |= {"final_logit_softcapping": None}
    decoder = _decoder(config, text, layers)
    return ModelSpec(
        family="gemma3", decoder=decoder, vision=_siglip(config, decoder) if sees else None
    )


def read_gemma4(config: Settings) -> ModelSpec:
    text: Settings = GEMMA4_TEXT | decoder_section(config)
    two_way = require(text, "use_bidirectional_attention", None, "vision") == "vision"
    text["rope_parameters"] = {FULL: GEMMA4_FULL_ROPE} | text.get("rope_parameters", {})
    kinds = [*layer_types(text, SLIDING, 6)[:-1], FULL]
    own_kv = kinds[: len(kinds) - (text.get("num_kv_shared_layers") or 0)]
    sources = {kind: index for index, kind in enumerate(own_kv)}

    def layer(index: int, kind: str) -> LayerSpec:
        shares = index >= len(own_kv)
        attention = _attention(
            text | _own_settings(text, index, kind),
            kind,
            scale=1.0,
            two_way=two_way and kind == SLIDING,
            value_norm=True,
            keys_as_values=bool(text.get("attention_k_eq_v")) and kind == FULL,
            kv_layer=sources[kind] if shares else None,
        )
        doubled = shares and bool(text.get("use_double_wide_mlp"))
        mlp = _mlp(text, text["intermediate_size"] * (1 + doubled))
        layer_input = None
        if input_width := text["hidden_size_per_layer_input"]:
            layer_input = LayerInputSpec(
                **_half(text), input_width=input_width, activation=mlp.activation
            )
        mlp = _experts(text, mlp) if text.get("enable_moe_block") else mlp
        return LayerSpec(attention, mlp, layer_input, scaled=True)

    if text["hidden_size_per_layer_input"]:
        require(text, "vocab_size_per_layer_input", text["vocab_size"])
    decoder = _decoder(config, text, [layer(*each) for each in enumerate(kinds)])
    vision = config.get("vision_config")
    vision = None if vision is None else _gemma4_vision(GEMMA4_VISION | vision, decoder)
    return ModelSpec(family="gemma4", decoder=decoder, vision=vision)


def limit_image_tokens(vision: VisionSpec, settings: Settings) -> VisionSpec:
    """`max_soft_tokens` at start-up is also the most that a request may ask for."""
    tokens = settings.get("max_soft_tokens") or vision.max_item_tokens
    if tokens not in IMAGE_TOKEN_BUDGETS:
        raise StartupError(
            f"max_soft_tokens must be one of {IMAGE_TOKEN_BUDGETS}, not {tokens!r}. "
            "Set it with --mm-processor-kwargs."
        )
    return replace(vision, max_item_patches=tokens * vision.merge_size**2)


def _own_settings(text: Settings, index: int, kind: str) -> Settings:
    """What a layer has unlike the others. transformers saves this as a table."""
    if table := text.get("per_layer_config"):
        return next((own for key, own in table.items() if int(key) == index), {})
    if kind == SLIDING:
        return {}
    kv_heads = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
    return {
        "head_dim": text["global_head_dim"],
        "num_key_value_heads": kv_heads or text["num_key_value_heads"],
    }


def _half(text: Settings) -> dict[str, Any]:
    return {"width": text["hidden_size"], "norm_eps": text["rms_norm_eps"], "post_norm": True}


def _attention(text: Settings, kind: str, **details: Any) -> AttentionSpec:
    return AttentionSpec(
        **_half(text),
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_dim=text["head_dim"],
        rope=_rope(text, kind),
        qkv_bias=bool(text.get("attention_bias")),
        output_bias=bool(text.get("attention_bias")),
        qk_norm=True,
        window=text["sliding_window"] if kind == SLIDING else 0,
        **details,
    )


def _rope(text: Settings, kind: str) -> RopeSpec:
    """Settings that name no kind of layer, as in older configs, are the full layers'."""
    given = text.get("rope_parameters", {})
    if kind == SLIDING:
        rope = {"rope_theta": text.get("rope_local_base_freq", 1e4)} | (given.get(kind) or {})
    else:
        rope = {"rope_theta": 1e6} | (given.get(kind) or {}) | given
    read = read_proportional_rope if rope.get("rope_type") == "proportional" else read_rope
    return read(text | {"rope_parameters": rope}, text["head_dim"])


def _mlp(text: Settings, width: int) -> DenseMlpSpec:
    name = require(text, "hidden_activation", "gelu_pytorch_tanh", "gelu", "silu")
    return DenseMlpSpec(**_half(text), intermediate_width=width, activation=ACTIVATIONS[name])


def _experts(text: Settings, shared: DenseMlpSpec) -> NormedMoeSpec:
    expert = _mlp(text, text["moe_intermediate_size"])
    count, top_k = text["num_experts"], text["top_k_experts"]
    return NormedMoeSpec(**_half(text), experts=count, top_k=top_k, expert=expert, shared=shared)


def _decoder(config: Settings, text: Settings, layers: list[LayerSpec]) -> DecoderSpec:
    return DecoderSpec(
        vocab_size=text["vocab_size"],
        width=text["hidden_size"],
        layers=tuple(layers),
        max_positions=text["max_position_embeddings"],  # which allows for any scaling
        norm_eps=text["rms_norm_eps"],
        tied_head=config.get("tie_word_embeddings", True),
        embedding_scale=text["hidden_size"] ** 0.5,
        logit_soft_cap=text.get("final_logit_softcapping") or 0.0,
        overflows_float16=True,
        media_input_id=text.get("pad_token_id") or 0,
    )


def _siglip(config: Settings, decoder: DecoderSpec) -> VisionSpec:
    vision = SIGLIP | config["vision_config"]
    width, patch_size = vision["hidden_size"], vision["patch_size"]
    side = vision["image_size"] // patch_size
    return VisionSpec(
        **_encoder_sizes(vision),
        norm_eps=vision.get("layer_norm_eps", 1e-6),
        activation=read_activation(vision),
        merge_size=side // math.isqrt(config.get("mm_tokens_per_image", 256)),
        max_item_patches=side**2,
        outer_parameters=width * (3 * patch_size**2 + side**2 + decoder.width),
    )


def _gemma4_vision(vision: Settings, decoder: DecoderSpec) -> VisionSpec:
    width, heads, pooled = (
        vision[key] for key in ("hidden_size", "num_attention_heads", "pooling_kernel_size")
    )
    require(vision, "num_key_value_heads", heads)
    require(vision, "head_dim", width // heads)
    require(vision, "hidden_activation", "gelu_pytorch_tanh")
    positions = vision.get("position_embedding_size", 10_240)
    return VisionSpec(
        **_encoder_sizes(vision),
        norm_eps=vision.get("rms_norm_eps", 1e-6),
        activation="gelu_tanh",
        merge_size=pooled,
        max_item_patches=IMAGE_TOKEN_BUDGETS[-1] * pooled**2,
        outer_parameters=width * (3 * vision["patch_size"] ** 2 + 2 * positions + decoder.width),
        norm="rms",
        qkv_bias=False,
        gated_mlp=True,
        head_norms=True,
        position_table_length=positions,
        rope_base=(vision.get("rope_parameters") or {}).get("rope_theta", 100.0),
        clipped=vision.get("use_clipped_linears", False),
        standardized=vision.get("standardize", False),
    )


def _encoder_sizes(vision: Settings) -> dict[str, Any]:
    return {
        "width": vision["hidden_size"],
        "mlp_width": vision["intermediate_size"],
        "layers": vision["num_hidden_layers"],
        "heads": vision["num_attention_heads"],
        "patch_size": vision["patch_size"],
    }

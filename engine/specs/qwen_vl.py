"""Reads the configs of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from typing import Any

from msgspec.structs import replace

from ..errors import StartupError
from .decoder import DecoderSpec
from .llama import read_decoder
from .model import ModelSpec, VisionSpec
from .qwen_layers import with_delta_nets, with_experts
from .settings import Settings, decoder_section, read_activation, require

FRAMES_PER_ITEM = 2
VISION_ROPE_BASE = 10_000
PUBLISHED_ITEM_TOKENS = 16384  # the limit in every published preprocessor_config.json

# transformers' defaults, which published configs leave out.
DEFAULTS = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2}
QWEN2_DEFAULTS = DEFAULTS | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"}
QWEN2_5_DEFAULTS = DEFAULTS | {
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "tokens_per_second": 4,
}
QWEN3_DEFAULTS = DEFAULTS | {
    "depth": 27,
    "patch_size": 16,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
SECTIONED_ROPE = {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}
INTERLEAVED_ROPE = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
PARTIAL_ROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
QWEN3_5_TEXT_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "intermediate_size": 1}


def read_qwen2_vl(config: Settings) -> ModelSpec:
    decoder = _read_decoder(config, "qwen2", SECTIONED_ROPE)
    vision = QWEN2_DEFAULTS | config["vision_config"]
    width = vision["embed_dim"]
    vision |= {"hidden_size": width, "intermediate_size": int(width * vision["mlp_ratio"])}
    return ModelSpec(family="qwen2_vl", decoder=decoder, vision=_read_vision(vision, decoder))


def read_qwen2_5_vl(config: Settings) -> ModelSpec:
    decoder = _read_decoder(config, "qwen2", SECTIONED_ROPE)
    vision = QWEN2_5_DEFAULTS | config["vision_config"]
    encoder = _read_vision(
        vision,
        decoder,
        gated_mlp=True,
        norm="rms",
        window_size=vision["window_size"] // (vision["patch_size"] * vision["spatial_merge_size"]),
        full_attention_layers=vision["fullatt_block_indexes"],
        positions_per_second=vision["tokens_per_second"],
    )
    return ModelSpec(family="qwen2_5_vl", decoder=decoder, vision=encoder)


def read_qwen3_vl(config: Settings) -> ModelSpec:
    decoder = _read_decoder(config, "qwen3", INTERLEAVED_ROPE)
    return _with_qwen3_vision("qwen3_vl", decoder, config["vision_config"])


def read_qwen3_5(config: Settings) -> ModelSpec:
    decoder = _read_decoder(QWEN3_5_TEXT_DEFAULTS | config, "qwen3_5", PARTIAL_ROPE)
    decoder = with_delta_nets(decoder, decoder_section(config))
    vision = config["vision_config"] | {"deepstack_visual_indexes": []}
    return _with_qwen3_vision("qwen3_5", decoder, vision)


def _with_qwen3_vision(family: str, decoder: DecoderSpec, vision: Settings) -> ModelSpec:
    vision = QWEN3_DEFAULTS | vision
    encoder = _read_vision(
        vision,
        decoder,
        position_table_size=math.isqrt(vision["num_position_embeddings"]),
        deepstack_layers=vision["deepstack_visual_indexes"],
    )
    return ModelSpec(family=family, decoder=decoder, vision=encoder)


def limit_pixels(vision: VisionSpec, *sources: Settings) -> VisionSpec:
    """Sets `max_item_patches` from the first of these processor settings with a pixel limit."""
    for settings in sources:
        size = settings["size"] if isinstance(settings.get("size"), dict) else {}
        limits = (settings.get("max_pixels"), size.get("longest_edge"), size.get("max_pixels"))
        if (pixels := next((limit for limit in limits if limit is not None), None)) is None:
            continue
        token_pixels = (vision.patch_size * vision.merge_size) ** 2
        if not isinstance(pixels, int) or not token_pixels <= pixels < 2**31:
            raise StartupError(
                f"max_pixels must be a whole number from {token_pixels} to {2**31 - 1}, "
                f"not {pixels!r}. Set it with --mm-processor-kwargs."
            )
        return replace(vision, max_item_patches=pixels // token_pixels * vision.merge_size**2)
    return vision


def _read_decoder(config: Settings, kind: str, default_rope: Settings) -> DecoderSpec:
    text = config | decoder_section(config)  # fine-tunes have flat and nested settings together
    rope = default_rope | config.get("rope_parameters", {}) | text.get("rope_parameters", {})
    decoder = read_decoder(text | {"rope_parameters": rope}, kind)
    return with_experts(decoder, text) if "Moe" in config["architectures"][0] else decoder


def _read_vision(vision: Settings, decoder: DecoderSpec, **details: Any) -> VisionSpec:
    require(vision, "temporal_patch_size", FRAMES_PER_ITEM)
    require(vision.get("rope_parameters") or {}, "rope_theta", VISION_ROPE_BASE)
    width, mlp_width = vision["hidden_size"], vision["intermediate_size"]
    patch_size, merge_size = vision["patch_size"], vision["spatial_merge_size"]
    inputs = 3 * FRAMES_PER_ITEM * patch_size**2 + vision.get("num_position_embeddings", 0)
    merged = width * merge_size**2
    mergers = (1 + len(details.get("deepstack_layers", ()))) * merged * (merged + decoder.width)
    return VisionSpec(
        width=width,
        mlp_width=mlp_width,
        layers=vision["depth"],
        heads=vision["num_heads"],
        norm_eps=1e-6,
        activation=read_activation(vision),
        patch_size=patch_size,
        merge_size=merge_size,
        max_item_patches=PUBLISHED_ITEM_TOKENS * merge_size**2,
        outer_parameters=inputs * width + mergers,
        native_resolution=True,
        **details,
    )

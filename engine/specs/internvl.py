"""Reads the config of InternVL, in its original layout or in that of transformers."""

from typing import Any

from .decoder import DecoderSpec
from .llama import read_decoder
from .model import ModelSpec, VisionSpec
from .settings import Settings, decoder_section, read_activation, require

DECODERS = {
    "InternLM2ForCausalLM": "internlm2",
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# transformers' defaults, which a config that it saved may leave out.
HF_VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "norm_type": "layer_norm",
}


def read_internvl(config: Settings) -> ModelSpec:
    text, vision = decoder_section(config), config["vision_config"]
    # Only `architectures` is reliable: model_type and _name_or_path can name another model.
    architecture = require({"the decoder": text["architectures"][0]}, "the decoder", *DECODERS)
    decoder = read_decoder(text, DECODERS[architecture])
    require(config, "select_layer", -1)
    require(config, "force_image_size", vision["image_size"], None)
    require(config, "use_backbone_lora", 0)
    require(config, "use_llm_lora", 0)
    encoder = _read_vision(
        config,
        vision,
        decoder,
        qkv_bias=vision.get("qkv_bias", False),
        qk_norm=vision.get("qk_normalization", True),
        transposed_tokens=require(config, "ps_version", "v1", "v2") == "v1",
    )
    return ModelSpec(family="internvl", decoder=decoder, vision=encoder)


def read_internvl_hf(config: Settings) -> ModelSpec:
    text, vision = decoder_section(config), HF_VISION_DEFAULTS | config["vision_config"]
    decoder = read_decoder(text, require(text, "model_type", "qwen2", "qwen3", "llama"))
    require(config, "vision_feature_layer", -1)
    require(config, "vision_feature_select_strategy", "default")
    require(config, "projector_hidden_act", "gelu")
    require(vision, "use_mean_pooling", True)
    require(vision, "use_absolute_position_embeddings", True)
    encoder = _read_vision(
        config,
        vision,
        decoder,
        qkv_bias=vision.get("attention_bias", False),
        qk_norm=vision.get("use_qk_norm", False),
    )
    return ModelSpec(family="internvl", decoder=decoder, vision=encoder)


def _read_vision(
    config: Settings, vision: Settings, decoder: DecoderSpec, **details: Any
) -> VisionSpec:
    width, patch_size = vision["hidden_size"], _side(vision, "patch_size")
    merge_size = round(1 / require(config, "downsample_ratio", 0.5, 0.25))
    patches = (_side(vision, "image_size") // patch_size) ** 2
    embeddings = width * (3 * patch_size**2 + patches)
    connector = decoder.width * (width * merge_size**2 + decoder.width)
    is_rms = require(vision, "norm_type", "rms_norm", "layer_norm") == "rms_norm"
    return VisionSpec(
        width=width,
        mlp_width=vision["intermediate_size"],
        layers=vision["num_hidden_layers"],
        heads=vision["num_attention_heads"],
        norm="rms" if is_rms else "layer",
        norm_eps=vision.get("layer_norm_eps", 1e-6),
        activation=read_activation(vision),
        patch_size=patch_size,
        merge_size=merge_size,
        max_item_patches=patches,
        outer_parameters=embeddings + connector,
        **details,
    )


def _side(vision: Settings, key: str) -> int:
    """The side of a square, which a config gives as one number or as a pair."""
    size = vision[key]
    return require(vision, key, [size[0]] * 2)[0] if isinstance(size, list) else size

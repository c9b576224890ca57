"""Reads the config of SmolVLM, SmolVLM2 and Idefics3."""

from .llama import read_decoder
from .model import ModelSpec, VisionSpec
from .settings import Settings, decoder_section, read_activation, require

# transformers' defaults, which published configs leave out.
VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
TEXT_DEFAULTS = {"num_attention_heads": 32, "num_hidden_layers": 32, "hidden_size": 4096}


def read_smolvlm(config: Settings) -> ModelSpec:
    text, vision = (
        TEXT_DEFAULTS | decoder_section(config),
        VISION_DEFAULTS | config["vision_config"],
    )
    decoder = read_decoder(text, require(text, "model_type", "llama", "qwen2", "qwen3"))
    width, patch_size = vision["hidden_size"], vision["patch_size"]
    merge_size = config.get("scale_factor", 2)
    patches = (vision["image_size"] // patch_size) ** 2
    embeddings = width * (3 * patch_size**2 + patches)
    connector = width * merge_size**2 * decoder.width
    return ModelSpec(
        family="smolvlm",
        decoder=decoder,
        vision=VisionSpec(
            width=width,
            mlp_width=vision["intermediate_size"],
            layers=vision["num_hidden_layers"],
            heads=vision["num_attention_heads"],
            norm_eps=vision["layer_norm_eps"],
            activation=read_activation(vision),
            patch_size=patch_size,
            merge_size=merge_size,
            max_item_patches=patches,
            outer_parameters=embeddings + connector,
        ),
    )

"""Reads the config of CogVLM2."""

from msgspec.structs import replace

from ..errors import StartupError
from .llama import read_decoder
from .model import ModelSpec, VisionSpec, block_parameters
from .settings import Settings, read_activation, require

FIRST_COGVLM_VOCABULARY = 32000
MERGE_SIZE = 2
# The config lacks these; the model's own code supplies them.
KV_HEADS = 8
ROPE = {"rope_theta": 500_000.0}


def read_cogvlm2(config: Settings) -> ModelSpec:
    if config["vocab_size"] == FIRST_COGVLM_VOCABULARY:
        raise StartupError(
            "This is the first CogVLM, which shares only its architecture's name with CogVLM2. "
            "Supported: CogVLM2, such as cogvlm2-llama3-chat-19B."
        )
    implied = {
        "num_key_value_heads": config.get("num_multi_query_heads", KV_HEADS),
        "rope_parameters": ROPE | config.get("rope_parameters", {}),
    }
    decoder = replace(read_decoder(config | implied, "llama"), experts=2)
    vision = config["vision_config"]
    width, mlp_width = vision["hidden_size"], vision["intermediate_size"]
    layers, patch_size = vision["num_hidden_layers"], vision["patch_size"]
    patches = (vision["image_size"] // patch_size) ** 2
    require(vision, "num_positions", patches + 1)
    ends = width * (3 * patch_size**2 + patches + MERGE_SIZE**2 * width)
    connector = decoder.width * (width + 3 * decoder.mlp_width)
    return ModelSpec(
        family="cogvlm2",
        decoder=decoder,
        vision=VisionSpec(
            width=width,
            mlp_width=mlp_width,
            layers=layers,
            heads=vision["num_heads"],
            norm_eps=vision["layer_norm_eps"],
            activation=read_activation(vision),
            patch_size=patch_size,
            merge_size=MERGE_SIZE,
            max_item_patches=patches,
            parameters=ends + layers * block_parameters(width, mlp_width) + connector,
            marker_tokens=2,
        ),
    )

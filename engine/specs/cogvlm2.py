"""Reads the config of CogVLM2."""

from msgspec.structs import asdict, replace

from ..errors import StartupError
from .decoder import DecoderSpec, LayerSpec, PerModalityAttentionSpec, PerModalityMlpSpec
from .llama import read_decoder
from .model import ModelSpec, VisionSpec
from .settings import Settings, read_activation, require

FIRST_COGVLM_VOCABULARY = 32000
MERGE_SIZE = 2
# These are not in the config: the checkpoint's modeling code hard-codes them.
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
    decoder = _per_modality(read_decoder(config | implied, "llama"))
    vision = config["vision_config"]
    width, patch_size = vision["hidden_size"], vision["patch_size"]
    patches = (vision["image_size"] // patch_size) ** 2
    require(vision, "num_positions", patches + 1)
    embeddings = width * (3 * patch_size**2 + patches)
    downsampler = MERGE_SIZE**2 * width**2
    connector = decoder.width * (width + 3 * config["intermediate_size"])
    return ModelSpec(
        family="cogvlm2",
        decoder=decoder,
        vision=VisionSpec(
            width=width,
            mlp_width=vision["intermediate_size"],
            layers=vision["num_hidden_layers"],
            heads=vision["num_heads"],
            norm_eps=vision["layer_norm_eps"],
            activation=read_activation(vision),
            patch_size=patch_size,
            merge_size=MERGE_SIZE,
            max_item_patches=patches,
            outer_parameters=embeddings + downsampler + connector,
            marker_tokens=2,
        ),
    )


def _per_modality(decoder: DecoderSpec) -> DecoderSpec:
    layers = tuple(
        LayerSpec(
            PerModalityAttentionSpec(**asdict(layer.mixer)), PerModalityMlpSpec(**asdict(layer.mlp))
        )
        for layer in decoder.layers
    )
    return replace(decoder, layers=layers)

"""A checkpoint's settings, with the user's overrides applied."""

from typing import Any

from ...kernels.formats import Activation
from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..errors import StartupError

Settings = dict[str, Any]

# From the names of `hidden_act` to those of the kernels. The first is the default.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}
DECODER_SECTIONS = ("text_config", "llm_config")
# A top-level override of these also applies to a nested decoder config.
CONTEXT_KEYS = ("rope_parameters", "max_position_embeddings")


def read_config(checkpoint: Checkpoint, options: EngineConfig) -> Settings:
    """config.json with `hf_overrides` applied, and all RoPE settings in `rope_parameters`."""
    config = _normalize_rope(checkpoint.read_json("config.json", required=True))
    overrides = _normalize_rope(options.hf_overrides)
    context = {key: overrides[key] for key in CONTEXT_KEYS if key in overrides}
    nested = {section: context for section in DECODER_SECTIONS if config.get(section)}
    return merge_settings(merge_settings(config, nested), overrides)


def architecture_of(config: Settings) -> str:
    return (config.get("architectures") or ["not named in its config.json"])[0]


def decoder_section(config: Settings) -> Settings:
    """The decoder's nested settings, or the whole config if it has none."""
    section = next((config[key] for key in DECODER_SECTIONS if config.get(key)), config)
    tied = config.get("tie_word_embeddings") or section.get("tie_word_embeddings")
    return section | {"tie_word_embeddings": bool(tied)}


def require(settings: Settings, key: str, *supported: Any) -> Any:
    """Reads a setting, and refuses any value but these. The first is its default."""
    value = settings.get(key, supported[0])
    if value not in supported:
        raise StartupError(
            f"config.json sets {key} to {value}. Supported: {', '.join(map(str, supported))}."
        )
    return value


def read_activation(vision: Settings) -> Activation:
    return ACTIVATIONS[require(vision, "hidden_act", *ACTIVATIONS)]


def _normalize_rope(config: Settings) -> Settings:
    """Gives RoPE settings one spelling, so that an override in any spelling replaces them."""
    config = {
        key: _normalize_rope(value) if key in DECODER_SECTIONS and value else value
        for key, value in config.items()
    }
    rope = {"rope_theta": config.pop("rope_theta")} if "rope_theta" in config else {}
    if "rope_scaling" in config and not config["rope_scaling"]:
        rope["rope_type"] = "default"
    for key in ("rope_parameters", "rope_scaling"):
        given = config.pop(key, None) or {}
        rope |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    return config | {"rope_parameters": rope} if rope else config


def merge_settings(base: Settings, overrides: Settings) -> Settings:
    merged = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_settings(base[key], value) if nested else value
    return merged

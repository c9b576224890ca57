"""Reads the config of a decoder: Llama, or one of those that differ from it in details."""

from .model import DecoderSpec, ModelSpec
from .rope import read_rope
from .settings import Settings, require

QWEN3_HEAD_DIM = 128


def read_text_model(config: Settings) -> ModelSpec:
    kind = require(config, "model_type", "llama", "qwen2", "qwen3")
    return ModelSpec(family="text", decoder=read_decoder(config, kind))


def read_decoder(config: Settings, kind: str) -> DecoderSpec:
    """`kind` is llama, qwen2, qwen3 or internlm2."""
    require(config, "hidden_act", "silu")
    require(config, "use_sliding_window", False, None)
    width, heads, rope = config["hidden_size"], config["num_attention_heads"], read_rope(config)
    bias = config.get("bias", True) if kind == "internlm2" else config.get("attention_bias", False)
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        width=width,
        mlp_width=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or (QWEN3_HEAD_DIM if kind == "qwen3" else width // heads),
        max_positions=rope.context(config["max_position_embeddings"]),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=bias or kind == "qwen2",
        output_bias=bias and kind != "qwen2",
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
        qk_norm=kind == "qwen3",
    )

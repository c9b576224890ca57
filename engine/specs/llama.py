"""Reads the config of a Llama-style decoder: Llama, Qwen2, Qwen3 or InternLM2."""

from .decoder import AttentionSpec, DecoderSpec, DenseMlpSpec, LayerSpec
from .model import ModelSpec
from .rope import read_rope
from .settings import Settings, require

QWEN3_HEAD_DIM = 128
MAX_LAYERS = 4096  # each layer has a spec, so an absurd count must not reach the allocator


def read_text_model(config: Settings) -> ModelSpec:
    kind = require(config, "model_type", "llama", "qwen2", "qwen3")
    return ModelSpec(family="text", decoder=read_decoder(config, kind))


def read_decoder(config: Settings, kind: str) -> DecoderSpec:
    """`kind` is llama, qwen2, qwen3, qwen3_5 or internlm2."""
    activation = require(config, "hidden_act", "silu")
    require(config, "use_sliding_window", False, None)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or (QWEN3_HEAD_DIM if kind == "qwen3" else width // heads)
    rope, norm_eps = (
        read_rope(config, head_dim, kind == "qwen3_5"),
        config.get("rms_norm_eps", 1e-6),
    )
    bias = config.get("bias", True) if kind == "internlm2" else config.get("attention_bias", False)
    attention = AttentionSpec(
        width=width,
        norm_eps=norm_eps,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        rope=rope,
        qkv_bias=bias or kind == "qwen2",
        output_bias=bias and kind != "qwen2",
        qk_norm=kind in ("qwen3", "qwen3_5"),
        output_gate=kind == "qwen3_5",
    )
    mlp = DenseMlpSpec(
        width=width,
        norm_eps=norm_eps,
        intermediate_width=config["intermediate_size"],
        activation=activation,
        bias=config.get("mlp_bias", False),
    )
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        width=width,
        layers=(LayerSpec(attention, mlp),) * layer_count(config),
        max_positions=rope.max_positions(config["max_position_embeddings"]),
        norm_eps=norm_eps,
        tied_head=config.get("tie_word_embeddings", False),
    )


def layer_count(config: Settings) -> int:
    count = config["num_hidden_layers"]
    if type(count) is not int or not 1 <= count <= MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be from 1 to {MAX_LAYERS}, not {count!r}")
    return count


def layer_types(config: Settings, other: str, interval: int) -> list[str]:
    """Each is full_attention or `other`. Unless the config lists them, every nth is full."""
    count = layer_count(config)
    default = [other if (index + 1) % interval else "full_attention" for index in range(count)]
    kinds = (config.get("layer_types") or default)[:count]
    if len(kinds) < count or {*kinds} - {other} != {"full_attention"}:
        raise ValueError(
            f"layer_types must have {count} of {other} and, at least once, full_attention"
        )
    return kinds

"""Writes the checkpoints that the GPU check runs, since it can download none."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", *QWEN_TOKENS.values()]
SPECIAL_TOKENS += ["<img>", "</img>", "<IMG_CONTEXT>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
MROPE = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
INTERLEAVED = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}

# As published, with its generation_config.json and its max_pixels.
QWEN_7B: Config = {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    **MROPE,
}
GENERATION = {"do_sample": True, "repetition_penalty": 1.05, "temperature": 1e-6}
MAX_TOKENS_PER_IMAGE = 16384

# Heads have their published sizes, and MLPs in the encoder an odd width like theirs.
DECODER: Config = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "vocab_size": 321,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
}
ENCODER = {"depth": 2, "num_heads": 2, "intermediate_size": 76, "out_hidden_size": 256}
TINY: dict[str, Config] = {
    "qwen2_vl": {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "vision_config": {"depth": 2, "num_heads": 2, "embed_dim": 160, "hidden_size": 256},
        "tie_word_embeddings": True,
        **DECODER | MROPE,
    },
    "qwen2_5_vl": {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "vision_config": ENCODER | {"hidden_size": 160, "fullatt_block_indexes": [1]},
        **DECODER | MROPE,
    },
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "vision_config": ENCODER | {"hidden_size": 144, "deepstack_visual_indexes": [0]},
        "text_config": DECODER | {"rope_theta": 5e6, "rope_scaling": INTERLEAVED},
    },
    "internvl": {
        "architectures": ["InternVLForConditionalGeneration"],
        "vision_config": {
            "hidden_size": 128,
            "intermediate_size": 76,
            "image_size": [112, 112],
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "use_qk_norm": True,
        },
        "text_config": DECODER | {"model_type": "qwen2", "rope_theta": 1e6},
        "image_seq_length": 16,
        "tie_word_embeddings": False,
    },
}


def tiny_config(family: str) -> Config:
    return TINY[family] | {"model_type": family}


def write_settings(folder: Path, config: Config) -> None:
    """All of a checkpoint but its weights. Its tokens are bytes, and as many byte pairs as fit."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(first + second for first in alphabet for second in alphabet)]
    size = config.get("text_config", config)["vocab_size"] - len(SPECIAL_TOKENS)
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words[:size])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))

    if config["model_type"] == "internvl":
        image, tokens = "<IMG_CONTEXT>\\n", {"image_token_id": "<IMG_CONTEXT>"}
        pixels = {"size": {"height": 112, "width": 112}, "max_patches": 2, "crop_to_patches": True}
    else:
        image, tokens = "<|vision_start|><|image_pad|><|vision_end|>", QWEN_TOKENS
        patch = 16 if config["model_type"] == "qwen3_vl" else 14
        least, most = (count * (2 * patch) ** 2 for count in (4, MAX_TOKENS_PER_IMAGE))
        pixels = {"patch_size": patch, "size": {"shortest_edge": least, "longest_edge": most}}
    tokens = tokens | {"bos_token_id": "<|im_start|>", "eos_token_id": "<|im_end|>"}
    ids = {name: tokenizer.token_to_id(token) for name, token in tokens.items()}
    template = TEMPLATE.replace("IMAGE", image)
    files = {
        "config.json": config | ids | {"torch_dtype": "bfloat16"},
        "generation_config.json": GENERATION,
        "tokenizer_config.json": {"chat_template": template, "eos_token": "<|im_end|>"},
        "preprocessor_config.json": pixels | {"image_mean": [0.5] * 3, "image_std": [0.25] * 3},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

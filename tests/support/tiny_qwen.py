"""Tiny Qwen-VL checkpoints whose settings files have the published form."""

import json
from pathlib import Path

import transformers

from .tiny import DECODER_SIZES, save_with_random_weights, tiny_tokenizer

TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A small base, so that every frequency rotates noticeably within a short prompt.
TEXT = DECODER_SIZES | {"rope_theta": 50.0, "rms_norm_eps": 1e-6}
SECTIONED = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
INTERLEAVED = {"rope_type": "default", "mrope_section": [6, 3, 3], "mrope_interleaved": True}
VISION = {"depth": 3, "num_heads": 3, "in_chans": 3}
WIDTH = DECODER_SIZES["hidden_size"]
CONFIGS = {
    "qwen2_vl": {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "vision_config": VISION | {"embed_dim": 48, "hidden_size": WIDTH},
        "tie_word_embeddings": True,
        **TEXT | SECTIONED,
    },
    "qwen2_5_vl": {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "vision_config": VISION
        | {"hidden_size": 48, "intermediate_size": 76, "out_hidden_size": WIDTH}
        | {"fullatt_block_indexes": [1], "tokens_per_second": 2},
        **TEXT | SECTIONED,
    },
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "vision_config": VISION
        | {"hidden_size": 48, "intermediate_size": 76, "out_hidden_size": WIDTH}
        | {"num_position_embeddings": 81, "deepstack_visual_indexes": [0, 1]},
        "text_config": TEXT | {"num_hidden_layers": 3, "head_dim": 24, "rope_scaling": INTERLEAVED},
    },
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# With the published sizes of heads. The first layer of each kind follows one of the other.
HYBRID = TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "head_dim": 256,
    "rope_scaling": INTERLEAVED | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN3 = CONFIGS["qwen3_vl"]
QWEN3_5 = {"vision_config": QWEN3["vision_config"] | {"deepstack_visual_indexes": []}}
CONFIGS["qwen3_vl_moe"] = QWEN3 | {
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "text_config": QWEN3["text_config"]
    | EXPERTS
    | {"mlp_only_layers": [1], "tie_word_embeddings": False},
}
CONFIGS["qwen3_5"] = QWEN3_5 | {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": HYBRID,
    "tie_word_embeddings": True,
}
CONFIGS["qwen3_5_moe"] = QWEN3_5 | {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "text_config": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
}


def save_tiny_qwen(folder, family, resaved=False):
    """With `resaved`, the config and the tensors' names are those of a recent transformers."""
    folder, is_qwen3 = Path(folder), family.startswith("qwen3")
    tokenizer = tiny_tokenizer(["<|endoftext|>", *TOKENS.values()], "<|im_end|>")
    tokenizer.save_pretrained(folder)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()}
    text = {"vocab_size": len(tokenizer), "bos_token_id": None}
    text["eos_token_id"] = tokenizer.eos_token_id
    config = CONFIGS[family] | ids | {"model_type": family, "torch_dtype": "float32"}
    config |= {"text_config": config["text_config"] | text} if is_qwen3 else text
    write_json(folder / "config.json", config)

    loaded = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(loaded)
    save_with_random_weights(model, folder)
    if resaved:
        model.save_pretrained(folder, save_original_format=False)
    else:
        write_json(folder / "config.json", config)

    pixels = {"patch_size": 16 if is_qwen3 else 14, "merge_size": 2, "temporal_patch_size": 2}
    pixels |= {"image_mean": [0.48, 0.45, 0.41], "image_std": [0.27, 0.26, 0.28]}
    if is_qwen3:
        pixels["size"] = {"shortest_edge": 4096, "longest_edge": 204_800}
        video = {"video_processor_type": "Qwen3VLVideoProcessor"}
        write_json(folder / "video_preprocessor_config.json", pixels | video)
    else:
        pixels |= {"min_pixels": 3136, "max_pixels": 156_800}
    kind = {"image_processor_type": "Qwen2VLImageProcessor"}
    write_json(folder / "preprocessor_config.json", pixels | kind)
    write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    return str(folder)


def write_json(path, content):
    path.write_text(json.dumps(content))

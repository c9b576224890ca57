"""Tiny Gemma checkpoints, with the published sizes of heads and the published form of config."""

from pathlib import Path

import torch
import transformers

from .tiny import DECODER_SIZES, save_with_random_weights, tiny_tokenizer
from .tiny_qwen import write_json

WINDOW = 24  # less than an image, and no multiple of a block
TEXT = DECODER_SIZES | {"num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 256}
TEXT |= {"sliding_window": WINDOW, "bos_token_id": None}
VISION = {"hidden_size": 48, "intermediate_size": 76, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 3, "patch_size": 4}
GEMMA4_TEXT = TEXT | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 512,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
GEMMA4_VISION = VISION | {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 3400}
CONFIGS = {
    "gemma3": {
        "text_config": TEXT
        | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 168, "rope_local_base_freq": 50.0}
        | {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": VISION | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36,
    },
    "gemma4_dense": {
        "text_config": GEMMA4_TEXT
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": GEMMA4_VISION | {"standardize": True},
    },
    "gemma4_moe": {
        "text_config": GEMMA4_TEXT
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 64, "use_bidirectional_attention": "vision"},
        "vision_config": GEMMA4_VISION | {"standardize": True},
    },
    "gemma4_e": {
        "text_config": GEMMA4_TEXT
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        "vision_config": GEMMA4_VISION | {"use_clipped_linears": True},
    },
}
TOKENS = {
    "gemma3": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    "gemma4": {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    | {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"},
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}"
    "{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>model\n{% endif %}"
)


def save_tiny_gemma(folder, name, resaved=False):
    """With `resaved`, the config and the tensors' names are those of a recent transformers."""
    folder, family = Path(folder), name[:6]
    tokens = TOKENS[family]
    plain = tiny_tokenizer(tokens.values(), "<|im_end|>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=plain.pad_token,
        extra_special_tokens={f"{key}_token": token for key, token in tokens.items()},
    )
    processor_for(family, tokenizer).save_pretrained(folder)
    suffix = "index" if family == "gemma3" else "id"
    config = {f"{k}_token_{suffix}": tokenizer.convert_tokens_to_ids(v) for k, v in tokens.items()}
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    text |= {"vocab_size_per_layer_input": len(tokenizer)}
    config |= CONFIGS[name] | {"text_config": CONFIGS[name]["text_config"] | text}
    config |= {"architectures": [f"{family.title()}ForConditionalGeneration"]}
    write_json(
        folder / "config.json", config := config | {"model_type": family, "dtype": "float32"}
    )

    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    generator = torch.Generator().manual_seed(1)
    for key, buffer in model.named_buffers():
        noise = torch.rand(buffer.shape, generator=generator)
        if key.endswith(("_min", "_max")):
            buffer.copy_((1 + noise) * (1 if key.endswith("max") else -1))
        elif key.endswith(("layer_scalar", "std_bias", "std_scale")):
            buffer.copy_(0.5 + noise)
    save_with_random_weights(model, folder)
    for key, parameter in model.named_parameters():
        if key.endswith(("router.scale", "per_expert_scale")):
            parameter.data += 4 if "router.scale" in key else 1
        elif key.endswith("q_norm.weight"):  # trained ones are small, as nothing else scales scores
            parameter.data *= 1 if family == "gemma3" else 2 * len(parameter) ** -0.5
        elif family == "gemma3" and "norm" in key and "vision_tower" not in key:
            parameter.data -= 1
    model.save_pretrained(folder, save_original_format=not resaved)
    if not resaved:
        write_json(folder / "config.json", config)
    return str(folder)


def processor_for(family, tokenizer):
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        template = TEMPLATE.replace("PLACEHOLDER", "<start_of_image>")
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=36)
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    return transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessorPil(**sizes),
        tokenizer,
        transformers.Gemma4VideoProcessor(**sizes, num_frames=3),
        TEMPLATE.replace("PLACEHOLDER", "<|{{ part.type }}|>"),
    )

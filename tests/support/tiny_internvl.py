"""Tiny InternVL checkpoints: built by transformers, and renamed for the original layout."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from .reference import TWIN
from .tiny import DECODER_SIZES, save_with_random_weights, tiny_tokenizer

TILE = 48
TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: E501
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PIXELS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
VISION = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "image_size": TILE,
    "patch_size": 4,
}
ORIGINAL_NAMES = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    ".attention.": ".attn.",
    "projection_layer": "proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}
INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def save_tiny_internvl_hf(folder, decoder="qwen2", encoder="300M", resaved=False, system=None):
    """With `resaved`, the tensors have the names that transformers gives them in memory."""
    tokenizer = _tokenizer()
    images = transformers.GotOcr2ImageProcessorPil(
        size={"height": TILE, "width": TILE}, max_patches=3, **PIXELS
    )
    transformers.InternVLProcessor(
        images,
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=36,
        chat_template=(f"<|im_start|>system\n{system}<|im_end|>\n" if system else "") + TEMPLATE,
    ).save_pretrained(folder)
    is_large = encoder == "6B"
    config = transformers.InternVLConfig(
        text_config={"model_type": decoder} | _decoder_settings(tokenizer),
        vision_config=VISION
        | {"attention_bias": not is_large, "use_qk_norm": is_large}
        | {"norm_type": "rms_norm" if is_large else "layer_norm"},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=36,
        tie_word_embeddings=False,
    )
    model = transformers.InternVLForConditionalGeneration(config)
    save_with_random_weights(model, folder)
    if resaved:
        model.save_pretrained(folder, save_original_format=False)
    return str(folder)


def save_tiny_internvl(folder, decoder="InternLM2", encoder="300M"):
    """The original layout. A subfolder holds the same model in the layout of transformers."""
    folder, kind = Path(folder), "qwen2" if decoder == "Qwen2" else "llama"
    save_tiny_internvl_hf(folder / TWIN, kind, encoder, system=SYSTEM)
    tensors = _renamed(load_file(folder / TWIN / "model.safetensors"), ORIGINAL_NAMES)
    _fuse_qkv(tensors, "vision_model", groups=1)
    if decoder == "InternLM2":
        _fuse_qkv(tensors, "language_model", groups=DECODER_SIZES["num_key_value_heads"])
        tensors = _renamed(tensors, INTERNLM2_NAMES)
    save_file(tensors, folder / "model.safetensors")

    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder)
    small = {"norm_type": "layer_norm", "qkv_bias": True, "qk_normalization": False}
    large = {"qkv_bias": False, "qk_normalization": True}
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "llm_config": _decoder_settings(tokenizer)
        | {"architectures": [f"{decoder}ForCausalLM"], "bias": False}
        | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        "vision_config": VISION | (large if encoder == "6B" else small),
        "force_image_size": TILE,
        "max_dynamic_patch": 3,
        "ps_version": "v2",
        "template": "internvl2_5",
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS | {"size": TILE}))
    return str(folder)


def _tokenizer():
    plain = tiny_tokenizer([*TOKENS.values(), "<|endoftext|>"], "<|im_end|>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, eos_token="<|im_end|>", **TOKENS
    )


def _decoder_settings(tokenizer):
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return DECODER_SIZES | ids | {"rope_theta": 1000.0, "rms_norm_eps": 1e-5}


def _renamed(tensors, replacements):
    for old, new in replacements.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _fuse_qkv(tensors, prefix, groups):
    """Fuses q, k and v into one tensor that holds each group's q, k and v in turn."""
    for name in [name for name in tensors if re.match(rf"{prefix}.*q_proj", name)]:
        parts = [tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        fused = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
        tensors[name.replace("q_proj", "qkv")] = fused.flatten(0, 1)

"""What some types need to be built at all, since their defaults do not agree with each other.

This is only for making test checkpoints. Serving knows nothing of any of these types.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    defaults: Settings = field(default_factory=dict)  # of the config, before it is shrunk
    config: Settings = field(default_factory=dict)  # merged over it afterwards
    finish: Callable[[Settings, Any], None] | None = None  # given the config and the processor
    processor_of: str = ""  # another type
    processor: Settings = field(default_factory=dict)
    images_of: str = ""  # the type whose image processor it has
    images: Settings = field(default_factory=dict)
    audio: str = "WhisperFeatureExtractor"
    tokens: dict[str, str] = field(default_factory=dict)  # the tokenizer's attributes
    more_tokens: tuple[str, ...] = ()
    image_text: str = ""
    # For a type with no chat template: the processor's call, given the images and the text.
    inputs: Callable[[Any, list[Any], str], Any] | None = None


def _square(side: int) -> Settings:
    return {"height": side, "width": side}


def _text(**settings: Any) -> Settings:
    return {"text_config": settings}


def _vision(**settings: Any) -> Settings:
    return {"vision_config": settings}


def _set_ids(**tokens: str | list[str]) -> Callable[[Settings, Any], None]:
    def finish(config: Settings, processor: Any) -> None:
        config.update({k: processor.tokenizer.convert_tokens_to_ids(v) for k, v in tokens.items()})

    return finish


def _set_vocabulary(config: Settings, processor: Any) -> None:
    config["vocabulary_map"] = processor.tokenizer.get_vocab()


def _got_inputs(processor: Any, images: list[Any], text: str) -> Any:
    """The prompt that its processor writes, with another instruction."""
    system = f"<|im_start|>{processor.system_query}<|im_end|>"
    user = f"<|im_start|>user\n<img>{'<imgpad>' * len(images)}</img>\n {text}<|im_end|>"
    return processor(images, f"{system}{user}<|im_start|>assistant\n", return_tensors="pt")


def _images_first(processor: Any, images: list[Any], text: str) -> Any:
    return processor([images], processor.image_token * len(images) + text, return_tensors="pt")


CLIP_IMAGES = {"size": {"shortest_edge": 336}, "crop_size": _square(336)}
CLIP = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
LLAVA = Recipe(images=CLIP_IMAGES, processor=CLIP)
QWEN_IMAGE = "<|vision_start|><|image_token|><|vision_end|>"
QWEN2 = Recipe(image_text=QWEN_IMAGE, more_tokens=("<|vision_start|>", "<|vision_end|>"))
QWEN3 = replace(QWEN2, processor_of="qwen3_vl", images={"patch_size": 16})
GLM = Recipe(
    processor_of="glm46v",
    config=_text(rope_parameters={"partial_rotary_factor": 0.5}),
    tokens={"image_start_token": "<|begin_of_image|>", "image_end_token": "<|end_of_image|>"},
    image_text="<|begin_of_image|><|image_token|><|end_of_image|>",
)
GEMMA3 = Recipe(
    config=_vision(image_size=224, patch_size=14),
    processor_of="gemma3",
    tokens={"image_token": "<image_soft_token>"},
    finish=_set_ids(image_token_index="<image_soft_token>"),
)
GEMMA4_TEXT = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
}
GEMMA4_AUDIO = {f"{name}_token": f"<|{name}|>" for name in ("audio", "boa", "eoa")}
IDEFICS3 = Recipe(
    config=_vision(image_size=128, patch_size=16),
    images={"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}},
    processor={"image_seq_len": 16},
)
INTERNVL = Recipe(images={"size": _square(448)})
PIXTRAL = Recipe(images={"patch_size": 14}, processor={"patch_size": 14, "spatial_merge_size": 2})
MOLMO = Recipe(
    config={"adapter_config": {"vision_feature_layer": [1, 0]}},
    finish=_set_ids(
        image_patch_id="<im_patch>",
        image_start_token_id="<im_start>",
        image_end_token_id="<im_end>",
    ),
)
MUSE = Recipe(config={"out_hidden_size": 1024})
MINICPM = Recipe(config=_vision(patch_size=14))
OVIS_MARKERS = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
VQ = {"base_channels": 32, "num_res_blocks": 1}
CODES = tuple(f"IMGIMG{letter}Z" for letter in "ABCDEFGH")

RECIPES: dict[str, Recipe] = {
    "aria": Recipe(config=_vision(image_size=490, patch_size=14), images={"max_image_size": 490}),
    "aya_vision": Recipe(
        config=_vision(image_size=364),
        images={"size": _square(364), "max_patches": 4},
        finish=_set_ids(image_token_index="<|IMG_PATCH|>"),
    ),
    "chameleon": Recipe(
        config={"vq_config": VQ | {"num_embeddings": len(CODES), "resolution": 128}},
        images={"size": {"shortest_edge": 128}, "crop_size": _square(128)},
        processor={"image_seq_length": 64},
        more_tokens=CODES,
        tokens={"image_token": "<image>"},
        finish=_set_vocabulary,
        inputs=_images_first,
    ),
    "cosmos3_edge": QWEN2,
    "cosmos3_omni": QWEN3,
    "deepseek_ocr2": Recipe(
        config=_text(mlp_layer_types=["dense", "sparse"], num_experts_per_tok=2)
        | _vision(sam_config={"downsample_channels": [64, 256]}),
        images={"max_patches": 2},
    ),
    "deepseek_vl": Recipe(config=_vision(image_size=384)),
    "deepseek_vl_hybrid": Recipe(config=_vision(image_size=384)),
    "fast_vlm": Recipe(processor_of="llava"),
    "fuyu": Recipe(more_tokens=("|SPEAKER|", "|NEWLINE|"), inputs=_images_first),
    "gemma3": GEMMA3,
    "gemma4": Recipe(
        defaults={"text_config": GEMMA4_TEXT, "vision_config": {}},
        audio="Gemma4AudioFeatureExtractor",
        tokens=GEMMA4_AUDIO,
    ),
    "gemma4_unified": Recipe(
        defaults={"text_config": GEMMA4_TEXT, "vision_config": {}},
        config=_vision(mm_embed_dim=256, output_proj_dims=256),
        audio="Gemma4UnifiedAudioFeatureExtractor",
        tokens=GEMMA4_AUDIO,
    ),
    "glm46v": GLM,
    "glm4v": replace(GLM, processor_of="glm4v"),
    "glm4v_moe": replace(GLM, processor_of="glm4v"),
    "glm_ocr": replace(GLM, config=_text(rope_parameters={"mrope_section": [16, 24, 24]})),
    "glmga": replace(GLM, images_of="glmga"),
    "got_ocr2": Recipe(images={"size": _square(1024)}, inputs=_got_inputs),
    "hunyuan_vl": Recipe(
        config=_text(head_dim=128, rope_parameters={"mrope_section": [16, 16, 16, 16]}),
        image_text="<|image_start_token|><|image_token|><|image_end_token|>",
    ),
    "idefics3": IDEFICS3,
    "internvl": INTERNVL,
    "janus": Recipe(config={"vq_config": VQ | {"embed_dim": 8}}),
    "kimi_k25": Recipe(config=_text(num_key_value_heads=2, head_dim=64)),
    "lfm3_vl": QWEN3,
    "llava": LLAVA,
    "llava_next": LLAVA,
    "llava_next_video": LLAVA,
    "llava_onevision": Recipe(
        processor={"num_image_tokens": 729, "vision_feature_select_strategy": "full"}
    ),
    "llava_onevision1_5": replace(QWEN2, images={"temporal_patch_size": 1}),
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM,
    "minimax_m3_vl": Recipe(
        config={"merged_hidden_size": 1024},
        more_tokens=("]<]image[>[", "]<]start of image[>[", "]<]end of image[>["),
    ),
    "mistral3": PIXTRAL,
    "mistral_large4": replace(PIXTRAL, config=_text(num_key_value_heads=2, head_dim=64)),
    "mllama": Recipe(
        config=_vision(
            image_size=56,
            intermediate_layers_indices=[0],
            vision_output_dim=512,
            num_global_layers=1,
        )
        | _text(cross_attention_layers=[1]),
        images={"size": _square(56)},
    ),
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    "muse_glimmer": MUSE,
    "muse_spark": MUSE,
    "ovis2": Recipe(
        images={"size": _square(224)},
        more_tokens=(*OVIS_MARKERS, "<IMG_ATOM>"),
        finish=_set_ids(visual_indicator_token_ids=OVIS_MARKERS, image_token_id="<IMG_ATOM>"),
    ),
    "paligemma": Recipe(
        images={"image_seq_length": 256},
        tokens={"image_token": "<image>"},
        inputs=_images_first,
    ),
    "pp_chart2table": Recipe(
        image_text=f"<img>{'<imgpad>' * 256}</img>",
        more_tokens=("<img>", "</img>", "<imgpad>"),
        finish=_set_ids(image_token_index="<imgpad>"),
    ),
    "qianfan_ocr": replace(INTERNVL, image_text="<image>"),
    "qwen2_5_vl": QWEN2,
    "qwen2_vl": QWEN2,
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], QWEN3),
    **dict.fromkeys(["qwen4", "qwen4_exp", "qwen4_moe"], QWEN3),
    "shieldgemma2": GEMMA3,
    "smolvlm": IDEFICS3,
    "step3p7": Recipe(config=_text(sliding_window=300, num_sliding_attention_heads=2)),
    "unlimited_ocr": Recipe(config=_vision(sam_config={"downsample_channels": [64, 256]})),
    "video_llama_3": Recipe(config=_vision(patch_size=14)),
    "vipllava": replace(LLAVA, config={"vision_feature_layer": [-2, -1, 1]}),
}

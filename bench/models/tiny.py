"""Builds a tiny checkpoint of any image-text-to-text type, by shrinking its default config.

Image and patch sizes stay as they are, so that the default processor still suits the model.
"""

# pyright: reportPrivateImportUsage=false

import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.auto import (
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from ...engine.specs.settings import merge_settings
from .recipes import RECIPES, Recipe

TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
WIDTH, LAYERS, WINDOW = 256, 2, 300
MAX_PARAMETERS = 80_000_000
# By a pattern for its key, the new value of a setting that is a positive integer.
SIZES = {
    r"(\w+_)?(hidden_size|(embed|projection|output|hidden)_dim)|d_model|output_channels": WIDTH,
    r"\w*intermediate_(size|dim)\w*|mlp_dim|\w*ffn_dim": 128,
    r"(\w+_)?num_(hidden_)?layers|depth|\w+_depth|(en|de)coder_layers": LAYERS,
    r"\w*num_(attention_)?heads|\w+_n_heads|\w*_attention_heads": 2,
    r"head_dim": 128,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_topk|moe_top_k|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window": WINDOW,
}
CORPUS = "User: What is in this photo? Describe the picture. Assistant: It is a cat on the table.\n"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_model(model_type: str, folder: Path) -> None:
    recipe = RECIPES.get(model_type, Recipe())
    processor = _processor(model_type, recipe)
    processor.save_pretrained(folder)
    model_class = getattr(transformers, TYPES[model_type])
    default = transformers.AutoConfig.for_model(model_type, **recipe.defaults).to_dict()
    settings = merge_settings(_shrunk(default, processor), recipe.config)
    if recipe.finish:
        recipe.finish(settings, processor)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    model = model_class._from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)


def _shrunk(settings: dict[str, Any], processor: Any, in_text: bool = True) -> dict[str, Any]:
    shrunk, tokenizer = dict(settings), processor.tokenizer
    layers = settings.get("num_hidden_layers") or settings.get("depth")
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            shrunk[key] = _shrunk(value, processor, in_text=key == "text_config")
        elif found := re.fullmatch(r"(\w+_token)_(id|index)", key):
            token = getattr(processor, found[1], None) or getattr(tokenizer, found[1], None)
            known = tokenizer.get_vocab().get(str(token), value and len(tokenizer) - 1)
            shrunk[key] = getattr(processor, f"{found[1]}_id", None) or known
        elif key.startswith("vocab_size"):
            shrunk[key] = len(tokenizer)
        elif key == "num_key_value_heads" and value:
            shrunk[key] = 1 if in_text else 2
        elif key == "max_position_embeddings" and in_text:
            shrunk[key] = 16_384
        elif type(value) is int and value > 0:
            sizes = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, key))
            shrunk[key] = next(sizes, value)
        elif isinstance(value, list | tuple) and layers and len(value) == layers:
            shrunk[key] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif key.endswith("_indexes") and isinstance(value, list | tuple):
            shrunk[key] = [LAYERS - 1][: len(value)]
    return shrunk


def _processor(model_type: str, recipe: Recipe) -> Any:
    like = recipe.processor_of or model_type
    processor_class = getattr(transformers, str(processing_auto.PROCESSOR_MAPPING_NAMES[like]))
    parts = {"tokenizer": _tokenizer(processor_class, recipe)}
    for name in processor_class.get_attributes():
        if name == "image_processor":
            backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[recipe.images_of or like]
            parts[name] = getattr(transformers, min(map(str, backends.values())))(**recipe.images)
        elif name == "video_processor":
            known = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES.get(like)
            known = known.get("torchvision") if isinstance(known, dict) else known
            parts[name] = getattr(transformers, known or "Qwen2VLVideoProcessor")()
        elif name == "feature_extractor":
            parts[name] = getattr(transformers, recipe.audio)()
    processor = processor_class(**parts | recipe.processor)
    if not recipe.inputs:
        image = recipe.image_text or str(getattr(processor, "image_token", "<image>"))
        processor.chat_template = TEMPLATE.replace("IMAGE", repr(image))
    return processor


def _tokenizer(processor_class: type, recipe: Recipe) -> Any:
    """It has every special token that the processor's source spells out or asks for by name."""
    source = inspect.getsource(inspect.getmodule(processor_class) or processor_class)
    names = {*re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)}
    names -= {f"{name}_token" for name in ("bos", "eos", "pad", "unk", "add_bos", "add_eos")}
    named = {name: f"<|{name}|>" for name in sorted(names)} | recipe.tokens
    spelled = re.findall(r"""["'](<[^\s{}"']+?>|\[[A-Z_]+\])["']""", source)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([CORPUS], trainer)
    specials = ["<s>", "</s>", "<pad>", *named.values(), *spelled, *recipe.more_tokens, "<spare>"]
    backend.add_special_tokens([*dict.fromkeys(specials)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )


def _randomize(model: torch.nn.Module) -> None:
    """Activations stay near 1, and no gain or gate is 0 or 1, so that every input matters."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim < 2:
            parameter.data = 0.2 * values + (not name.endswith("bias"))
            owner = model.get_submodule(name.rsplit(".", 2)[0]) if ".q_norm." in name else None
            if getattr(owner, "scaling", None) == 1:  # a trained gain then keeps scores small
                parameter.data *= len(parameter) ** -0.5
        else:
            inputs = parameter.shape[2] if parameter.ndim == 3 else parameter[0].numel()
            parameter.data = values / inputs**0.5

"""Writes a checkpoint of Qwen3-VL-2B's shape, with random weights and a made-up tokenizer.

Speed does not depend on the weights' values, so this stands in for the model with no download.
"""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ..workloads import FOLLOW_UP, PASSAGE, QUESTION, TOPICS

TEXT = {
    "model_type": "qwen3_vl_text",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262_144,
    "rope_theta": 5_000_000,
    "rope_scaling": {
        "rope_type": "default",
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    },
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
VISION = {
    "model_type": "qwen3_vl",
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "hidden_act": "gelu_pytorch_tanh",
    "deepstack_visual_indexes": [5, 11, 17],
    "num_position_embeddings": 2304,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
PIXELS = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "processor_class": "Qwen3VLProcessor",
}
PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Qwen's rule for splitting words. Its tokenizer class applies it whatever the file says.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each of these words becomes one token, so that prompts are as long as with a real tokenizer.
CORPUS = [
    *("system", "user", "assistant", QUESTION, FOLLOW_UP, PASSAGE),
    f". Write a long essay about history {TOPICS}, with many details. Count to fifty.",
]
SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # as byte-level BPE spells it
SHARD_BYTES = 1 << 30


def save_real_size_model(
    folder: Path, text: dict[str, Any] = TEXT, vision: dict[str, Any] = VISION
) -> None:
    tokenizer = _tokenizer(text["vocab_size"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    ids = {key: tokenizer.token_to_id(token) for key, token in MEDIA_TOKENS.items()}
    pad, end = tokenizer.token_to_id(PAD), tokenizer.token_to_id(END)
    ends = {"bos_token_id": pad, "eos_token_id": end}
    settings = {
        "config": {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "model_type": "qwen3_vl",
            "text_config": text | ends,
            "vision_config": vision,
            "tie_word_embeddings": True,
            **ids,
        },
        "generation_config": ends | {"pad_token_id": pad},
        "tokenizer_config": {
            "tokenizer_class": "Qwen2Tokenizer",
            "bos_token": None,
            "unk_token": None,
            "eos_token": END,
            "pad_token": PAD,
            "chat_template": TEMPLATE,
            "model_max_length": text["max_position_embeddings"],
        },
        "chat_template": {"chat_template": TEMPLATE},
        "preprocessor_config": {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
            **PIXELS,
        },
        "video_preprocessor_config": {
            "video_processor_type": "Qwen3VLVideoProcessor",
            "size": {"shortest_edge": 1 << 12, "longest_edge": 3 << 23},
            **PIXELS,
        },
    }
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    _save_weights(folder)


def _tokenizer(size: int) -> Tokenizer:
    """Every id is a token, and there are as many merges to load as in a real one."""
    specials = [PAD, START, END, *MEDIA_TOKENS.values()]
    learner = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(CORPUS, trainer)
    learned = json.loads(learner.to_str())["model"]
    vocab, merges = learned["vocab"], [(left, right) for left, right in learned["merges"]]
    words = _made_up_words()
    while len(vocab) < size - len(specials):
        if (word := next(words)) not in vocab:
            vocab[word] = len(vocab)
            merges.append((word[:-1], word[-1]))
    tokenizer = _byte_level(models.BPE(vocab, merges))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _made_up_words() -> Iterator[str]:
    """Shortest first, so that each is an earlier one and a letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield SPACE + "".join(letters)


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _save_weights(folder: Path) -> None:
    """One shard at a time, so that the model is never in memory as a whole."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    shards: dict[int, dict[str, torch.Size]] = {}
    total = 0
    for name, parameter in model.named_parameters():  # which leaves out the tied head
        shards.setdefault(total // SHARD_BYTES, {})[name] = parameter.shape
        total += parameter.numel() * torch.bfloat16.itemsize
    generator, files = torch.Generator().manual_seed(0), {}
    for number, shapes in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: _random(name, shape, generator) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shapes, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Activations stay near 1, so that no engine meets an overflow or a denormal."""
    values = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return values.mul_(0.1).add_(not name.endswith("bias")).bfloat16()
    return values.mul_(shape[1:].numel() ** -0.5).bfloat16()

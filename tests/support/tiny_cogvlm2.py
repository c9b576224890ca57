"""A tiny CogVLM2 checkpoint, and a plain forward pass that shares no code with the engine."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from .tiny import tiny_tokenizer

BOS, PADDING = "<|begin_of_text|>", "<|reserved_special_token_0|>"
WIDTH, MLP_WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 256, 160, 2, 16, 8, 16
VISION_WIDTH, VISION_MLP_WIDTH, VISION_LAYERS, VISION_HEADS = 48, 80, 3, 3
PATCH, SIDE = 4, 12
IMAGE_TOKENS = (SIDE // 2) ** 2 + 2
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def save_tiny_cogvlm2(folder):
    folder = Path(folder)
    tokenizer = tiny_tokenizer([BOS, PADDING, "<|end_of_text|>", "<|eot_id|>"], "<|end_of_text|>")
    tokenizer.bos_token = BOS
    tokenizer.save_pretrained(folder)
    config = {
        "architectures": ["CogVLMForCausalLM"],
        "vision_config": {
            "hidden_act": "gelu",
            "hidden_size": VISION_WIDTH,
            "intermediate_size": VISION_MLP_WIDTH,
            "num_hidden_layers": VISION_LAYERS,
            "num_heads": VISION_HEADS,
            "layer_norm_eps": 1e-6,
            "patch_size": PATCH,
            "image_size": PATCH * SIDE,
            "num_positions": SIDE**2 + 1,
        },
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "template_version": "chat",
        "vocab_size": len(tokenizer),
        "eos_token_id": [tokenizer.eos_token_id],
    }
    (folder / "config.json").write_text(json.dumps(config))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in _shapes(len(tokenizer)):
        values = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[name] = 0.2 * values + name.endswith("weight")
        else:
            tensors[name] = values / values[0].numel() ** 0.5
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def _shapes(vocabulary):
    def layer(name, *shape, bias=False):
        return [(f"{name}.weight", shape), *([(f"{name}.bias", shape[:1])] if bias else [])]

    yield from layer("model.embed_tokens", vocabulary, WIDTH) + layer("lm_head", vocabulary, WIDTH)
    yield from layer("model.norm", WIDTH)
    for at in (f"model.layers.{index}" for index in range(LAYERS)):
        yield f"{at}.self_attn.rotary_emb.inv_freq", (HEAD_DIM // 2,)
        yield from layer(f"{at}.input_layernorm", WIDTH)
        yield from layer(f"{at}.post_attention_layernorm", WIDTH)
        for kind in ("language", "vision"):
            qkv, outputs = f"{kind}_expert_query_key_value", (HEADS + 2 * KV_HEADS) * HEAD_DIM
            yield from layer(f"{at}.self_attn.{qkv}", outputs, WIDTH, bias=kind == "vision")
            yield from layer(f"{at}.self_attn.{kind}_expert_dense", WIDTH, WIDTH)
            yield from layer(f"{at}.mlp.{kind}_mlp.gate_proj", MLP_WIDTH, WIDTH)
            yield from layer(f"{at}.mlp.{kind}_mlp.up_proj", MLP_WIDTH, WIDTH)
            yield from layer(f"{at}.mlp.{kind}_mlp.down_proj", WIDTH, MLP_WIDTH)
    for at in (f"model.vision.transformer.layers.{index}" for index in range(VISION_LAYERS)):
        yield from layer(
            f"{at}.attention.query_key_value", 3 * VISION_WIDTH, VISION_WIDTH, bias=True
        )
        yield from layer(f"{at}.attention.dense", VISION_WIDTH, VISION_WIDTH, bias=True)
        yield from layer(f"{at}.mlp.fc1", VISION_MLP_WIDTH, VISION_WIDTH, bias=True)
        yield from layer(f"{at}.mlp.fc2", VISION_WIDTH, VISION_MLP_WIDTH, bias=True)
        yield from layer(f"{at}.input_layernorm", VISION_WIDTH, bias=True)
        yield from layer(f"{at}.post_attention_layernorm", VISION_WIDTH, bias=True)
    at = "model.vision"
    yield from ((f"{at}.{marker}", (1, 1, WIDTH)) for marker in ("boi", "eoi"))
    yield f"{at}.patch_embedding.cls_embedding", (1, VISION_WIDTH)
    yield from layer(f"{at}.patch_embedding.position_embedding", SIDE**2 + 1, VISION_WIDTH)
    yield from layer(f"{at}.patch_embedding.proj", VISION_WIDTH, 3, PATCH, PATCH, bias=True)
    yield from layer(f"{at}.conv", VISION_WIDTH, VISION_WIDTH, 2, 2, bias=True)
    yield from layer(f"{at}.linear_proj.linear_proj", WIDTH, VISION_WIDTH)
    yield from layer(f"{at}.linear_proj.norm1", WIDTH, bias=True)
    yield from layer(f"{at}.linear_proj.gate_proj", MLP_WIDTH, WIDTH)
    yield from layer(f"{at}.linear_proj.dense_h_to_4h", MLP_WIDTH, WIDTH)
    yield from layer(f"{at}.linear_proj.dense_4h_to_h", WIDTH, MLP_WIDTH)


class CogVLM2Reference:
    """A stand-in for `Reference`. It runs a whole sequence at once, with no cache."""

    def __init__(self, folder):
        self._tensors = load_file(Path(folder, "model.safetensors"))
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(Path(folder, "tokenizer.json"))
        )
        self.image_token_id = self._tokenizer.convert_tokens_to_ids(PADDING)

    def inputs(self, question, images=()):
        text = BOS + PADDING * IMAGE_TOKENS * len(images) + f"Question: {question} Answer:"
        return {"input_ids": torch.tensor([self._tokenizer.encode(text)]), "images": images}

    def logprobs(self, inputs, answer):
        ids = torch.tensor([*inputs["input_ids"][0], *answer[:-1]])
        x = self._tensors["model.embed_tokens.weight"][ids]
        positions, is_vision = torch.arange(len(ids)), torch.zeros(len(ids), 1, dtype=torch.bool)
        for image in inputs["images"]:
            x[1 : 1 + IMAGE_TOKENS] = self._encode(image)
            is_vision[1:IMAGE_TOKENS] = True
            patches, rest = IMAGE_TOKENS - 2, len(ids) - IMAGE_TOKENS
            positions = torch.tensor([0, 1, *[2] * patches, *range(3, 3 + rest)])

        for at in (f"model.layers.{index}" for index in range(LAYERS)):

            def by_modality(function, name, x, at=at):
                vision, language = (function(f"{at}.{name % k}", x) for k in ("vision", "language"))
                return torch.where(is_vision, vision, language)

            normed = self._rms_norm(f"{at}.input_layernorm", x)
            qkv = by_modality(self._linear, "self_attn.%s_expert_query_key_value", normed)
            q, k, v = qkv.view(len(x), -1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            attended = _attend(_rotate(q, positions), _rotate(k, positions), v, causal=True)
            x = x + by_modality(self._linear, "self_attn.%s_expert_dense", attended)
            normed = self._rms_norm(f"{at}.post_attention_layernorm", x)
            x = x + by_modality(self._gated_mlp, "mlp.%s_mlp", normed)
        logits = self._linear("lm_head", self._rms_norm("model.norm", x))
        return logits[-len(answer) :].log_softmax(-1)

    def _encode(self, image):
        resized = image.resize((PATCH * SIDE, PATCH * SIDE), Image.Resampling.BICUBIC)
        pixels = torch.tensor((np.asarray(resized) / 255 - MEAN) / STD).float()
        at = "model.vision.patch_embedding"
        x = self._convolve(f"{at}.proj", pixels)
        x = torch.cat([self._tensors[f"{at}.cls_embedding"], x])
        x = x + self._tensors[f"{at}.position_embedding.weight"]
        for at in (f"model.vision.transformer.layers.{index}" for index in range(VISION_LAYERS)):
            qkv = self._linear(f"{at}.attention.query_key_value", x)
            attended = _attend(*qkv.view(len(x), 3, VISION_HEADS, -1).unbind(1), causal=False)
            branch = self._linear(f"{at}.attention.dense", attended)
            x = x + self._layer_norm(f"{at}.input_layernorm", branch, 1e-6)
            branch = self._linear(f"{at}.mlp.fc2", F.gelu(self._linear(f"{at}.mlp.fc1", x)))
            x = x + self._layer_norm(f"{at}.post_attention_layernorm", branch, 1e-6)
        at = "model.vision.linear_proj"
        x = self._convolve("model.vision.conv", x[1:].view(SIDE, SIDE, -1))
        x = F.gelu(self._layer_norm(f"{at}.norm1", self._linear(f"{at}.linear_proj", x), 1e-5))
        x = self._gated_mlp(at, x, up="dense_h_to_4h", down="dense_4h_to_h")
        begin, end = (self._tensors[f"model.vision.{marker}"][0] for marker in ("boi", "eoi"))
        return torch.cat([begin, x, end])

    def _parameters(self, name):
        return self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias")

    def _linear(self, name, x):
        return F.linear(x, *self._parameters(name))

    def _gated_mlp(self, name, x, up="up_proj", down="down_proj"):
        hidden = F.silu(self._linear(f"{name}.gate_proj", x)) * self._linear(f"{name}.{up}", x)
        return self._linear(f"{name}.{down}", hidden)

    def _convolve(self, name, grid):
        weight, bias = self._parameters(name)
        return F.conv2d(grid.permute(2, 0, 1), weight, bias, weight.shape[-1]).flatten(1).T

    def _layer_norm(self, name, x, eps):
        return F.layer_norm(x, x.shape[-1:], *self._parameters(name), eps)

    def _rms_norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self._parameters(name)[0]


def _rotate(x, positions):
    angles = positions[:, None, None] * 500_000 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    rotated = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([rotated.real, rotated.imag], dim=-1)


def _attend(q, k, v, causal):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)

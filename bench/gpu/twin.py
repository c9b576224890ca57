"""The same model in transformers, which is the reference for answers and the baseline for speed."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from .models import SPECIAL_TOKENS

SINK_CHANNEL, OUTLIER_CHANNELS, HEAD_DIM = 3, [5, 17], 128


class Twin:
    """It uses only the Pillow image processors, since the host may have no torchvision."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        """Builds the model that the folder's settings describe, with random weights."""
        self._folder, self._device, self._dtype = folder, device, dtype
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device(device):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        self.model: Any = model.eval().requires_grad_(False)
        self._is_qwen = config.model_type != "internvl"
        kind = "Qwen2VLImageProcessorPil" if self._is_qwen else "GotOcr2ImageProcessorPil"
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        self._image_processor = getattr(transformers, kind)(**settings)

    def save_realistic_weights(self) -> None:
        """Random, but with what breaks kernels in trained models. See `_add_real_statistics`."""
        generator, tensors = torch.Generator().manual_seed(0), dict(self.model.named_parameters())
        for name, tensor in tensors.items():
            values = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 1:
                values = 0.2 * values + name.endswith("weight")
            else:
                values *= tensor[0].numel() ** -0.5
            _add_real_statistics(name, values)
            tensor.copy_(values.bfloat16())
        stored = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
        save_file(stored, self._folder / "model.safetensors")

    def inputs(self, prompts: list[list[int]], images: list[Image.Image]) -> dict[str, Tensor]:
        """For prompts of one length, whose placeholders are already expanded."""
        ids = torch.tensor(prompts)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if images:
            pixels = self._image_processor(images, return_tensors="pt")
            inputs["pixel_values"] = pixels["pixel_values"].to(self._dtype)
            if self._is_qwen:
                inputs["image_grid_thw"] = pixels["image_grid_thw"]
        if self._is_qwen:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}

    def logprobs(self, prompt: list[int], images: list[Image.Image], answer: list[int]) -> Tensor:
        """Teacher-forced: [answer tokens, vocabulary]."""
        logits = self.model(**self.inputs([prompt + answer[:-1]], images)).logits
        return logits[0, -len(answer) :].log_softmax(-1).cpu()


def _add_real_statistics(name: str, values: Tensor) -> None:
    if name.endswith("embed_tokens.weight"):  # the first token's massive activation...
        values[-len(SPECIAL_TOKENS), SINK_CHANNEL] = 8
    elif name.endswith("self_attn.k_proj.weight"):  # ...makes it an attention sink
        values[HEAD_DIM - 2 :: HEAD_DIM, SINK_CHANNEL] = 0.5
    elif name.endswith("self_attn.q_proj.bias"):
        values[HEAD_DIM - 2 :: HEAD_DIM] = 4
    elif name.endswith("layers.0.self_attn.k_proj.bias"):  # as in Qwen2's first layer
        values[HEAD_DIM - 1 :: HEAD_DIM] = 200
    elif name.endswith("post_attention_layernorm.weight"):
        values[OUTLIER_CHANNELS] = 6
    elif name.endswith("visual.blocks.1.mlp.down_proj.weight"):  # past float16's limit
        values[OUTLIER_CHANNELS] *= 1e5
    elif name.endswith("merger.ln_q.weight"):  # or those two channels would be the whole image
        values[OUTLIER_CHANNELS] = 0.25

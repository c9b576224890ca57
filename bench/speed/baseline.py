"""The baseline: plain transformers `generate` in float32, each workload one static batch."""

import io
import time
from typing import Any

import torch
import transformers
from PIL import Image

from ...frontend.media.sources import read_data_url
from ..client import Json


class Baseline:
    def __init__(self, model: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._processor: Any = transformers.AutoProcessor.from_pretrained(model, backend="pil")
        self._processor.tokenizer.padding_side = "left"
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )

    def run(self, bodies: list[Json]) -> tuple[float, int]:
        """Returns the seconds from image files to the last token, and the prompt token count."""
        turns = [body["messages"][0]["content"] for body in bodies]
        files = [
            [read_data_url(part["image_url"]["url"]) for part in turn if "image_url" in part]
            for turn in turns
        ]
        began = time.perf_counter()
        texts = []
        for turn in turns:
            content = [part if "text" in part else {"type": "image"} for part in turn]
            messages = [{"role": "user", "content": content}]
            texts.append(self._processor.apply_chat_template(messages, add_generation_prompt=True))
        images = [[Image.open(io.BytesIO(file)) for file in each] for each in files]
        inputs = self._processor(
            text=texts,
            images=images if any(images) else None,
            padding=True,
            return_tensors="pt",
            **bodies[0].get("mm_processor_kwargs", {}),
        )
        count = bodies[0]["max_tokens"]
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        # granite-docling's config turns the KV cache off, which would make a straw man.
        self._model.generate(**inputs, **lengths, do_sample=False, use_cache=True)
        return time.perf_counter() - began, int(inputs["attention_mask"].sum())

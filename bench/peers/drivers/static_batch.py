"""Times `generate` on one padded batch, for transformers' models and those that mimic them."""

import time
from typing import Any

from .protocol import Batch, Timing


def time_generate(processor: Any, model: Any, batch: Batch, settings: str) -> Timing:
    processor.tokenizer.padding_side = "left"
    began = time.perf_counter()
    texts = [
        processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        for content in batch.contents
    ]
    images = batch.images()
    inputs = processor(
        text=texts,
        images=images if any(images) else None,
        padding=True,
        return_tensors="pt",
        **batch.processor_kwargs,
    )
    lengths = {"min_new_tokens": batch.max_tokens, "max_new_tokens": batch.max_tokens}
    # granite-docling's config turns the KV cache off, which would make a straw man.
    tokens = model.generate(**inputs, **lengths, do_sample=False, use_cache=True)
    seconds = time.perf_counter() - began
    output_tokens = tokens.numel() - inputs["input_ids"].numel()
    return Timing(seconds, int(inputs["attention_mask"].sum()), output_tokens, settings)

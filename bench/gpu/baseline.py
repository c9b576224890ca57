"""transformers' `generate` on the GPU check's traffic, in static batches."""

import io
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

from ...engine.config import EngineConfig
from ...frontend.prompts import PromptFormat
from ...frontend.startup import preflight
from .interpreter import is_interpreted
from .models import write_settings
from .report import Report
from .requests import DEVICE, FIRST_TOKEN, IMAGE_THROUGHPUT, ONE_STREAM, QUESTION, TRAFFIC, jpeg
from .twin import Twin

BATCH = 16  # of photos; more do not fit in 24 GB
TEMPLATE_TOKENS = 21  # of a turn, with byte tokens


def run(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_settings(Path(folder), TRAFFIC.model)
        twin = Twin(Path(folder), DEVICE, torch.float32 if is_interpreted() else torch.bfloat16)
        found = preflight(EngineConfig(model=folder, device="cuda"))
        prompts = PromptFormat(found.config, found.checkpoint, found.spec)
    text, config = [1] * (TEMPLATE_TOKENS + len(QUESTION)), twin.model.config
    placeholders = [config.image_token_id] * prompts.image_tokens(*TRAFFIC.photo)
    prompt = [config.vision_start_token_id, *placeholders, config.vision_end_token_id, *text]

    def seconds(photos: int, tokens: int) -> float:
        files = [jpeg(seed, TRAFFIC.photo) for seed in range(photos)]
        began = time.perf_counter()
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        inputs = twin.inputs([prompt] * photos or [text], images)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        twin.model.generate(**inputs, **lengths, do_sample=False, repetition_penalty=1.05).cpu()
        return time.perf_counter() - began

    batch, tokens = min(TRAFFIC.photos, BATCH), TRAFFIC.answer_tokens
    for photos in (batch, 1):  # to warm up
        seconds(photos, 2)
    report.figure(FIRST_TOKEN, 1e3 * seconds(1, 1), "ms")
    report.figure(IMAGE_THROUGHPUT, batch / seconds(batch, tokens), "/s", batch=batch)
    report.figure(ONE_STREAM, tokens / seconds(0, tokens), "tokens/s")

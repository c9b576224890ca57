"""OpenVINO on an exported model: through GenAI if that takes it, or else optimum-intel."""

# pyright: reportMissingImports=false

import json
import math
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

from .protocol import Batch, Engine, Json, Timing, serve
from .static_batch import time_generate

VERSION = openvino.__version__.partition("-")[0]
UNSUPPORTED = "Unsupported"  # in GenAI's error for a type of model that it does not know
MAX_BATCHED_TOKENS = 8192  # so that no prompt is prefilled in pieces
ACTIVATION_GROUP = 128  # faster than its default of 32, and than whole rows


class GenAi:
    """Continuous batching, which is also what GenAI's VLMPipeline runs on a CPU."""

    def __init__(self, folder: str, properties: Json) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = MAX_BATCHED_TOKENS
        scheduler.enable_prefix_caching = False
        self._pipeline = genai.ContinuousBatchingPipeline(
            folder, scheduler, "CPU", properties, {}, properties
        )

    def run(self, batch: Batch) -> Timing:
        config = self._pipeline.get_config()
        config.max_new_tokens, config.ignore_eos = batch.max_tokens, True
        config.do_sample, config.repetition_penalty = False, 1.0
        began = time.perf_counter()
        # GenAI applies the chat template, and puts the images before the text.
        prompts = ["".join(part.get("text", "") for part in each) for each in batch.contents]
        images = [
            [openvino.Tensor(np.array(image.convert("RGB"))[None]) for image in each]
            for each in batch.images()
        ]
        results = self._pipeline.generate(prompts, images, [config] * len(prompts))
        seconds = time.perf_counter() - began
        metrics = [result.perf_metrics for result in results]
        return Timing(
            seconds,
            sum(each.get_num_input_tokens() for each in metrics),
            metrics[0].get_num_generated_tokens(),  # which counts the whole batch's
            f"{VERSION}, GenAI",
        )


class Optimum:
    def __init__(self, folder: str, properties: Json) -> None:
        # These import torch, which GenAI has no need of.
        from optimum.intel import OVModelForVisualCausalLM
        from transformers import AutoProcessor

        self._processor = AutoProcessor.from_pretrained(folder, use_fast=True)
        self._model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties)

    def run(self, batch: Batch) -> Timing:
        return time_generate(self._processor, self._model, batch, f"{VERSION}, optimum-intel")


def load(folder: str, precision: str) -> Engine:
    config = json.loads(Path(folder, "config.json").read_text())
    width = config.get("text_config", config).get("hidden_size", ACTIVATION_GROUP)
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(math.gcd(width, ACTIVATION_GROUP)),
    }
    try:
        return GenAi(folder, properties)
    except RuntimeError as error:
        if UNSUPPORTED not in str(error):
            raise
    return Optimum(folder, properties)


if __name__ == "__main__":
    serve(load)

"""Plain transformers, in float32 or in whichever dtype measures fastest for each batch."""

import time
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import transformers

from .protocol import Batch, Timing, serve
from .static_batch import time_generate

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
IMAGE_ROWS = 256  # enough to be bound by arithmetic, as an encoder and its prefill are
PROBE_WEIGHTS = 1 << 26  # more than a processor's caches hold
PROBE_REPEATS, PROBE_LIMIT_S = 3, 1.0
WARM_UP = Batch([[{"type": "text", "text": "Count to fifty."}]], [[]], 2, {})


class Transformers:
    def __init__(self, model: str, fastest: bool = False, beside_baseline: bool = False) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._fastest, self._beside_baseline = fastest, beside_baseline
        self._processor = _processor(model, fastest)
        self._name = model
        self._model: Any = None
        self._load("auto" if fastest else torch.float32)
        self._width: int = self._model.get_input_embeddings().embedding_dim

    def _load(self, dtype: torch.dtype | str) -> None:
        """Loads afresh, since a cast would also round the buffers that must stay in float32."""
        self._model = None
        models = transformers.AutoModelForImageTextToText
        self._model = models.from_pretrained(self._name, dtype=dtype)

    def run(self, batch: Batch) -> Timing | None:
        if self._fastest:
            rows = IMAGE_ROWS if any(batch.files) else len(batch.contents)
            dtype = min(DTYPES, key=lambda each: _probe(each, rows, self._width))
            if dtype == torch.float32 and self._beside_baseline:
                return None
            if dtype != self._model.dtype:
                self._load(dtype)
                self.time(WARM_UP)
        return self.time(batch)

    def time(self, batch: Batch) -> Timing:
        dtype = str(self._model.dtype).removeprefix("torch.")
        settings = f"{transformers.__version__}, {dtype}"
        return time_generate(self._processor, self._model, batch, settings)


def _processor(model: str, fastest: bool) -> Any:
    """The baseline resizes with Pillow where it can. The default is torchvision, if installed."""
    if not fastest:
        with suppress(ImportError):  # Qwen-VL's video processor has no such back end
            return transformers.AutoProcessor.from_pretrained(model, backend="pil")
    return transformers.AutoProcessor.from_pretrained(model)


@cache
def _probe(dtype: torch.dtype, rows: int, width: int) -> float:
    """Seconds for a linear layer of the model's width, with weights that come from memory."""
    count = max(PROBE_WEIGHTS // (4 * width * width), 1)
    weights = torch.full((count, 4 * width, width), 0.01, dtype=dtype)
    inputs, best = torch.ones(rows, width, dtype=dtype), float("inf")
    torch.nn.functional.linear(inputs, weights[0])
    for _ in range(PROBE_REPEATS):
        began, done = time.perf_counter(), 0
        while done < count and time.perf_counter() - began < PROBE_LIMIT_S:
            torch.nn.functional.linear(inputs, weights[done])
            done += 1
        best = min(best, (time.perf_counter() - began) / done)
    return best


if __name__ == "__main__":
    serve(Transformers)

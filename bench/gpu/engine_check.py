"""Image traffic through the engine, on Qwen2.5-VL-7B's shape and a 24 GB card's memory."""

import asyncio
import statistics
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

import pynvml
import torch
from msgspec.structs import replace

from ...engine.sizing.footprint import weights_bytes
from ...engine.sizing.memory import GIB
from ...frontend import AsyncEngine, SamplingParams
from ...frontend.startup import preflight
from .interpreter import is_interpreted
from .models import write_settings
from .report import Report, verdict
from .requests import (
    DEVICE,
    FIRST_TOKEN,
    IMAGE_THROUGHPUT,
    ONE_STREAM,
    QUESTION,
    TRAFFIC,
    jpeg,
    turn,
)

BUDGET_BYTES = 0.9 * 24 * GIB
IDLE_TARGET = 0.05
UTILIZATION_WINDOW_S = 1  # the driver's longest averaging window
REPEATS = 1 if is_interpreted() else 5


def run(report: Report, quantization: str = "auto") -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_settings(Path(folder), TRAFFIC.model)
        # Random weights repeat one token, which speculation would always guess.
        options: dict[str, Any] = {"load_format": "dummy", "num_speculative_tokens": 0}
        if is_interpreted():
            options |= {"max_num_seqs": 2, "stall_timeout": 300}
        else:
            total = torch.cuda.get_device_properties(0).total_memory
            options["gpu_memory_utilization"] = min(BUDGET_BYTES / total, 0.9)
        engine = AsyncEngine(folder, device=DEVICE, quantization=quantization, **options)
        asyncio.run(_Traffic(report, engine).run())


class _Traffic:
    def __init__(self, report: Report, engine: AsyncEngine) -> None:
        self._report, self._engine, self._seeds = report, engine, count()
        found = preflight(replace(engine.config, device="cuda"), 80 * GIB)
        spec, plan = found.spec, found.memory
        assert spec.vision and plan
        # What a decode step reads: no encoder, and of the embedding table only its tokens' rows.
        text_model = replace(spec, vision=None, decoder=replace(spec.decoder, tied_head=True))
        self._weights_bytes = weights_bytes(text_model, plan.device)
        # The linear layers alone, for a token of text and for one of an image.
        self._text_flops = 2 * spec.decoder.active_weight_count
        self._vision_flops = 2 * spec.vision.layer_parameters * spec.vision.merge_size**2

    async def run(self) -> None:
        report, began = self._report, time.perf_counter()
        async with self._engine as engine:
            limits = engine.limits
            budgets = {"tokens": limits.step_tokens, "sequences": limits.step_sequences}
            started_s = time.perf_counter() - began
            report.figure("Start", started_s, "s", **budgets, context=limits.max_model_len)
            await self._first_tokens()
            await self._photos()
            await self._decode(ONE_STREAM, 1)
            await self._decode(f"Decoding {TRAFFIC.streams}", TRAFFIC.streams)
            top_p = {"temperature": 1.0, "top_p": 0.9}
            await self._decode(f"Decoding {TRAFFIC.streams}, top-p", TRAFFIC.streams, **top_p)
            report.check("No crash under traffic", engine.restarts == 0)

    async def _first_tokens(self) -> None:
        for name, size, repeats in (
            ("First token after a short text", None, REPEATS),
            (FIRST_TOKEN, TRAFFIC.photo, REPEATS),
            ("First token after a phone photo", TRAFFIC.phone_photo, 1),
        ):
            times = [(await self._answer_all(size, 1, tokens=1))[0] for _ in range(repeats)]
            median_ms = 1e3 * statistics.median(times)
            self._report.figure(name, median_ms, "ms", **self._beside_baseline(name, median_ms))

    async def _photos(self) -> None:
        seconds, flops = await self._answer_all(
            TRAFFIC.photo, TRAFFIC.photos, TRAFFIC.answer_tokens
        )
        rate, share = TRAFFIC.photos / seconds, flops / seconds / 1e12
        context = self._beside_baseline(IMAGE_THROUGHPUT, rate)
        context["of_gemm"] = self._report.ratio(share, "speed", "GEMM ceiling")
        self._report.figure(IMAGE_THROUGHPUT, rate, "/s", **context)

    async def _answer_all(
        self, size: tuple[int, int] | None, requests: int, tokens: int
    ) -> tuple[float, float]:
        """The seconds and the FLOPs of requests that no cache has seen."""
        seeds = [next(self._seeds) for _ in range(requests)]
        turns = [turn(f"{n} {QUESTION}", [jpeg(n, size)] if size else []) for n in seeds]
        began, flops = time.perf_counter(), 0
        answers = await self._engine.batch(
            turns, SamplingParams(max_tokens=tokens, ignore_eos=True)
        )
        seconds = time.perf_counter() - began
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
            usage = answer.usage
            assert usage
            flops += (usage.prompt_tokens + usage.completion_tokens) * self._text_flops
            flops += usage.image_tokens * self._vision_flops
        return seconds, flops

    async def _decode(self, name: str, streams: int, **fields: Any) -> None:
        """Timed from when every stream has its first token."""
        params = SamplingParams(max_tokens=TRAFFIC.stream_tokens, ignore_eos=True, **fields)
        counts, utilizations = [0] * streams, []
        all_begun = asyncio.get_running_loop().create_future()

        async def stream(index: int) -> None:
            async for delta in self._engine.chat(turn(f"{next(self._seeds)} {QUESTION}"), params):
                counts[index] += len(delta.token_ids)
                if all(counts) and not all_begun.done():
                    all_begun.set_result((time.perf_counter(), sum(counts)))

        async def watch() -> None:
            await all_begun
            await asyncio.sleep(UTILIZATION_WINDOW_S)
            while not is_interpreted() and max(counts) < TRAFFIC.stream_tokens:
                utilizations.append(await asyncio.to_thread(_utilization))
                await asyncio.sleep(UTILIZATION_WINDOW_S / 4)

        watcher = asyncio.create_task(watch())
        await asyncio.gather(*map(stream, range(streams)))
        start, early = all_begun.result()
        rate = (sum(counts) - early) / (time.perf_counter() - start)
        await watcher
        context = self._beside_baseline(name, rate)
        streamed = rate / streams * self._weights_bytes / 1e9
        context["of_bandwidth"] = self._report.ratio(streamed, "speed", "Bandwidth ceiling")
        if utilizations:
            context["gpu_idle"] = idle = 1 - statistics.median(utilizations)
            context["h100_target"] = f"idle under {IDLE_TARGET:.0%}: {verdict(idle < IDLE_TARGET)}"
        self._report.figure(name, rate, "tokens/s", **context)

    def _beside_baseline(self, name: str, value: float) -> dict[str, Any]:
        ratio = self._report.ratio(value, "baseline", name)
        return {"times_transformers": ratio} if ratio else {}


def _utilization() -> float:
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    return int(pynvml.nvmlDeviceGetUtilizationRates(card).gpu) / 100

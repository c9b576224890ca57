"""A tiny model's answers through the whole engine, against transformers in float32."""

import asyncio
import re
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image

from ...frontend import Answer, AsyncEngine, SamplingParams
from .interpreter import is_interpreted
from .models import tiny_config, write_settings
from .report import Report
from .requests import DEVICE, noise_image, turn
from .twin import Twin

# Between them they cover each dtype, and both kinds of cache.
OPTIONS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {"dtype": "float32"},
    "qwen2_5_vl": {"dtype": "float16", "kv_cache_dtype": "int8"},
}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_gb": 0.01}
# Of the logprobs' mean error. A test checks that another image moves them by more.
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "auto": 0.05, "fp8": 0.25}
REGEX = "[a-c]{2}-[0-9]"

Case = tuple[str, list[Image.Image]]


def run(report: Report, family: str, quantization: str = "auto") -> None:
    torch.backends.cudnn.allow_tf32 = False  # or the reference's patch embedding is rounded
    options = SMALL | OPTIONS.get(family, {}) | {"quantization": quantization}
    with tempfile.TemporaryDirectory() as folder:
        write_settings(Path(folder), tiny_config(family))
        twin = Twin(Path(folder), DEVICE, torch.float32)
        twin.save_realistic_weights()
        engine = AsyncEngine(folder, device=DEVICE, stall_timeout=300, **options)
        asyncio.run(_Check(report, engine, twin, f"{family} {quantization}").run())


class _Check:
    def __init__(self, report: Report, engine: AsyncEngine, twin: Twin, name: str) -> None:
        self._report, self._engine, self._twin, self._name = report, engine, twin, name
        config = engine.config
        self._tolerance = TOLERANCES["fp8" if config.quantization == "fp8" else config.dtype]
        self._tokens = 3 if is_interpreted() else 32

    async def run(self) -> None:
        side = 112 if is_interpreted() else 448
        wide, tall = noise_image(1, side * 2, side), noise_image(2, side // 2, side)
        cases = [("What is this?", [wide]), ("And these?", [tall, wide]), ("Count to ten.", [])]
        cases = cases[::2] if is_interpreted() else cases
        async with self._engine as engine:
            await self._compare("in one batch", cases)
            await self._check_sampling()
            restarts = engine.restarts
            if engine.config.dtype == "float32":  # once is enough
                _kill_worker()
                await self._compare("after a restart", cases[-1:])
                restarts = engine.restarts - 1
            self._report.check(f"{self._name}: no crash", restarts == 0)

    async def _compare(self, when: str, cases: list[Case]) -> None:
        # Text tokens only, since the reference would take a placeholder for part of an image.
        fields = {"temperature": 0, "logprobs": 5, "allowed_token_ids": [*range(256)]}
        fields["return_token_ids"] = True
        answers = await asyncio.gather(*(self._answer(case, **fields) for case in cases))
        errors = []
        for (_, images), answer in zip(cases, answers, strict=True):
            rows = self._twin.logprobs(answer.prompt_token_ids or [], images, answer.token_ids)
            differences = [
                each.logprob - row[each.token_id]
                for token, row in zip(answer.logprobs, rows, strict=True)
                for each in (token, *token.alternatives)
            ]
            errors.append(torch.stack(differences).abs().mean())
        error = torch.stack(errors).max().item()
        name = f"{self._name}: logprobs equal transformers', {when}"
        self._report.check(name, error <= self._tolerance, f"{error:.1e}")

    async def _check_sampling(self) -> None:
        case, fields = ("Hi", []), {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5}
        first, again, other = [await self._answer(case, seed=n, **fields) for n in (1, 1, 2)]
        repeats = first.token_ids == again.token_ids != other.token_ids
        self._report.check(f"{self._name}: a seed repeats its answer", repeats)
        answer = await self._answer(case, guided_regex=REGEX, max_tokens=8, **fields)
        follows = re.fullmatch(REGEX, answer.text) is not None
        self._report.check(f"{self._name}: an answer follows its grammar", follows, answer.text)

    async def _answer(self, case: Case, **fields: Any) -> Answer:
        fields.setdefault("max_tokens", self._tokens)
        params = SamplingParams(**fields)
        async with self._engine.open_chat(turn(*case), params) as generation:
            (answer,) = await generation.collect()
        return answer


def _kill_worker() -> None:
    for child in psutil.Process().children(recursive=True):
        if "vergence: worker" in " ".join(child.cmdline()):
            child.kill()

"""The trial of the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops import Ops
from ...sampling import Draw, DrawSettings
from ...upload import upload
from .trial import Trial


@dataclass(frozen=True)
class SampleTrial(Trial):
    vocabulary: int

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return 1  # rounding may put a draw on the other side of an edge in the CDF

    def error(self, ops: Ops[Any, Any], reference: Ops[Any, Any]) -> float:
        """How many tokens differ."""
        (actual,), (expected,) = self.run(ops), self.run(reference)
        return (actual != expected).sum().item()

    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]:
        def ints(values: Any) -> Tensor:
            return upload(np.ascontiguousarray(values), ops.device, torch.int32)

        random, size = np.random.default_rng(0), self.vocabulary
        logits = random.normal(size=size)
        # Every rule is about the likeliest tokens, so that ignoring one changes the draws.
        likely = random.permutation(size)[:24]
        logits[likely] = np.log(size) + np.linspace(3, 0, len(likely))
        a, b, c, d = np.resize(likely, 4)
        history = ints([b, c, a, b, d, a, a, c])
        masks = ints(random.integers(-(2**31), 2**31, (2, -(-size // 32))))
        cases: list[dict[str, Any]] = [
            {},
            {"repetition": 1.5},
            {"presence": 2.0},
            {"frequency": 1.0},
            {"ngram_size": 2},
            {"min_length": 99, "stop_ids": ints([a, b])},
            {"bias_ids": ints([d]), "biases": upload([3.0], ops.device, torch.float32)},
            {"banned": ints([[a, c, a], [-1, -1, b], [d, c, c]])},
            {"allowed": masks[1]},
            *({"temperature": 1.5} | cut for cut in ({}, {"top_k": 3}, {"top_k": 300})),
            *({"temperature": 0.8} | cut for cut in ({"top_p": 0.2}, {"min_p": 0.8})),
            {"temperature": 1.0, "top_k": 8, "top_p": 0.6},
        ]
        draws = [
            Draw(
                DrawSettings(history=history, prompt_length=2, **case), 0, len(history), point, mask
            )
            for case in cases
            for point, mask in ((0.05, None), (0.35, None), (0.65, None), (0.95, None), (0.5, 0))
        ]
        draws = [draw._replace(logits_row=row) for row, draw in enumerate(draws)][::-1]
        rows = upload(logits, ops.device, torch.float32).repeat(len(draws), 1)
        yield ops.sample(rows, draws, masks)

"""A step's RoPE cosines and sines, at fixed addresses for recording."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..engine.specs import DecoderSpec, RopeSpec
from .models.network import LanguageModel

# Past this many, a step is so long that computing its own values adds little.
STORED_POSITIONS = 4096


class RopeTables:
    def __init__(
        self, decoder: LanguageModel, spec: DecoderSpec, tokens: int, device: torch.device
    ) -> None:
        self._decoder = decoder
        self._buffers = {
            rope: torch.empty(2, tokens, rope.pairs, device=device) for rope in spec.ropes
        }
        # A dynamic base depends on the prompt too, and a GPU's positions are not on the host.
        self._stores = device.type == "cpu" and spec.dynamic_rope_from is None

    def views(self, tokens: int) -> dict[RopeSpec, tuple[Tensor, Tensor]]:
        """The cosines and sines, each [tokens, pairs]."""
        return {rope: (both[0, :tokens], both[1, :tokens]) for rope, both in self._buffers.items()}

    def fill(self, positions: Tensor, prompt_lengths: Tensor) -> None:
        """From positions [3, tokens], and each token's prompt length."""
        views = self.views(positions.shape[1])
        for rope, values in self._decoder.cos_sin(positions, prompt_lengths).items():
            for view, each in zip(views[rope], values, strict=True):
                view.copy_(each)

    def fill_for_text(self, positions: Tensor, prompt_lengths: Tensor) -> None:
        """The same where the three axes are equal. A CPU looks the values up, which is quicker."""
        if self._stores and (at := positions.numpy()[0]).max() < STORED_POSITIONS:
            for buffer, stored in self._stored:
                buffer[:, : len(at)] = stored.take(at, axis=1)
        else:
            self.fill(positions, prompt_lengths)

    @cached_property
    def _stored(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each buffer, with its values for the first positions: [2, positions, pairs]."""
        values = self._decoder.cos_sin(torch.arange(STORED_POSITIONS, dtype=torch.int32))
        return [
            (buffer.numpy(), torch.stack(values[rope]).numpy())
            for rope, buffer in self._buffers.items()
        ]

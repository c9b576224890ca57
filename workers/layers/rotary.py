"""The cosines and sines of rotary position embeddings (RoPE), with scaling and M-RoPE."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.specs import RopeSpec
from ...engine.specs.rope import DynamicScaling, LinearScaling, Llama3Scaling, YarnScaling


def plain_frequencies(base: float, count: int) -> Tensor:
    # float32 throughout, as in training: more exact angles would differ at large positions.
    return 1.0 / base ** (torch.arange(count).float() / count)


class Rotary:
    def __init__(self, rope: RopeSpec, device: torch.device) -> None:
        count = rope.dim // 2
        self._scaling, self._padding = rope.scaling, (0, rope.pairs - count)
        self._frequencies = _scaled_frequencies(rope, count).to(device)
        self._axes = _axes(rope.sections, rope.interleaved).to(device) if rope.sections else None
        # Dynamic NTK divides the last frequency by the whole stretch, and the first by 1.
        self._stretch_powers = torch.linspace(0, -1, count).to(device)

    def __call__(
        self, positions: Tensor, prompt_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The cosines and sines, [tokens, pairs], of positions [3, tokens] or [tokens].

        `prompt_lengths` [tokens] is the prompt length of each token's request, for dynamic NTK.
        """
        frequencies, scaling = self._frequencies, self._scaling
        if isinstance(scaling, DynamicScaling) and prompt_lengths is not None:
            excess = (prompt_lengths[:, None] - scaling.trained_positions).clamp_(min=0)
            stretch = 1 + excess * (scaling.factor / scaling.trained_positions)
            frequencies = frequencies * stretch**self._stretch_powers
        if positions.ndim == 2 and self._axes is not None:
            angles = positions.T.index_select(1, self._axes) * frequencies
        else:
            angles = torch.atleast_2d(positions)[0, :, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        if isinstance(scaling, YarnScaling):
            cos, sin = cos.mul_(scaling.attention_factor), sin.mul_(scaling.attention_factor)
        if any(self._padding):
            cos, sin = F.pad(cos, self._padding, value=1), F.pad(sin, self._padding)
        return cos, sin


def _scaled_frequencies(rope: RopeSpec, count: int) -> Tensor:
    frequencies = plain_frequencies(rope.base, count)
    frequencies[count - rope.still_pairs :] = 0
    match scaling := rope.scaling:
        case LinearScaling():
            return frequencies / scaling.factor
        case YarnScaling():
            first, last = _yarn_ramp(scaling, rope.base, count)
            ramp = (torch.arange(count) - first) / (last - first or 1e-3)
        case Llama3Scaling():
            rotations = frequencies * scaling.trained_positions / math.tau
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            ramp = (high - rotations) / (high - low)
        case _:
            return frequencies
    return torch.lerp(frequencies, frequencies / scaling.factor, ramp.clamp(0, 1))


def _yarn_ramp(scaling: YarnScaling, base: float, count: int) -> tuple[float, float]:
    """The indices of the frequencies that make `beta_fast` and `beta_slow` rotations."""
    first, last = (
        count * math.log(scaling.trained_positions / (rotations * math.tau), base)
        for rotations in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, 2 * count - 1)


def _axes(sections: tuple[int, int, int], interleaved: bool) -> Tensor:
    """Which M-RoPE axis each frequency encodes: 0 for time, 1 for the row, 2 for the column."""
    if not interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    indices = range(sum(sections))
    return torch.tensor([j % 3 if j < 3 * sections[j % 3] else 0 for j in indices])

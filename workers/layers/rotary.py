"""Rotary position angles."""

import math

import torch
from torch import Tensor

from ...engine.specs import DecoderSpec, RopeSpec
from ...engine.specs.rope import DynamicScaling, LinearScaling, Llama3Scaling, YarnScaling


def plain_frequencies(base: float, count: int) -> Tensor:
    # float32 throughout, as in training: exact angles would differ at far positions.
    return 1.0 / base ** (torch.arange(count).float() / count)


class Rotary:
    def __init__(self, spec: DecoderSpec, device: torch.device) -> None:
        rope, count = spec.rope, spec.head_dim // 2
        self._scaling = rope.scaling
        self._frequencies = _scaled_frequencies(rope, count).to(device)
        self._axes = _axes(rope.sections, rope.interleaved).to(device) if rope.sections else None
        # Raising the base slows the last frequency by the whole stretch, and the first not at all.
        self._stretch_powers = torch.linspace(0, -1, count).to(device)

    def __call__(
        self, positions: Tensor, prompt_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The cosines and sines, [tokens, head_dim / 2], of positions [3, tokens] or [tokens].

        `prompt_lengths` [tokens] gives each token's request's, for a base that depends on it.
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
        if isinstance(scaling, YarnScaling):
            return angles.cos().mul_(scaling.amplitude), angles.sin().mul_(scaling.amplitude)
        return angles.cos(), angles.sin()


def _scaled_frequencies(rope: RopeSpec, count: int) -> Tensor:
    frequencies = plain_frequencies(rope.base, count)
    match scaling := rope.scaling:
        case LinearScaling():
            return frequencies / scaling.factor
        case YarnScaling():
            first, last = _yarn_blend(scaling, rope.base, count)
            slowed = (torch.arange(count) - first) / (last - first or 1e-3)
        case Llama3Scaling():
            turns = frequencies * scaling.trained_positions / math.tau
            slowed = (scaling.fast_turns - turns) / (scaling.fast_turns - scaling.slow_turns)
        case _:
            return frequencies
    return torch.lerp(frequencies, frequencies / scaling.factor, slowed.clamp(0, 1))


def _yarn_blend(scaling: YarnScaling, base: float, count: int) -> tuple[float, float]:
    """The indices of the frequencies that make the fast and the slow number of turns."""
    first, last = (
        count * math.log(scaling.trained_positions / (turns * math.tau), base)
        for turns in (scaling.fast_turns, scaling.slow_turns)
    )
    if scaling.whole_steps:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, 2 * count - 1)


def _axes(sections: tuple[int, int, int], interleaved: bool) -> Tensor:
    """Which position each frequency follows: 0 for time, 1 for the row, 2 for the column."""
    if not interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    indices = range(sum(sections))
    return torch.tensor([j % 3 if j < 3 * sections[j % 3] else 0 for j in indices])

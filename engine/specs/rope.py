"""RoPE settings, and the kinds of RoPE scaling that extend a model's context."""

import math
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ..config import Amount, Count
from ..errors import StartupError
from .settings import Settings, require

Factor = Annotated[float, Meta(ge=1, le=1e6)]


class Scaling(Struct, frozen=True, tag=True):
    factor: Factor
    trained_positions: Count


class LinearScaling(Scaling, frozen=True):
    """Divides every frequency by the factor."""


class DynamicScaling(Scaling, frozen=True):
    """Dynamic NTK: a prompt longer than the trained positions gets a larger base."""


class YarnScaling(Scaling, frozen=True):
    """Divides only the low frequencies, which make few rotations over the trained positions."""

    beta_slow: Amount  # a frequency with fewer rotations is divided by the whole factor
    beta_fast: Amount  # one with more is unchanged
    truncate: bool  # whether the ramp between the two starts and ends at whole indices
    attention_factor: Amount  # multiplies the cosines and sines


class Llama3Scaling(Scaling, frozen=True):
    """Like YaRN, but its ramp is linear in the number of rotations, not in the index."""

    low_freq_factor: Amount
    high_freq_factor: Amount

    def __post_init__(self) -> None:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")


AnyScaling = LinearScaling | DynamicScaling | YarnScaling | Llama3Scaling


class RopeSpec(Struct, frozen=True):
    """All that decides a table of cosines and sines. Layers with equal specs share one table."""

    dim: Count  # the channels of a head that are rotated
    base: Annotated[float, Meta(gt=1)]
    scaling: AnyScaling | None = None
    # M-RoPE: how many frequencies encode time, row and column, and whether the three alternate.
    sections: tuple[Count, Count, Count] | None = None
    interleaved: bool = False
    unrotated: int = 0  # the further channels of a head, whose angles are 0
    still_pairs: int = 0  # proportional RoPE: this many of the lowest frequencies are 0

    def __post_init__(self) -> None:
        if self.dim % 2 or self.unrotated % 2 or self.unrotated < 0:
            raise ValueError(f"RoPE needs heads of even size, not {self.dim}")
        if self.sections and 2 * sum(self.sections) != self.dim:
            raise ValueError(f"mrope_section must add up to {self.dim // 2}, half a head")

    @property
    def pairs(self) -> int:
        """The width of its table."""
        return (self.dim + self.unrotated) // 2

    @property
    def dynamic_from(self) -> int | None:
        """The prompt length above which the base depends on that length."""
        return self.scaling.trained_positions if isinstance(self.scaling, DynamicScaling) else None

    def max_positions(self, declared_positions: int) -> int:
        """The context length. Llama 3's config declares it after scaling, the others before."""
        if self.scaling is None or isinstance(self.scaling, Llama3Scaling):
            return declared_positions
        return int(self.scaling.factor * self.scaling.trained_positions)


def read_rope(config: Settings, head_dim: int, may_be_partial: bool = False) -> RopeSpec:
    rope = config.get("rope_parameters", {})
    if not may_be_partial:
        require(config | rope, "partial_rotary_factor", 1.0, None)
    dim = int(head_dim * ((config | rope).get("partial_rotary_factor") or 1))
    return RopeSpec(
        dim=dim,
        unrotated=head_dim - dim,
        base=rope.get("rope_theta") or 10_000.0,
        scaling=_read_scaling(rope, config["max_position_embeddings"]),
        sections=rope.get("mrope_section"),
        interleaved=rope.get("mrope_interleaved", False),
    )


def read_proportional_rope(config: Settings, head_dim: int) -> RopeSpec:
    rope = config["rope_parameters"]
    turning = int(rope.get("partial_rotary_factor", 1) * head_dim // 2)
    require(rope, "factor", 1)
    return RopeSpec(head_dim, rope["rope_theta"], still_pairs=max(head_dim // 2 - turning, 0))


def with_dynamic_scaling(rope: RopeSpec, positions: int, factor: float) -> RopeSpec:
    """Applies --rope-scaling-factor to a model whose context length is `positions`."""
    if factor < 1:
        raise StartupError(f"--rope-scaling-factor must be 0, or at least 1, not {factor:g}.")
    if not isinstance(rope.scaling, DynamicScaling | None):
        raise StartupError(
            "--rope-scaling-factor would replace the RoPE scaling that this model was set up with. "
            """Change its factor instead: --hf-overrides '{"rope_scaling": {"factor": ...}}'."""
        )
    return replace(rope, scaling=DynamicScaling(factor, rope.dynamic_from or positions))


def _read_scaling(rope: Settings, positions: int) -> AnyScaling | None:
    trained = rope.get("original_max_position_embeddings") or positions
    match require(rope, "rope_type", "default", "mrope", "linear", "dynamic", "yarn", "llama3"):
        case "linear":
            return LinearScaling(rope["factor"], trained)
        case "dynamic":
            return DynamicScaling(rope["factor"], positions)
        case "yarn":
            return _read_yarn(rope, rope.get("factor") or positions / trained, trained)
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return Llama3Scaling(rope["factor"], trained, low, high)
        case _:
            return None


def _read_yarn(rope: Settings, factor: float, trained: int) -> YarnScaling:
    growth = 0.1 * math.log(factor)
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return YarnScaling(
        factor,
        trained,
        beta_slow=rope.get("beta_slow") or 1,
        beta_fast=rope.get("beta_fast") or 32,
        truncate=rope.get("truncate", True),
        attention_factor=rope.get("attention_factor") or attention_factor,
    )

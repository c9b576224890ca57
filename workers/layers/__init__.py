"""The parts that models are made of. They hide sharding, quantization and the kernel back end."""

from .linear import Linear, Part
from .norm import load_norm
from .stack import Stack
from .step_inputs import MediaRows, StepInputs

__all__ = ["Linear", "MediaRows", "Part", "Stack", "StepInputs", "load_norm"]

"""What every trial has: a workload, a tolerance, and a measure of error."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ...ops import Ops

Op = Callable[..., Any]

# Relative to a row's largest value. They allow for the reference's own rounding.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
INT8_TOLERANCE = 5e-2
FP8_TOLERANCE = 1e-1  # an activation keeps only three bits of its mantissa


class Trial(ABC):
    @abstractmethod
    def run(self, ops: Ops[Any, Any]) -> Iterator[Tensor]: ...

    def tolerance(self, ops: Ops[Any, Any]) -> float:
        return TOLERANCES[ops.dtype]

    def error(self, ops: Ops[Any, Any], reference: Ops[Any, Any]) -> float:
        """The largest error, relative to its row's largest value. NaN if a result is NaN."""
        errors = []
        for actual, expected in zip(self.run(ops), self.run(reference), strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return torch.inf
            actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
            errors.append((actual - expected).abs().amax(1) / expected.abs().amax(1))
        return torch.cat(errors).max().item()

    def fault(self, ops: Ops[Any, Any], reference: Ops[Any, Any]) -> str | None:
        error, tolerance = self.error(ops, reference), self.tolerance(ops)
        return None if error <= tolerance else f"off by {error:.2g}, beyond {tolerance:.2g}"


class LayerTrial(Trial):
    """The trial of an op that takes packed weights. It runs when they are packed."""

    readers: ClassVar[tuple[str, ...]] = ()  # the other ops that take the same packed layer
    reference_syncs: ClassVar[bool] = False  # see Guard

    @classmethod
    @abstractmethod
    def of(cls, spec: Any, ops: Ops[Any, Any]) -> Self: ...

    def restrict_to_tested(self, op: Op, checked: Ops[Any, Any]) -> Op:
        """Wraps the op, so that cases which this trial skips run as separate checked ops."""
        return op

"""The CPU's counterpart of a CUDA graph: a step's kernel calls, replayed in one call into C."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .native import Call, Launcher, Program

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}


@dataclass(slots=True)
class Recording:
    calls: list[Call] = field(default_factory=list)
    operands: dict[int, object] = field(default_factory=dict)  # what the calls point to, by id


@dataclass(frozen=True, slots=True)
class Replay:
    launcher: Launcher
    program: Program
    result: Tensor
    keep_alive: object

    def __call__(self) -> Tensor:
        self.launcher.run(self.program)
        return self.result


class RefuseTorchOps(TorchDispatchMode):
    """Raises on any PyTorch op but views and allocations.

    Only kernel calls are recorded. A PyTorch op would run once, on buffers that no kernel has yet
    written, and replays would silently skip it.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports torch._dynamo at the first op, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (func.is_view or func.overloadpacket in ALLOCATIONS):
            raise _cannot_record(str(func))
        return func(*args, **(kwargs or {}))


class RefuseHostReads(TorchFunctionMode):
    """Raises on the ways to read a tensor's values that dispatch no op."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in HOST_READS:
            raise _cannot_record(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


def _cannot_record(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} cannot be recorded: a replay would skip it. A recorded step may only call the ops "
        "of kernels/ops.py, take views and allocate. Add it there as an op, or run this step "
        "eagerly (--enforce-eager)."
    )

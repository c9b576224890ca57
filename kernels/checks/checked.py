"""Lets a kernel serve only once it has agreed with the reference, on this device and at its sizes.

The sizes are the model's, so each trial runs when its op is first called. That is at start-up,
while the weights load and the largest step is profiled. This module names no op: the tables in
trials/ say which trial guards each.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..ops import Ops
from ..reference import ReferenceOps
from .trials import GUARDS, LAYER_TRIALS, Guard, LayerTrial, Op, Trial

logger = logging.getLogger("vergence")


class TrialError(RuntimeError):
    """A trial fails on the reference, so nothing could check the kernel or take its place."""


class GraphCapture(Protocol):
    def warm_up(self, forward: Callable[[], Tensor]) -> Tensor: ...

    def capture(self, forward: Callable[[], Tensor], like: Tensor) -> Callable[[], Tensor]: ...


class BoundLayer(NamedTuple):
    """A packed layer, with the back end that packed it, and that one's op."""

    run: Op
    packed: Any
    backend: Ops[Any, Any]


def with_fallback(
    kernels: Ops[Any, Any], report_progress: Callable[[], None], graphs: GraphCapture | None
) -> Ops[Any, Any]:
    """A copy of `kernels` in which an op that fails its trial is replaced by the reference's.

    The KV cache must be a tensor of the reference's shape, so that either back end can use it.
    Without `graphs`, steps run eagerly.
    """
    checked, checker = copy.copy(kernels), _Checker(kernels, report_progress, graphs)
    for name, guard in GUARDS.items():
        setattr(checked, name, checker.guarded(name, guard))
    for name, trial in LAYER_TRIALS.items():
        setattr(checked, f"pack_{name}", checker.packer(name, trial, checked))
        setattr(checked, name, _run_layer)
        for reader in trial.readers:
            setattr(checked, reader, partial(_read_layer, reader))
    checked.record = checker.record
    return checked


def _run_layer(x: Tensor, layer: BoundLayer, *args: Any, **kwargs: Any) -> Tensor:
    return layer.run(x, layer.packed, *args, **kwargs)


def _read_layer(name: str, x: Tensor, layer: BoundLayer) -> Tensor:
    return getattr(layer.backend, name)(x, layer.packed)


class _Checker:
    def __init__(
        self,
        kernels: Ops[Any, Any],
        report_progress: Callable[[], None],
        graphs: GraphCapture | None,
    ) -> None:
        self._kernels = kernels
        self._reference = ReferenceOps(kernels.numerics, kernels.device)
        self._report_progress = report_progress
        self._graphs = graphs
        self._backends: dict[Trial, Ops[Any, Any]] = {}
        self._synced = False  # whether an op has read a tensor on the host

    def guarded(self, name: str, guard: Guard) -> Op:
        # Keyed by plain tuples, which cost less to build on every call than trials would.
        by_sizes: dict[tuple[Any, ...], Op] = {}
        sizes_of = guard.sizes

        def run(*args: Any, **kwargs: Any) -> Any:
            sizes = sizes_of(*args, **kwargs)
            if (op := by_sizes.get(sizes)) is None:
                backend = self._backend(guard.trial(*sizes))
                op = getattr(backend, name)
                if backend is self._reference and guard.reference_syncs:
                    op = self._noting_sync(op)
                by_sizes[sizes] = op
            return op(*args, **kwargs)

        return run

    def packer(self, name: str, kind: type[LayerTrial], checked: Ops[Any, Any]) -> Op:
        def pack(spec: Any) -> BoundLayer:
            trial = kind.of(spec, self._kernels)
            backend = self._backend(trial)
            run = trial.restrict_to_tested(getattr(backend, name), checked)
            if backend is self._reference and trial.reference_syncs:
                run = self._noting_sync(run)
            return BoundLayer(run, getattr(backend, f"pack_{name}")(spec), backend)

        return pack

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures a graph, unless the step has an op that syncs with the host.

        The step runs once either way, so that ranks stay in step if only some of them fell back.
        """
        if not self._graphs:
            return forward
        self._synced = False
        result = self._graphs.warm_up(forward)
        self._report_progress()
        return forward if self._synced else self._graphs.capture(forward, result)

    def _noting_sync(self, op: Op) -> Op:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._synced = True
            return op(*args, **kwargs)

        return run

    def _backend(self, trial: Trial) -> Ops[Any, Any]:
        """The kernels if they pass the trial, which runs only once; otherwise the reference."""
        if (ops := self._backends.get(trial)) is None:
            if fault := self._fault(trial):
                logger.warning(
                    "A GPU KERNEL FAILED ITS CHECK, and plain PyTorch takes its place: answers "
                    "stay right, but may be many times slower. Please report this, with the "
                    "output of `make gpu-check`. %s on %s in %s: %s",
                    *(trial, self._kernels.description, self._kernels.dtype, fault),
                )
            ops = self._backends[trial] = self._reference if fault else self._kernels
            # Or weights would be allocated inside the trial's cached blocks, and fragment them.
            torch.cuda.empty_cache()
            self._report_progress()
        return ops

    def _fault(self, trial: Trial) -> str | None:
        try:
            return trial.fault(self._kernels, self._reference)
        except torch.OutOfMemoryError:
            raise  # not the kernel's fault, and the reference would need more memory still
        except Exception as failure:  # the compiler and the driver raise many kinds
            self._require_reference(trial)
            return f"{type(failure).__name__}: {failure}"

    def _require_reference(self, trial: Trial) -> None:
        """A trial interleaves the two back ends, so either of them may have raised."""
        device = self._reference.device
        torch.get_device_module(device).synchronize(device)  # raises if the context is destroyed
        try:
            deque(trial.run(self._reference), maxlen=0)
        except Exception as failure:
            raise TrialError(
                f"{trial} fails on PyTorch {torch.__version__}'s own ops in "
                f"{self._reference.dtype}. Try another --dtype or version of torch. "
                f"{type(failure).__name__}: {failure}"
            ) from failure

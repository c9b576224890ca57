"""Puts a fake GPU under PyTorch and Triton. Triton still binds and specializes every launch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from .cuda import Card, FakeCuda
from .tensors import CudaDisguise, DeviceOps

COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")


class MetaGpu(FakeCuda):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.ops = DeviceOps(self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """It replaces functions of the whole process, so other threads must not use PyTorch."""
        collectives: dict[str, Any] = {
            name: partial(self._collective, name) for name in COLLECTIVES
        }
        with ExitStack() as stack:
            for context in (
                patch.multiple(torch.cuda, **self.functions()),
                patch.multiple(dist, **collectives),
                patch.object(torch.version, "cuda", "fake"),
                patch.object(torch, "Generator", _HostGenerator),
                patch("os.sched_yield", self.advance),
                self._under_triton(),
                self.ops,
                CudaDisguise(self, self.ops),
            ):
                stack.enter_context(context)
            yield

    def _collective(self, name: str, *arguments: object) -> None:
        self.launch(name)

    @contextmanager
    def _under_triton(self) -> Iterator[None]:
        target = GPUTarget("cuda", 10 * self.card.major + self.card.minor, 32)
        fake_driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: self,  # the key of a kernel's variants, so ours start empty
            get_current_stream=lambda device: 0,
        )
        real_run = JITFunction.run

        def run(function: Any, *arguments: Any, **options: Any) -> Any:
            with torch._C.DisableTorchFunction():  # the disguise would slow the binder
                return real_run(function, *arguments, **options)

        def stub(function: Any, key: str, *details: object) -> Any:
            kernel = self.compiled_kernel(function.fn.__name__, key)
            function.device_caches[self][0][key] = kernel
            return kernel

        with (
            patch.object(driver, "_active", fake_driver),
            patch.multiple(JITFunction, run=run, _do_compile=stub),
        ):
            yield


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> Any:
        return torch._C.Generator()

"""Sets up a worker's device, CPU cores or a GPU, and reports what it has to the core."""

import gc
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.protocol import BLOCK_SIZE, Device, Join, Limits
from ...engine.sizing.footprint import kv_bytes_per_token, weights_bytes, window_bytes_per_token
from ...engine.sizing.host import free_memory_bytes, usable_cores, usable_gpu_bytes
from ...engine.sizing.memory import size
from ...engine.sizing.precision import choose_precision, describe_cpu, describe_gpu
from ...engine.specs import ModelSpec
from ...kernels.cpu import UnknownIsaError
from ...kernels.ops import Ops
from ...kernels.select import select_ops
from ..rows import StepShape
from .buckets import decode_shapes, mixed_shapes
from .progress import GpuProgress

RELEASE_TIMEOUT_S, RELEASE_POLL_S = 30.0, 0.1  # for a killed worker's GPU memory to come back

logger = logging.getLogger("vergence")


class Hardware(ABC):
    ops: Ops[Any, Any]
    description: Device
    records_at_start: bool
    report_progress: Callable[[], None]  # for the work so far, once the device has finished it

    @abstractmethod
    def wait_until(self, done: Callable[[], bool]) -> None:
        """Waits for work that was launched, and reports progress as parts of it finish."""

    @abstractmethod
    def recorded_shapes(self, limits: Limits) -> list[StepShape]:
        """The shapes at which steps are recorded (graph capture)."""

    @abstractmethod
    def measure(self, worst_step: Callable[[], object]) -> int | None:
        """Peak memory while the step runs, weights included. None means: use the estimate."""


def open_hardware(join: Join, report_progress: Callable[[], None]) -> Hardware:
    config, spec = join.start.config, join.start.spec
    if config.device == "cuda":
        return Gpu(config, spec, join, report_progress)
    return Cpu(config, join, report_progress)


class Cpu(Hardware):
    records_at_start = False  # a recording takes milliseconds, so it waits until first needed

    def __init__(
        self, config: EngineConfig, join: Join, report_progress: Callable[[], None]
    ) -> None:
        self.report_progress = report_progress
        precision = choose_precision(config, join.start.spec)
        cores = _own_cores(join)
        try:
            self.ops = select_ops(precision.numerics, cores)
        except UnknownIsaError as error:
            raise StartupError(str(error)) from None
        precision = precision._replace(numerics=self.ops.numerics)  # it may have fallen back
        free_bytes = free_memory_bytes() // join.local_ranks
        self.description = describe_cpu(precision, cores, free_bytes, self.ops.description)
        # A recording holds only kernel calls, and Gloo's collectives are not among them.
        self._records = config.tensor_parallel_size == 1 and not config.enforce_eager

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Work on a CPU has finished by the time that it is launched."""

    def recorded_shapes(self, limits: Limits) -> list[StepShape]:
        sizes = range(1, limits.step_sequences + 1) if self._records else ()
        return [StepShape(size, size) for size in sizes]

    def measure(self, worst_step: Callable[[], object]) -> None:
        return None


class Gpu(Hardware):
    records_at_start = True  # so that the graphs' memory is taken before any request is admitted

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, join: Join, report_progress: Callable[[], None]
    ) -> None:
        require_gpus(join.local_gpu + 1)
        torch.cuda.set_device(device := torch.device("cuda", join.local_gpu))
        require_triton()
        from ...kernels.cuda import select_cuda_ops  # imports Triton

        # All of a host's ranks unpack their quantized weights on its cores at the same time.
        torch.set_num_threads(min(torch.get_num_threads(), _own_cores(join)))
        self._progress = GpuProgress(join.local_gpu, report_progress)
        self.report_progress = self._progress.mark
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        precision = choose_precision(config, spec, has_bfloat16)
        self.ops = select_cuda_ops(precision.numerics, device, self.report_progress)
        name, kernels = torch.cuda.get_device_name(), self.ops.description
        if limits := join.start.limits:
            _await_free_memory(_held_bytes(join, describe_gpu(precision, name, 0), limits))
        torch.cuda.empty_cache()
        self._free_at_start, total = torch.cuda.mem_get_info()
        allowed = usable_gpu_bytes(self._free_at_start, total, config.gpu_memory_utilization)
        self.description = describe_gpu(precision, name, allowed, kernels)
        self._records = not config.enforce_eager
        # The same on every rank, since they must all pad a step alike.
        self._rank_weights = spec.decoder.active_weight_count // config.tensor_parallel_size

    def wait_until(self, done: Callable[[], bool]) -> None:
        self._progress.wait_until(done)

    def recorded_shapes(self, limits: Limits) -> list[StepShape]:
        if not self._records:
            return []
        mixed = mixed_shapes(limits, self._rank_weights) if self.ops.records_prefill else []
        return decode_shapes(limits) + mixed

    def measure(self, worst_step: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        runner = worst_step()
        self.wait_until(torch.cuda.current_stream().query)
        # NCCL's buffers, the graphs and the loaded kernels are not counted by PyTorch's allocator.
        outside = self._free_at_start - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
        peak = torch.cuda.max_memory_reserved()
        del runner  # held until here, so that its graphs' memory is counted
        gc.collect()
        torch.cuda.empty_cache()
        return peak + max(outside, 0)


def _own_cores(join: Join) -> int:
    return max(usable_cores() // join.local_ranks, 1)


def _held_bytes(join: Join, device: Device, limits: Limits) -> int:
    """This rank's weights and KV cache."""
    shard = join.start.spec, device, join.rank, join.start.config.tensor_parallel_size
    cache = limits.kv_blocks * kv_bytes_per_token(*shard)
    cache += limits.window_blocks * window_bytes_per_token(*shard)
    return weights_bytes(*shard) + cache * BLOCK_SIZE


def _await_free_memory(needed: int) -> None:
    """For a restart: the driver can take seconds to free what the old workers held."""
    deadline = time.monotonic() + RELEASE_TIMEOUT_S
    while (free := torch.cuda.mem_get_info()[0]) < needed:
        if time.monotonic() >= deadline:
            logger.warning(
                "The GPU has %s free, and the restart needs over %s. "
                "See what holds its memory with nvidia-smi.",
                *(size(free), size(needed)),
            )
            return
        time.sleep(RELEASE_POLL_S)


def require_gpus(count: int) -> None:
    if torch.version.cuda is None:
        problem, fix = "this PyTorch was built without CUDA", "Install a CUDA build of torch"
    elif not torch.cuda.is_available():
        problem = f"PyTorch cannot start CUDA {torch.version.cuda}"
        fix = "Install an NVIDIA driver that supports it, or a torch built for yours (nvidia-smi)"
    elif torch.cuda.device_count() < count:
        problem = f"only {torch.cuda.device_count()} GPU(s) are visible"
        fix = "Lower --tensor-parallel-size or --data-parallel-size, or check CUDA_VISIBLE_DEVICES"
    else:
        return
    raise StartupError(f"Cannot use the GPU: {problem}. {fix}; or pass --device cpu.")


def require_triton() -> None:
    """Triton compiles its driver when first used. If it cannot, every kernel would fail."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # it raises what its compiler, its linker or its cache raised
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise StartupError(
            "Cannot use the GPU: Triton does not start. It needs a C compiler and Python.h "
            f"(apt install gcc libc6-dev {python}-dev, or dnf install gcc {python}-devel), "
            "the driver's libcuda.so.1, and a TRITON_CACHE_DIR that it may write to. "
            f"{type(error).__name__}: {error}"
        ) from error
